//! `gpuhook nri`.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::deliver::nri::{self, MetricsAddress};
use crate::options::Options;

#[derive(clap::Args)]
pub struct Args {
    /// The runtime's NRI socket
    #[arg(long, value_name = "PATH", default_value = "/var/run/nri/nri.sock")]
    socket: PathBuf,

    /// Serve Prometheus metrics at http://ADDR/metrics, such as 127.0.0.1:9464 or :9464
    #[arg(long, value_name = "ADDR")]
    metrics: Option<MetricsAddress>,
}

pub fn run(options: Options, args: Args) -> anyhow::Result<ExitCode> {
    nri::serve(options, &args.socket, args.metrics)?;
    Ok(ExitCode::SUCCESS)
}
