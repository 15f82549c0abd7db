//! `gpuhook probe`, which gpuhook itself starts to ask NVML.

use std::process::ExitCode;

pub use crate::host::Probe as Args;
use crate::options::Options;

pub fn run(_options: Options, probe: Args) -> anyhow::Result<ExitCode> {
    probe.run()?;
    Ok(ExitCode::SUCCESS)
}
