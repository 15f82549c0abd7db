//! `hook precreate` and the wrapper, on their own.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::race::{self, fed};
use crate::support::hosts::{AmdGpu, HostDir};
use crate::support::nvml::Nvml;
use crate::support::{Run, Scratch, oci, specs};
use crate::{mebibytes, ratio_row, row};

const ROUNDS: usize = 1000;
const USUAL_SIZE: usize = 10_000;

/// Shaped like podman's, and filled up to `size` bytes with variables, mounts and seccomp rules.
fn spec(scratch: &Scratch, mut spec: Value, size: usize) -> Value {
    spec["root"] = json!({"path": scratch.write("rootfs/etc/passwd", "").ancestors().nth(2)});
    spec["process"]["args"] = json!(["vllm", "serve", "model"]);
    spec["linux"]["cgroupsPath"] = json!(cgroup(0));
    for number in 0.. {
        if spec.to_string().len() >= size {
            break;
        }
        oci::push(&mut spec["process"]["env"], json!(format!("SERVICE_{number}_PORT=tcp://10.96.0.{number}:8080")));
        let volume = json!({"destination": format!("/data/{number}"), "type": "bind", "source": "/srv", "options": ["rbind", "ro"]});
        oci::push(&mut spec["mounts"], volume);
        let names: Vec<String> = (0..20).map(|call| format!("call_{number}_{call}")).collect();
        oci::push(&mut spec["linux"]["seccomp"]["syscalls"], json!({"names": names, "action": "SCMP_ACT_ALLOW"}));
    }
    spec
}

fn cgroup(container: usize) -> String {
    format!("machine.slice:libpod:{container:064x}")
}

fn with_all_of_amd() -> Value {
    let mut spec = specs::with_amd();
    // Earns a warning, so that there is a plan to deliver.
    spec["mounts"][1]["options"] = json!(["size=64m"]);
    oci::push(&mut spec["mounts"], json!({"destination": "/dev/dri", "type": "bind", "source": "/dev/dri"}));
    spec
}

fn hook(scratch: &Scratch, host: &HostDir, flags: &[&str]) -> Command {
    let mut command = scratch.gpuhook();
    command.arg("--host").arg(host.path()).args(flags).args(["hook", "precreate"]);
    command
}

/// Checks that the hook has work to do, and warms its cache.
fn warmed(scratch: &Scratch, name: &str, spec: &Value, mut hook: Command) -> PathBuf {
    assert!(hook.feed(spec.to_string()).exits(0).stdout.contains("GPUHOOK_PLAN"), "{name} gets no plan");
    scratch.write(name, spec.to_string())
}

pub fn starts() {
    let (scratch, blackwell) = (Scratch::new(), Nvml::new(8, 100));
    let (nvidia, stand_in) = (HostDir::nvidia(&scratch, &blackwell), blackwell.install(&scratch));
    let on_nvidia = || hook(&scratch, &nvidia, &["--nvml", stand_in.library.to_str().unwrap()]);
    let plain = scratch.write("plain.json", spec(&scratch, specs::plain(), USUAL_SIZE).to_string());
    let eight = spec(&scratch, specs::with_nvidia(0..8), USUAL_SIZE);
    let (eight_file, calls) = (warmed(&scratch, "eight.json", &eight, on_nvidia()), stand_in.calls().len());
    let copy = "use std::io::*; let mut spec = Vec::new(); stdin().read_to_end(&mut spec).unwrap(); stdout().write_all(&spec).unwrap()";
    let copy = race::minimal_program(&scratch, "copy", copy);
    let under_new_id = |round: usize| {
        fed(on_nvidia(), &scratch.write("new.json", eight.to_string().replace(&cgroup(0), &cgroup(round + 1))))
    };
    let cat = |_| fed(Command::new("/bin/cat"), &plain);
    let [cat_time, copy, none, again, new] = race::medians(
        ROUNDS,
        [
            &cat,
            &|_| fed(Command::new(&copy), &plain),
            &|_| fed(on_nvidia(), &plain),
            &|_| fed(on_nvidia(), &eight_file),
            &under_new_id,
        ],
    );
    assert_eq!(stand_in.calls().len(), calls, "NVML was called although the cache was warm");
    ratio_row("`hook precreate`, no accelerator", none, (cat_time, "`cat`"), 1.5);
    ratio_row("The same", none, (copy, "a minimal Rust copy"), 1.2);
    ratio_row("`hook precreate`, 8 NVIDIA GPUs, no NVML call", again, (cat_time, "`cat`"), 2.0);
    ratio_row("The same, with a new container's record to write", new, (cat_time, "`cat`"), 2.0);
    let mut peak = race::peak_kib(&on_nvidia(), &eight_file);

    match HostDir::capture(&scratch, "mi300x-8gpu-cpx") {
        Some(capture) => {
            let on_capture = || hook(&scratch, &capture, &[]);
            let all = warmed(&scratch, "amd.json", &spec(&scratch, with_all_of_amd(), USUAL_SIZE), on_capture());
            let [cat_time, time] = race::medians(ROUNDS, [&cat, &|_| fed(on_capture(), &all)]);
            ratio_row("`hook precreate`, all 63 partitions of an MI300X capture", time, (cat_time, "`cat`"), 3.0);
            peak = peak.max(race::peak_kib(&on_capture(), &all));
        }
        None => eprintln!("not measured: the MI300X capture is not in GPUHOOK_TEST_CAPTURES"),
    }
    let baseline = format!("{} (`cat`)", mebibytes(race::peak_kib(&Command::new("/bin/cat"), &plain)));
    row("A hook's peak memory", mebibytes(peak), baseline, mebibytes(peak), "≤ 5 MiB", peak <= 5 << 10);
}

/// Each step of ten should cost at most ten times as much.
pub fn growth() {
    let scratch = Scratch::new();
    let hosts = [8, 80].map(|count| {
        let own = Scratch::new();
        (HostDir::amd(&own, 512.0, &vec![AmdGpu::discrete(90_402, 192.0); count]), own)
    });
    let sizes = [(0, USUAL_SIZE), (1, 10 * USUAL_SIZE)];
    let files = sizes.map(|(host, size)| {
        warmed(
            &scratch,
            &format!("{host}.json"),
            &spec(&scratch, with_all_of_amd(), size),
            hook(&scratch, &hosts[host].0, &[]),
        )
    });
    let run = |step: usize| fed(hook(&scratch, &hosts[step].0, &[]), &files[step]);
    let [usual, tenfold] = race::medians(ROUNDS / 5, [&|_| run(0), &|_| run(1)]);
    ratio_row("A 100 KB spec on 80 GPUs", tenfold, (usual, "10 KB on 8"), 10.0);
    let [usual, tenfold] = [0, 1].map(|step| race::peak_kib(&run(step), &files[step]));
    let ratio = tenfold as f64 / usual as f64;
    row(
        "Its peak memory",
        mebibytes(tenfold),
        format!("{} (10 KB on 8)", mebibytes(usual)),
        format!("{ratio:.2} ×"),
        "≤ 10 ×",
        ratio <= 10.0,
    );
}

pub fn passing_through() {
    let scratch = Scratch::new();
    let body = r#"use std::os::unix::process::CommandExt; let _ = std::process::Command::new("/bin/true").args(std::env::args_os().skip(1)).exec();"#;
    let minimal = race::minimal_program(&scratch, "exec", body);
    let call = |mut command: Command, flags: &[&str]| {
        command.args(flags).args(["--root", "/run/runc", "state", "c1"]);
        command
    };
    let wrapper = |_| call(scratch.gpuhook(), &["runtime", "--runtime", "/bin/true", "--"]);
    let [minimal, wrapper] = race::medians(ROUNDS, [&|_| call(Command::new(&minimal), &[]), &wrapper]);
    ratio_row("`runtime`, passing a command through", wrapper, (minimal, "a minimal Rust `exec`"), 1.25);
}
