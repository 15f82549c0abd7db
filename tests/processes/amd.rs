//! `ps` on AMD GPUs.

use serde_json::json;

use crate::support::hosts::HostDir;
use crate::support::{Run, Scratch};
use crate::{MIB, add_contained, columns, ps};

const FIELDS: [&str; 3] = ["device_index", "pid", "used_bytes"];

fn kfd(host: &HostDir, file: &str, content: impl ToString) {
    host.write(&format!("sys/class/kfd/kfd/proc/{file}"), content.to_string() + "\n");
}

fn fdinfo(host: &HostDir, pid: u32, descriptor: u32, card: u32, client: u32, memory: &str) {
    let pci = HostDir::amd_pci(card);
    let text = format!("pos:\t0\ndrm-driver:\tamdgpu\ndrm-client-id:\t{client}\ndrm-pdev:\t{pci}\n{memory}");
    host.write(&format!("proc/{pid}/fdinfo/{descriptor}"), text);
}

#[test]
fn kfd_gives_compute_processes_on_the_gpus_that_they_use() {
    let scratch = Scratch::new();
    let host = HostDir::discrete_and_apu(&scratch);
    let id = add_contained(&host, 100, "python3");
    kfd(&host, "100/vram_1000", 0);
    kfd(&host, "100/vram_1001", 900 * MIB);
    // KFD's figure is not added to, and an open render node alone is no use of a GPU.
    fdinfo(&host, 100, 4, 0, 1, "drm-memory-vram:\t12 KiB\n");
    fdinfo(&host, 100, 5, 1, 2, "drm-memory-vram:\t921600 KiB\n");
    // A kernel without the figure, and a process that has all but gone.
    kfd(&host, "200/queues/0/gpuid", 1000);
    kfd(&host, "300/pasid", 32769);

    let ran = ps(&scratch, &host).arg("--json").ok();
    assert_eq!(columns(&ran, &FIELDS), json!([[0, 200, null], [1, 100, 900 * MIB]]));
    let ran = ps(&scratch, &host).args(["--json", "--device", "1"]).ok();
    assert_eq!(columns(&ran, &["container", "container_pid"]), json!([[id, 7]]));
}

#[test]
fn fdinfo_counts_each_client_once_and_gtt_only_on_an_apu() {
    let scratch = Scratch::new();
    let host = HostDir::discrete_and_apu(&scratch);
    let memory = "drm-total-vram:\t9 MiB\ndrm-resident-vram:\t2 MiB\ndrm-memory-gtt:\t1024 KiB\n";
    for (descriptor, card, client) in [(3, 0, 10), (4, 0, 10), (5, 0, 11), (6, 1, 12)] {
        fdinfo(&host, 100, descriptor, card, client, memory);
    }
    host.write("proc/100/fdinfo/0", "pos:\t0\n");
    fdinfo(&host, 200, 3, 0, 13, "");
    fdinfo(&host, 300, 3, 0, 14, "drm-memory-vram:\t0 KiB\n");

    let ran = ps(&scratch, &host).arg("--json").ok();
    assert_eq!(columns(&ran, &FIELDS), json!([[0, 100, 4 * MIB], [0, 200, null], [1, 100, 3 * MIB]]));
}
