//! gpuhook gives each container the settings that its host's GPUs need.
//!
//! The product is the `gpuhook` binary; `docs/contributing.md` maps the modules.

pub mod bytes;
pub mod cli;
pub mod config;
pub mod container;
pub mod context;
pub mod deliver;
pub mod doctor;
pub mod fact;
pub mod host;
pub mod image;
pub mod install;
pub mod logging;
pub mod options;
pub mod plan;
pub mod processes;
pub mod rules;
pub mod state;
pub mod text;
pub mod user;

pub use cli::main;
