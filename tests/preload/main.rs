//! The preload library, as the programs that it is loaded into see it.

#[path = "../support/mod.rs"]
mod support;

mod cases;
mod corrections;
mod cuda;
mod devices;
mod library;
mod loading;
mod real_hip;
mod variables;
mod warnings;
