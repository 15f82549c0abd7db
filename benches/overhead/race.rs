//! Times commands in turns, so that a change in the machine's load meets all of them alike.

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::support::{Run, Scratch};

/// Makes the command for one round. Its own time does not count.
pub type Runner<'a> = &'a dyn Fn(usize) -> Command;

/// Each command's median time from start to exit. A further tenth of the rounds warms up.
pub fn medians<const N: usize>(rounds: usize, runners: [Runner; N]) -> [Duration; N] {
    let mut times = [(); N].map(|()| Vec::new());
    for round in 0..rounds + rounds / 10 {
        for position in (0..N).map(|turn| (turn + round) % N) {
            let mut command = runners[position](round);
            // Cargo's library path would slow every loader, and a locale would slow `cat` alone.
            command.env_clear().stdout(Stdio::null()).stderr(Stdio::null());
            let started = Instant::now();
            let status = command.status().unwrap();
            times[position].push(started.elapsed());
            assert!(status.success(), "{command:?}: {status}");
        }
    }
    times.map(|mut times| {
        times.drain(..rounds / 10);
        times.sort();
        times[times.len() / 2]
    })
}

pub fn fed(mut command: Command, input: &Path) -> Command {
    command.stdin(File::open(input).unwrap());
    command
}

/// The peak resident memory in KiB. GNU time starts the command, since a child's figure is at
/// least its parent's.
pub fn peak_kib(command: &Command, input: &Path) -> u64 {
    let mut time = Command::new("time");
    time.args(["-f", "%M"]).arg(command.get_program()).args(command.get_args());
    time.feed(std::fs::read(input).unwrap()).exits(0).stderr.lines().last().unwrap().parse().unwrap()
}

/// Builds a Rust program from the body of its `main`.
pub fn minimal_program(scratch: &Scratch, name: &str, body: &str) -> std::path::PathBuf {
    let (source, program) = (scratch.write("minimal.rs", format!("fn main() {{ {body} }}")), scratch.path(name));
    Command::new("rustc")
        .args(["--edition=2024", "-O", "-Clto", "-Cstrip=symbols", "-o"])
        .arg(&program)
        .arg(source)
        .ok();
    program
}
