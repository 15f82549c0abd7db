//! What is particular to `hook prestart`.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::oci::{self, Runtime};
use crate::support::{GPUHOOK, Run, Scratch};
use crate::trial::*;

const PRESTART: &[Way] = &[Way::Prestart];

#[test]
fn a_second_hook_or_a_second_way_in_changes_nothing() {
    each_with_gpu(Way::ALL, |trial| {
        trial.sh(LOOK_AROUND);
        let once = trial.run();
        trial.hook("prestart", &B200).hook("createRuntime", &B200);
        let again = trial.run();
        assert_served(&again);
        assert_eq!(payload_mounts(&again), payload_mounts(&once));
    });
}

#[test]
fn it_serves_a_container_whose_root_is_already_pivoted_and_logs_one_line() {
    each_with_gpu(PRESTART, |trial| {
        oci::Bundle::idle(trial);
        let first = trial.call_prestart(&trial.state()).exits(0);
        assert_eq!((first.stdout.as_str(), first.stderr.lines().count()), ("", 1), "{first:#?}");
        assert!(first.stderr.contains("flashinfer-cuda-norm"), "{first:#?}");
        assert_served(&trial.exec(&["env"]));
        assert_eq!(trial.call_prestart(&trial.state()).exits(0).stderr, "");
    });
}

#[test]
fn an_etc_on_the_containers_own_tmpfs_or_with_a_file_to_mount_on() {
    each_with_gpu(PRESTART, |trial| {
        trial.mount(json!({"destination": "/etc", "type": "tmpfs", "source": "tmpfs"}));
        assert_served(&trial.run());

        let volume = trial.scratch.write("volume/ld.so.preload", "").with_file_name("");
        trial.bind(&volume, "/etc", &["ro"]);
        assert_eq!(additions(&volume, || assert_served(&trial.run())), [""; 0]);
    });
}

#[test]
fn containers_that_share_a_rootfs_each_keep_their_own_plan() {
    each_with_gpu(PRESTART, |trial| {
        let mut other = Trial::new(trial.scratch, trial.runtime, trial.way);
        other.spec["root"]["path"] = json!(trial.rootfs.path);
        other.flags[1] = "strix-halo".into();
        other.grant(&oci::amd());
        std::thread::scope(|scope| {
            scope.spawn(|| other.idle());
            trial.idle();
        });
        let applied = ["printenv", "GPUHOOK_APPLIED"];
        assert_eq!(other.exec(&applied).stdout, "vram\n");
        other.delete();
        assert_eq!(trial.exec(&applied).stdout, "flashinfer-cuda-norm\n");
    });
}

#[test]
fn the_bundle_and_the_rootfs_may_be_reached_through_symlinks() {
    each_with_gpu(PRESTART, |trial| {
        let real = trial.scratch.path("moved bundle");
        fs::rename(&trial.path, &real).unwrap();
        std::os::unix::fs::symlink(&real, &trial.path).unwrap();
        assert_served(&trial.run());
    });
}

#[test]
fn an_ordinary_users_runtime() {
    each(PRESTART, |trial| {
        let gpuhook = trial.scratch.write("gpuhook", "");
        trial.user_namespace(&oci::nvidia(1)).hook("prestart", &B200);
        trial.spec["hooks"]["prestart"][0]["path"] = json!(gpuhook);
        trial.spec["linux"].as_object_mut().unwrap().remove("cgroupsPath");
        for key in ["uidMappings", "gidMappings"] {
            trial.spec["linux"][key] = json!([{"containerID": 0, "hostID": 4321, "size": 1}]);
        }
        trial.write_spec();
        Command::new("chown").args(["-hR", "4321:4321"]).arg(trial.scratch.path("")).ok();
        trial.host.sh(&format!("mount --bind -o ro {GPUHOOK} {}", gpuhook.display()));

        let mut run = trial.host.command("setpriv");
        run.args(["--reuid=4321", "--regid=4321", "--clear-groups"]).arg(trial.runtime.path());
        run.arg("--root").arg(trial.path.join("runtime")).args(["run", "--bundle"]).arg(&trial.path).arg(&trial.id);
        let ran = run.ok();
        match trial.runtime {
            Runtime::Runc => assert_served(&ran),
            // crun closes its process's folder in /proc to an ordinary user.
            Runtime::Crun => assert!(trial.record().contains("cannot look into"), "{}", trial.record()),
        }
    });
}

#[test]
fn a_process_that_is_no_container_on_this_rootfs_is_left_alone() {
    let scratch = Scratch::new();
    let mut trial = Trial::new(&scratch, Runtime::Runc, Way::Prestart);
    trial.grant(&oci::nvidia(1));
    // As a VM's monitor or gVisor's sandbox: a process with a root of its own, or with the host's.
    let mut sandbox = trial.next();
    oci::Bundle::idle(&mut sandbox);

    for (pid, cause) in [
        (sandbox.state()["pid"].clone(), "sandbox"),
        (json!(trial.host.pid()), "mount namespace"),
        (json!(0), "process 0"),
    ] {
        let (mounts, state) = (trial.host.mount_points(), json!({"id": trial.id, "pid": pid, "bundle": trial.path}));
        let added = additions(&trial.rootfs.path, || {
            let ran = trial.call_prestart(&state).exits(0);
            assert!(ran.stderr.contains(cause), "{ran:#?}");
        });
        assert_eq!((added, trial.host.mount_points()), (vec![], mounts));
    }
    assert_untouched(&sandbox.exec(&["sh", "-c", LOOK_AROUND]));
}

#[test]
fn a_vm_or_a_pod_sandbox_is_left_alone() {
    for (key, value) in
        [("io.kubernetes.cri.container-type", "sandbox"), ("io.katacontainers.pkg.oci.container_type", "pod_container")]
    {
        each_with_gpu(PRESTART, |trial| {
            trial.spec["annotations"] = json!({key: value});
            trial.sh(LOOK_AROUND);
            assert_untouched(&trial.run());
        });
    }
}

#[test]
fn only_on_error_fail_lets_a_failure_stop_the_container() {
    each_with_gpu(PRESTART, |trial| {
        trial.scratch.write("etc/config.toml", "mode = \n");
        trial.sh(LOOK_AROUND);
        assert_untouched(&trial.run());

        trial.scratch.write("etc/config.toml", "on_error = \"fail\"\n");
        let state = json!({"id": trial.id, "pid": 0, "bundle": trial.path});
        trial.call_prestart(&state).exits(1);
        trial.spec["linux"]["devices"] = json!([]);
        assert_eq!(trial.call_prestart(&state).exits(0).stderr, "");
    });
}

#[test]
fn a_broken_state_is_logged_as_text_and_stops_nothing() {
    let scratch = Scratch::new();
    for state in ["", "{", "[]", r#"{"id":"a\nb","pid":-1}"#, r#"{"id":"c","pid":1,"bundle":"/missing\u001b[2J\n"}"#] {
        let ran = scratch.gpuhook().args(["hook", "prestart"]).feed(state).exits(0);
        assert_eq!(ran.stderr.lines().count(), 1, "{ran:#?}");
        assert!(!ran.stderr.contains('\x1b'), "{ran:#?}");
    }
}
