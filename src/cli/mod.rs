//! The command line: one file per command, with its arguments and its printing.

mod doctor;
mod generate;
mod hook;
mod inspect;
mod install;
mod nri;
pub mod output;
mod probe;
mod ps;
mod snapshot;
mod targets;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::logging::{self, Sink};
use crate::options::Options;

/// Gives each container the settings that its host's GPUs need
#[derive(Parser)]
#[command(name = "gpuhook", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// List the host's accelerators and the links between them
    Inspect(inspect::Args),
    /// Show GPU memory per process and container
    Ps(ps::Args),
    /// List the GPU architectures that a binary or a tree was built for
    Targets(targets::Args),
    /// Save what gpuhook reads of this host, for --host
    Snapshot(snapshot::Args),
    /// Register gpuhook with a container engine
    Install(install::Args),
    /// Remove gpuhook from a container engine
    Uninstall(install::Args),
    /// Check that the installation works
    Doctor(doctor::Args),
    /// Run as an OCI hook
    Hook(hook::Args),
    /// Run as an NRI service for containerd or CRI-O
    Nri(nri::Args),
    /// Ask NVML and fill the cache
    #[command(hide = true)]
    Probe(probe::Args),
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Generate(generate::Args),
}

/// Marks an error as the caller's, anywhere in its chain: the command exits 2, not 1.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

pub fn main() -> ExitCode {
    let Cli { command, options } = Cli::parse();
    logging::start(if matches!(command, Command::Hook(_)) { Sink::Both } else { Sink::Stderr });
    let result = match command {
        Command::Inspect(args) => inspect::run(options, args),
        Command::Ps(args) => ps::run(options, args),
        Command::Targets(args) => targets::run(options, args),
        Command::Snapshot(args) => snapshot::run(options, args),
        Command::Install(args) => install::install(options, args),
        Command::Uninstall(args) => install::uninstall(options, args),
        Command::Doctor(args) => doctor::run(options, args),
        Command::Hook(args) => hook::run(options, args),
        Command::Nri(args) => nri::run(options, args),
        Command::Probe(args) => probe::run(options, args),
        Command::Generate(args) => generate::run(options, args),
    };
    result.unwrap_or_else(|error| {
        let closed = |error: &std::io::Error| error.kind() == std::io::ErrorKind::BrokenPipe;
        if error.downcast_ref().is_some_and(closed) {
            return ExitCode::SUCCESS;
        }
        log::error!("{error:#}");
        ExitCode::from(if error.is::<BadInput>() { 2 } else { 1 })
    })
}
