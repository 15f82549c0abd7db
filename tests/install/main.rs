//! `install`, `uninstall` and `doctor` on files alone. `tests/engines` runs the real engines.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod containerd;
mod docker;
mod doctor;
mod every_engine;
mod hooks;
mod tree;
