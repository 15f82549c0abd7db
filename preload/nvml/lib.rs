//! The `process-memory` library: NVML lists the container's processes under their own PIDs.
//!
//! It replaces the functions that list processes and nothing else. A linked caller gets them from
//! the loader, and a caller that opens NVML itself, as pynvml does, from `dlsym`.

#![no_std]
#![deny(unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]

mod dlsym;
mod functions;
mod libc;
mod list;
mod loader;
mod pids;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    libc::abort()
}
