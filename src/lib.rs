//! gpuhook gives each container the settings that its host's GPUs need.
//!
//! The product is the `gpuhook` binary, and this library is no interface for other programs.
//! `docs/contributing.md` maps the modules.

mod bytes;
mod cli;
mod config;
mod container;
mod context;
mod deliver;
mod doctor;
mod fact;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod host;
mod image;
mod install;
mod logging;
mod options;
mod plan;
mod processes;
mod rules;
mod state;
mod text;
mod user;

pub use cli::main;
