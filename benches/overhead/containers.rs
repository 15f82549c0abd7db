//! What a whole container pays: at its start, and in the programs that it runs.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::race::{self, fed};
use crate::support::hip::{self, Gpu};
use crate::support::hosts::HostDir;
use crate::support::oci::{self, Bundle, Runtime};
use crate::support::{GPUHOOK, Scratch};
use crate::{floor_row, ratio_row, row};

const EXAMPLE: [&str; 2] = ["--example", "b200-nvlink"];

/// NRI is left out: it gives runc the spec that the wrapper does, and its own time has a row.
pub fn whole_runs() {
    let scratch = Scratch::new();
    let mut bundle = Bundle::new(&scratch, Runtime::Runc);
    bundle.grant(&oci::nvidia(8)).args(&["/bin/true"]);
    let bare = bundle.spec.clone();
    let hooked = bundle.hook("prestart", &EXAMPLE).spec.clone();
    bundle.spec = bare.clone();
    let mut empty_hook = bare.clone();
    empty_hook["hooks"] = json!({"prestart": [{"path": "/bin/true"}]});
    bundle.spec["root"]["path"] = json!(bundle.rootfs.path);
    let for_precreate = scratch.write("precreate.json", bundle.spec.to_string());
    bundle.precreate(&EXAMPLE);

    let gpuhook = |args: &[&str]| {
        let mut command = Command::new(GPUHOOK);
        command.args(scratch.flags()).args(EXAMPLE).args(args);
        command
    };
    let runc = Runtime::Runc.path();
    let run = |mut runtime: Command, spec: &Value, round: usize| {
        std::fs::write(bundle.path.join("config.json"), spec.to_string()).unwrap();
        runtime
            .arg("--root")
            .arg(scratch.path("runc"))
            .args(["run", "--bundle"])
            .arg(&bundle.path)
            .arg(format!("{round:064x}"));
        runtime
    };
    let [bare, floor, prestart, edited, precreate, wrapper] = race::medians(
        300,
        [
            &|round| run(Command::new(&runc), &bare, round),
            &|round| run(Command::new(&runc), &empty_hook, round),
            &|round| run(Command::new(&runc), &hooked, 1000 + round),
            &|round| run(Command::new(&runc), &bundle.spec, round),
            &|_| fed(gpuhook(&["hook", "precreate"]), &for_precreate),
            &|round| run(gpuhook(&["runtime", "--runtime", runc.to_str().unwrap(), "--"]), &bare, 2000 + round),
        ],
    );
    for (way, time) in [("prestart", prestart), ("precreate", precreate + edited), ("runtime", wrapper)] {
        ratio_row(&format!("A whole `runc run` with 8 GPUs, through `{way}`"), time, (bare, "without gpuhook"), 1.1);
    }
    floor_row("the same with `/bin/true` as its prestart hook", floor, bare);
}

enum Preload {
    Nothing,
    Gpuhook,
    Empty,
}

pub fn library() {
    let scratch = Scratch::new();
    let host = HostDir::strix_halo(&scratch);
    let container = |preload: Preload| {
        let mut bundle = Bundle::new(&scratch, Runtime::Runc);
        let runtime = hip::runtime(
            hip::cc(),
            &bundle.rootfs.join("/bin").join(hip::LIBRARY),
            &[Gpu::strix_halo(&HostDir::amd_pci(0))],
        );
        hip::program(hip::cc(), "benches/memory_call.c", &runtime, &bundle.rootfs.join("/bin/memory-call"));
        hip::compile(hip::cc(), "benches/exec_time.c", &[], &bundle.rootfs.join("/bin/exec-time"));
        bundle.grant(&oci::amd());
        match preload {
            Preload::Nothing => {}
            Preload::Gpuhook => _ = bundle.precreate(&["--host", host.path().to_str().unwrap()]),
            Preload::Empty => {
                let flags = ["-shared", "-nostdlib", "-Wl,-z,noseparate-code,-z,norelro"];
                bundle
                    .rootfs
                    .compile("/lib/empty.so", "int unused;", &flags)
                    .write("/etc/ld.so.preload", "/lib/empty.so");
            }
        }
        bundle.idle();
        bundle
    };
    let containers = [Preload::Nothing, Preload::Gpuhook, Preload::Empty].map(container);
    let figure = |bundle: &Bundle, program| bundle.exec(&[program]).exits(0).json();

    let mut times = [Vec::new(), Vec::new(), Vec::new()];
    for turn in 0..3 * 101 {
        times[turn % 3].push(figure(&containers[turn % 3], "exec-time")["ns_per_exec"].as_u64().unwrap());
    }
    let [without, with, floor] = times.map(|mut times| Duration::from_nanos(*times.select_nth_unstable(50).1));
    ratio_row("One `exec` of `/bin/true` in the container, library preloaded", with, (without, "without"), 1.1);
    floor_row("the same with an empty library", floor, without);

    let [own, corrected] = [0, 1].map(|position| figure(&containers[position], "memory-call"));
    assert_ne!(own["total"], corrected["total"], "the library corrected nothing");
    let [before, after] = [&own, &corrected].map(|figures| figures["ns_per_call"].as_f64().unwrap() / 1e3);
    let allocations = corrected["allocations"].as_u64().unwrap() - own["allocations"].as_u64().unwrap();
    row(
        "A corrected `hipMemGetInfo`",
        format!("{after:.2} µs"),
        format!("{before:.2} µs (a stand-in's own)"),
        format!("{:.2} µs more, {allocations} allocations", after - before),
        "≤ 10 µs more, none",
        after - before <= 10.0 && allocations == 0,
    );
}
