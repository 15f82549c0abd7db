//! Starts without Rust's own `main`, which would ignore `SIGPIPE` before the wrapper could hand
//! it on, and would read `/proc/self/maps` at every container start.

#![no_main]

// SAFETY: nothing else in the program is named `main`, and this is the signature that C expects.
#[unsafe(no_mangle)]
extern "C" fn main(_count: std::ffi::c_int, _args: *const *const std::ffi::c_char) -> std::ffi::c_int {
    std::panic::catch_unwind(gpuhook::main).unwrap_or(101).into()
}
