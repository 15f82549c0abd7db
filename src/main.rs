use std::process::ExitCode;

fn main() -> ExitCode {
    gpuhook::main()
}
