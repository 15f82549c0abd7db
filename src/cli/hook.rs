//! `gpuhook hook`.

use std::process::ExitCode;

use crate::context::{Context, HOOK_NVML_WAIT};
use crate::deliver::{precreate, prestart};
use crate::options::Options;

#[derive(Debug, PartialEq, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    pub stage: Stage,
}

#[derive(Debug, PartialEq, clap::Subcommand)]
pub enum Stage {
    /// Mount the settings into the container whose state is on stdin (stages prestart and createRuntime)
    Prestart,
    /// Edit the spec on stdin, and return it on stdout (podman's stage precreate)
    Precreate,
}

pub fn run(options: Options, args: Args) -> anyhow::Result<ExitCode> {
    let context = Context::new(options, HOOK_NVML_WAIT);
    match args.stage {
        Stage::Prestart => prestart::run(&context)?,
        Stage::Precreate => precreate::run(&context)?,
    }
    Ok(ExitCode::SUCCESS)
}
