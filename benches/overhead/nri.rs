//! The NRI service's time per container and its memory, with the benchmark as the runtime.

#[path = "../../tests/nri/runtime/mod.rs"]
mod runtime;

use std::time::{Duration, Instant};

use runtime::{Adjustment, Container, Service};

use crate::support::Scratch;
use crate::support::hosts::HostDir;
use crate::support::nvml::Nvml;
use crate::{mebibytes, millis, row};

const CONTAINERS: usize = 1000;
const EARLY: usize = 100;

/// Times each container from the request's first byte to the answer's last.
pub fn service() {
    let (scratch, blackwell) = (Scratch::new(), Nvml::new(8, 100));
    let (host, stand_in) = (HostDir::nvidia(&scratch, &blackwell), blackwell.install(&scratch));
    let service = Service::start(
        scratch.gpuhook().arg("--host").arg(host.path()).arg("--nvml").arg(&stand_in.library).arg("nri"),
    );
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
    let (median, p99, rss_kib) =
        (format!("{} (median)", millis(percentile(50))), percentile(99), service.resident_kib());
    row(
        "NRI, p99 of 1,000 containers with 8 GPUs",
        millis(p99),
        median,
        millis(p99),
        "≤ 1 ms",
        p99 <= Duration::from_millis(1),
    );
    let (early, growth) =
        (format!("{} (after {EARLY})", mebibytes(early_rss_kib)), rss_kib as f64 / early_rss_kib as f64);
    let is_met = rss_kib <= 10 << 10 && growth < 1.1;
    row("Its memory after them", mebibytes(rss_kib), early, format!("{growth:.2} ×"), "flat, ≤ 10 MiB", is_met);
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
