//! What gpuhook costs, each figure beside its baseline from the same run: `sudo benches/run`.
//! docs/performance.md gives the method. Arguments choose among the parts.

mod containers;
mod hooks;
mod nri;
mod race;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::fmt::Display;
use std::time::Duration;

const PARTS: [(&str, fn()); 6] = [
    ("hooks", hooks::starts),
    ("growth", hooks::growth),
    ("wrapper", hooks::passing_through),
    ("containers", containers::whole_runs),
    ("library", containers::library),
    ("nri", nri::service),
];

fn main() {
    // `cargo test --all-targets` runs benchmarks too, unoptimised and without this flag.
    if !std::env::args().any(|arg| arg == "--bench") {
        return println!("the benchmark runs under `cargo bench` only");
    }
    support::require_root();
    let chosen: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    println!("| Work | gpuhook | Baseline | Result | Goal | Met |\n|---|---|---|---|---|---|");
    for (name, part) in PARTS {
        if chosen.is_empty() || chosen.iter().any(|choice| choice == name) {
            part();
        }
    }
}

fn row(work: &str, figure: impl Display, baseline: impl Display, result: impl Display, goal: impl Display, met: bool) {
    println!("| {work} | {figure} | {baseline} | {result} | {goal} | {} |", if met { "yes" } else { "**no**" });
}

fn ratio_row(work: &str, time: Duration, (baseline, name): (Duration, &str), goal: f64) {
    let ratio = time.div_duration_f64(baseline);
    row(
        work,
        millis(time),
        format!("{} ({name})", millis(baseline)),
        format!("{ratio:.2} ×"),
        format!("≤ {goal} ×"),
        ratio <= goal,
    );
}

/// What any solution would pay.
fn floor_row(work: &str, time: Duration, baseline: Duration) {
    let ratio = time.div_duration_f64(baseline);
    println!("| Floor: {work} | {} | {} | {ratio:.2} × | | |", millis(time), millis(baseline));
}

fn millis(time: Duration) -> String {
    format!("{:.2} ms", time.as_secs_f64() * 1e3)
}

fn mebibytes(kib: u64) -> String {
    format!("{:.1} MiB", kib as f64 / 1024.0)
}
