//! The NRI service's time per container and its memory, with the benchmark as the runtime.

#[path = "../../tests/nri/runtime/mod.rs"]
mod runtime;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use runtime::{Adjustment, Container, Service};

const CONTAINERS: usize = 1000;
const EARLY: usize = 100;

pub struct NriFigures {
    /// From the request's first byte to the answer's last.
    pub p50: Duration,
    pub p99: Duration,
    /// Resident memory after 100 containers, and after all 1,000.
    pub early_rss_kib: u64,
    pub final_rss_kib: u64,
}

/// `flags` name a state directory and a host with eight NVIDIA GPUs that some rule applies to.
pub fn measure(gpuhook: &Path, flags: &[String]) -> NriFigures {
    let service = Service::start(Command::new(gpuhook).args(flags).arg("nri"));
    let mut runtime = service.connect();
    // Waits out the service's warming of the cache.
    runtime.create(&container(0));

    let mut times = Vec::with_capacity(CONTAINERS);
    let mut early_rss_kib = 0;
    for number in 1..=CONTAINERS {
        let request = container(number).request();
        let sent = Instant::now();
        let response = runtime.call("CreateContainer", request);
        times.push(sent.elapsed());
        assert!(Adjustment::parse(&response).variable("GPUHOOK_PLAN").is_some(), "container {number} was not adjusted");
        if number == EARLY {
            early_rss_kib = service.resident_kib();
        }
    }
    times.sort();
    let percentile = |percent: usize| times[CONTAINERS * percent / 100 - 1];
    NriFigures { p50: percentile(50), p99: percentile(99), early_rss_kib, final_rss_kib: service.resident_kib() }
}

/// About 10 KB, most of it a pod's service variables and the driver's files.
fn container(number: usize) -> Container {
    let mut container = Container::new(number, 8);
    container.env.extend((0..80).map(|index| format!("SERVICE_{index}_PORT_8080_TCP=tcp://10.96.0.{index}:8080")));
    for index in 0..50 {
        let library = format!("/usr/lib/x86_64-linux-gnu/libnvidia-part{index}.so.580.65");
        container.mounts.push([library.clone(), "bind".into(), library]);
    }
    container
}
