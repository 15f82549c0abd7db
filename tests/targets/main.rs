//! `gpuhook targets`, on real GPU libraries and on files made to order.

#[path = "../support/mod.rs"]
mod support;

mod check;
mod formats;
mod real;
mod samples;
mod trees;

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use support::{Run, Scratch};

fn targets(scratch: &Scratch, path: impl AsRef<Path>) -> Command {
    let mut command = scratch.gpuhook();
    command.arg("targets").arg(path.as_ref());
    command
}

/// A JSON list of names, as one line.
fn words(list: &Value) -> String {
    list.as_array().unwrap().iter().map(|name| name.as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn targets_of(path: impl AsRef<Path>) -> String {
    words(&targets(&Scratch::new(), path).arg("--json").ok().json()["targets"])
}
