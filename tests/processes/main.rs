//! `gpuhook ps`, and the `process-memory` rule.

#[path = "../support/mod.rs"]
mod support;

#[path = "../support/python.rs"]
mod python;

mod amd;
mod forwarding;
mod nvidia;
mod process_memory;

use std::process::Command;

use serde_json::{Value, json};
use support::hosts::HostDir;
use support::{Ran, Scratch};

const MIB: u64 = 1 << 20;

fn ps(scratch: &Scratch, host: &HostDir) -> Command {
    let mut command = scratch.gpuhook();
    command.arg("--host").arg(host.path()).arg("ps");
    command
}

/// Some fields of each process.
fn columns(ran: &Ran, names: &[&str]) -> Value {
    let row = |process: &Value| json!(names.iter().map(|&name| process.get(name).unwrap()).collect::<Vec<_>>());
    ran.json()["processes"].as_array().unwrap().iter().map(row).collect()
}

/// Makes `pid` PID 7 of a container, and returns the container's id.
fn add_contained(host: &HostDir, pid: u32, name: &str) -> String {
    let id = format!("{pid:064x}");
    host.write(&format!("proc/{pid}/status"), format!("Name:\t{name}\nNStgid:\t{pid}\t7\n"));
    host.write(&format!("proc/{pid}/cgroup"), format!("0::/kubepods.slice/cri-containerd-{id}.scope\n"));
    id
}
