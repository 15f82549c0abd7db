//! The library that is preloaded into every process of a changed container. It sets the planned
//! variables, prints the plan's warnings once, and corrects the memory that GPU runtimes report.
//!
//! It has no lock of its own and never calls `malloc`, so that it is safe with threads and `fork`.
//! docs/preload.md describes it.

#![no_std]
#![deny(unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]

#[macro_use]
mod forward;

mod cuda;
mod device;
mod devices;
mod environment;
mod figure;
mod hip;
mod hip_total;
mod hsa;
mod objects;
mod runtime;
mod settings;
mod sys;
mod text;
mod tools;
mod warnings;

use core::ffi::c_char;

use settings::Settings;

/// Not exported, since a symbol of the same name elsewhere would replace it.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = start;

extern "C" fn start() {
    objects::note_startup();
    Settings::with(|settings| {
        let marker = warnings::print_once(settings);
        environment::apply(settings.variables().chain(marker));
    });
}

/// A program built with AddressSanitizer refuses to start behind a preloaded library, in case that
/// library replaces `malloc`. A program's own definition of this function comes first.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    sys::trap()
}
