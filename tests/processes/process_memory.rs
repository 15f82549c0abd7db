//! The `process-memory` rule, in real containers with the real pynvml.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::json;

use crate::support::hosts::HostDir;
use crate::support::nvml::{Nvml, Process, StandIn};
use crate::support::oci::{self, Bundle, Runtime, wait_until};
use crate::support::{GPUHOOK, Ran, Run, Scratch, source, tool};
use crate::{MIB, columns};

pub const EXAMPLE: [&str; 2] = ["--example", "h100-nvlink"];

pub fn enabled() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("etc/config.toml", "enable = [\"process-memory\"]\n");
    scratch
}

/// A container with a GPU that runs a scenario of `inside.py`.
fn container<'a>(scratch: &'a Scratch, runtime: Runtime, scenario: &str) -> (Bundle<'a>, StandIn) {
    let (mut bundle, stand_in) = (Bundle::new(scratch, runtime), Nvml::new(1, 90).install(scratch));
    bundle.add_python().rootfs.copy(source("tests/processes/inside.py"), "/inside.py");
    bundle.bind(&stand_in.folder, "/nvml", &[]).env("LD_LIBRARY_PATH=/nvml");
    bundle.args(&[tool("python/bin/python").to_str().unwrap(), "/inside.py", scenario]);
    (bundle, stand_in)
}

/// Runs it to its end, once `prepare` has had its host PID.
fn finish(bundle: &Bundle, stand_in: &StandIn, prepare: impl FnOnce(u32)) -> Ran {
    let pid = bundle.create().state()["pid"].as_u64().unwrap() as u32;
    fs::write(stand_in.folder.join("host-pid"), pid.to_string()).unwrap();
    prepare(pid);
    bundle.start();
    wait_until("the container ends", || bundle.state()["status"] == "stopped");
    let output = bundle.output();
    assert!(output.stdout.ends_with("done\n"), "{output:#?}");
    output
}

fn using_700_mib(pid: u32) -> Nvml {
    let mut nvml = Nvml::new(1, 90);
    nvml.gpus[0].processes = vec![Process::compute(pid, 700 * MIB)];
    nvml
}

fn own_usage(bundle: &Bundle, stand_in: &StandIn) -> String {
    finish(bundle, stand_in, |pid| stand_in.set(&using_700_mib(pid))).stdout.replace("\ndone\n", "")
}

const FOUND: &str = "[734003200]";

#[test]
fn case_16_ps_shows_both_pids_and_pynvml_finds_its_own() {
    for runtime in Runtime::BOTH {
        let (scratch, id) = (enabled(), format!("{:032x}{:032x}", std::process::id(), runtime as u8));
        let (mut bundle, stand_in) = container(&scratch, runtime, "own_usage");
        bundle.grant(&oci::nvidia(1)).through_wrapper(&EXAMPLE).spec["linux"]["cgroupsPath"] = json!(format!("/{id}"));
        let output = finish(&bundle, &stand_in, |pid| {
            let nvml = using_700_mib(pid);
            stand_in.set(&nvml);
            let host = HostDir::nvidia(&scratch, &nvml);
            let ran = crate::ps(&scratch, &host).args(["--json", "--nvml"]).arg(&stand_in.library).ok();
            let fields = ["pid", "container_pid", "container", "used_bytes"];
            assert_eq!(columns(&ran, &fields), json!([[pid, 1, id, 700 * MIB]]));
        });
        assert_eq!(output.stdout, format!("{FOUND}\ndone\n"));
    }
}

#[test]
fn without_the_rule_pynvml_finds_nothing() {
    let scratch = Scratch::new();
    let (mut bundle, stand_in) = container(&scratch, Runtime::Crun, "own_usage");
    bundle.grant(&oci::nvidia(1)).through_wrapper(&EXAMPLE);
    assert_eq!(own_usage(&bundle, &stand_in), "[]");
    assert!(!scratch.path("state/host-pidns").exists());
}

#[test]
fn works_under_both_hooks_for_an_ordinary_user_in_a_user_namespace() {
    for runtime in Runtime::BOTH {
        for prestart in [true, false] {
            let scratch = enabled();
            let (mut bundle, stand_in) = container(&scratch, runtime, "own_usage");
            bundle.user_namespace(&oci::nvidia(1)).spec["process"]["user"] = json!({"uid": 1000, "gid": 1000});
            if prestart {
                bundle.hook("prestart", &EXAMPLE);
            } else {
                bundle.precreate(&EXAMPLE);
            }
            assert_eq!(own_usage(&bundle, &stand_in), FOUND, "{runtime:?}, prestart {prestart}");
        }
    }
}

#[test]
fn translates_every_form_of_list() {
    for scenario in [
        "every_version_and_kind",
        "counts_and_sizes",
        "driver_that_translates",
        "colliding_foreign_pid",
        "collision_with_a_process_that_has_no_gpu_open",
        "many_threads",
        "other_calls_and_errors",
    ] {
        let scratch = enabled();
        let (mut bundle, stand_in) = container(&scratch, Runtime::Crun, scenario);
        bundle.grant(&oci::nvidia(1)).through_wrapper(&EXAMPLE);
        finish(&bundle, &stand_in, drop);
    }
}

#[test]
fn a_stale_pin_is_renewed_once_however_many_hooks_start() {
    let scratch = enabled();
    let pin = scratch.write("state/host-pidns", "");
    fs::set_permissions(&pin, fs::Permissions::from_mode(0o444)).unwrap();
    let (mut bundle, stand_in) = container(&scratch, Runtime::Runc, "own_usage");
    bundle.grant(&oci::nvidia(1)).spec["root"]["path"] = json!(bundle.rootfs.path);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            let (mut hook, spec) = (bundle.host.command(GPUHOOK), bundle.spec.to_string());
            hook.args(scratch.flags()).args(EXAMPLE).args(["hook", "precreate"]);
            scope.spawn(move || hook.feed(spec).exits(0));
        }
    });
    bundle.through_wrapper(&EXAMPLE);
    assert_eq!(own_usage(&bundle, &stand_in), FOUND);
    assert_eq!(bundle.host.mount_points().iter().filter(|point| Path::new(point) == pin).count(), 1);
}

#[test]
fn says_why_the_namespace_cannot_be_had_and_takes_a_pin_from_the_host() {
    for (confinement, cause) in [
        (["unshare", "--pid", "--fork", "--mount-proc"], "hostPID"),
        (["setpriv", "--bounding-set", "-sys_admin", "--"], "CAP_SYS_ADMIN"),
    ] {
        let scratch = enabled();
        let mut bundle = Bundle::new(&scratch, Runtime::Crun);
        bundle.grant(&oci::nvidia(1)).spec["root"]["path"] = json!(bundle.rootfs.path);
        let hook = || {
            let mut hook = bundle.host.command(confinement[0]);
            hook.args(&confinement[1..]).arg(GPUHOOK).args(scratch.flags()).args(EXAMPLE).args(["hook", "precreate"]);
            hook.feed(bundle.spec.to_string()).exits(0)
        };
        let refused = hook();
        assert!(refused.stderr.contains(cause) && !refused.stdout.contains("libgpuhook-nvml.so"), "{refused:#?}");
        bundle.host.sh(refused.stderr.split('`').find(|part| part.starts_with("touch ")).unwrap());
        assert!(hook().stdout.contains("libgpuhook-nvml.so"));
    }
}

#[test]
fn the_nri_service_is_given_its_pin_beforehand_if_the_rule_is_on() {
    for (scratch, is_pinned) in [(enabled(), true), (crate::support::Scratch::new(), false)] {
        let host = oci::Namespace::new();
        host.command(GPUHOOK).args(scratch.flags()).args(["nri", "--prepare"]).ok();
        assert_eq!(host.mount_points().contains(&scratch.path("state/host-pidns").display().to_string()), is_pinned);
    }
}
