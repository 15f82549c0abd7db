//! `gpuhook doctor`.

use std::process::ExitCode;

use crate::options::Options;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_options: Options, _args: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("not built yet")
}
