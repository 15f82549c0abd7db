//! The hooks as filters, with no container: bad input, the promises as properties, and the records.

mod bad_input;
mod promises;
mod records;
#[path = "../support/mod.rs"]
mod support;

use support::{Ran, Run, Scratch};

fn precreate(scratch: &Scratch, example: &str, spec: impl AsRef<[u8]>) -> Ran {
    scratch.gpuhook().args(["--example", example, "hook", "precreate"]).feed(spec)
}
