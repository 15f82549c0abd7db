//! `inspect` on TPU, WSL2 and empty hosts, and what it prints.

use serde_json::{Value, json};

use crate::support::hosts::HostDir;
use crate::support::{Run, Scratch};
use crate::{assert_mentions, each, inspected, on_host};

#[test]
fn a_host_without_an_accelerator_says_so() {
    let scratch = Scratch::new();
    let host = HostDir::new(&scratch);
    let ran = on_host(&scratch, host.path()).arg("inspect").ok();
    assert_mentions(ran.stdout, "No accelerator");
    assert_eq!(ran.stderr, "");
    let result = inspected(&scratch, &host);
    assert_eq!(json!([result["schema"], result["devices"], result["transparent_hugepages"]]), json!([1, [], null]));
    assert!(!scratch.path("state").exists());
}

#[test]
fn a_gpu_without_its_driver_is_pointed_out() {
    let scratch = Scratch::new();
    let host = HostDir::new(&scratch);
    for (function, class) in [("0", "0x030200"), ("1", "0x040300")] {
        let pci = format!("0000:01:00.{function}");
        host.add_pci(&pci, 0x10de, 0x2684).write(&format!("sys/bus/pci/devices/{pci}/class"), class);
    }
    let problem = "the NVIDIA GPU at 0000:01:00.0 has no driver; load nvidia";
    assert_eq!(inspected(&scratch, &host)["problems"], json!([problem]));
}

#[test]
fn every_tpu_generation_has_its_nodes() {
    let (accel, vfio) = (["/dev/accel0", "/dev/accel1"], ["/dev/vfio/10", "/dev/vfio/11"]);
    for (id, arch, nodes) in [
        (0x27, "v3", accel),
        (0x56, "plc", accel),
        (0x5e, "v4", accel),
        (0x62, "v5p", vfio),
        (0x63, "v5e", vfio),
        (0x6f, "v6e", vfio),
        (0x76, "tpu7x", vfio),
        (0x83, "tpu8i", vfio),
        (0x7c, "tpu8t", vfio),
    ] {
        let scratch = Scratch::new();
        let host = HostDir::tpu(&scratch, id, 2);
        let result = inspected(&scratch, host.add_pci("0000:00:04.1", 0x1ae0, id).add_pci("0000:00:09.0", 0x8086, id));
        assert_eq!(each(&result, "vendor"), json!(["google", "google"]));
        assert_eq!((each(&result, "arch"), each(&result, "node")), (json!([arch, arch]), json!(nodes)));
    }
}

#[test]
fn tpu_v2_differs_from_v3_by_its_subsystem() {
    let scratch = Scratch::new();
    let host = HostDir::tpu(&scratch, 0x27, 1);
    host.write("sys/bus/pci/devices/0000:00:04.0/subsystem_device", "0x004e\n");
    assert_eq!(each(&inspected(&scratch, &host), "arch"), json!(["v2"]));
}

#[test]
fn wsl_is_one_gpu_of_unknown_vendor() {
    let scratch = Scratch::new();
    let result = inspected(&scratch, HostDir::new(&scratch).write("dev/dxg", ""));
    assert_eq!((each(&result, "vendor"), each(&result, "arch")), (json!([null]), json!([null])));
}

#[test]
fn system_facts_are_read_or_null() {
    let scratch = Scratch::new();
    let host = HostDir::new(&scratch);
    host.write("proc/cpuinfo", "processor\t: 0\n\nprocessor\t: 1\n");
    assert_eq!(inspected(&scratch, &host)["cpus"], 2);
    host.set_cpus(40).write("sys/devices/system/node/online", "0-1\n");
    for mode in ["always", "madvise", "never"] {
        let result = inspected(&scratch, host.set_huge_pages(mode));
        assert_eq!(
            json!([result["transparent_hugepages"], result["cpus"], result["numa_nodes"]]),
            json!([mode, 40, 2])
        );
    }
    let result = inspected(&scratch, host.write("proc/meminfo", "MemTotal: 99999999999999999999 kB\n"));
    assert_eq!(result["memory_bytes"], Value::Null);
    assert_mentions(&result["problems"], "proc/meminfo");
}

#[test]
fn control_characters_in_a_name_stay_text() {
    let scratch = Scratch::new();
    let host = HostDir::strix_halo(&scratch);
    host.write("sys/class/drm/card0/device/product_name", b"A\x1b[2J\nB\xc2\x9b\xffC\n");
    for args in [&["inspect"][..], &["inspect", "--json"], &["snapshot", "-"]] {
        let text = on_host(&scratch, host.path()).args(args).env("CLICOLOR_FORCE", "1").ok().stdout;
        assert!(!text.contains("\x1b[2J") && !text.contains("\nB") && !text.contains('\u{9b}'), "{args:?}: {text:?}");
        assert_mentions(text, "[2J\\nB");
    }
}

#[test]
fn the_table_and_matrix_show_bridged_pairs() {
    let text = Scratch::new().gpuhook().args(["--example", "a100-bridged-pairs", "inspect"]).ok().stdout;
    assert_mentions(&text, "3  nvidia  NVIDIA A100 80GB PCIe  sm_80  80 GiB  0000:ca:00.0  /dev/nvidia3  1  ");
    assert_mentions(&text, "some pairs lack it");
    assert_mentions(&text, "\n  1        NVLink  .       none    none\n");
}
