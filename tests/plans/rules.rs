//! The rules and the steering that `cases.rs` does not reach, each beside its nearest non-case.

use serde_json::json;

use crate::Plan;
use crate::support::hosts::{AmdGpu, HostDir};
use crate::support::{Scratch, specs};

#[test]
fn nccl_p2p_needs_the_operator_and_a_translating_iommu() {
    let enabled = "enable = [\"nccl-p2p\"]";
    assert_eq!(Plan::configured(enabled, "l40s-iommu", "").variable("NCCL_P2P_DISABLE"), Some("1"));
    Plan::configured(enabled, "h100-nvlink", "").expect("nccl-p2p", "skipped", &[]);
    Plan::on("l40s-iommu", "-e GPUHOOK_ENABLE=nccl-p2p").expect("nccl-p2p", "skipped", &["off by default"]);
}

#[test]
fn bridged_pairs_keep_custom_all_reduce_at_size_two() {
    let plan = |line| Plan::on("a100-bridged-pairs", line);
    let pairs = plan("-- vllm serve m --tensor-parallel-size 2");
    pairs.expect("custom-all-reduce", "skipped", &["size 2"]);
    assert_eq!(pairs.0["peer_access"][0], json!([true, true, false, false]));
    for line in ["-- vllm serve m -tp 4", "-- vllm serve m", "-e CUDA_VISIBLE_DEVICES=0,2,1,3 -- vllm serve m -tp 2"] {
        plan(line).expect("custom-all-reduce", "applied", &[]);
    }
}

#[test]
fn a_cap_applies_only_below_the_real_total() {
    for cap in ["-e GPUHOOK_VRAM=24GiB", "-e GPUHOOK_VRAM=24G", "--annotation gpuhook/vram=24g"] {
        Plan::on("h100-nvlink", &format!("--gpus 1 {cap}")).expect("vram", "applied", &["becomes 24 GiB"]);
    }
    Plan::on("h100-nvlink", "--gpus 1 -e GPUHOOK_VRAM=200GiB").expect("vram", "skipped", &["not below"]);
    Plan::on("h100-nvlink", "--gpus 1 -e GPUHOOK_VRAM=plenty").expect("vram", "warning", &["plenty", "24GiB"]);
    Plan::on("strix-halo", "-e GPUHOOK_VRAM=off").expect("vram", "skipped", &["GPUHOOK_VRAM"]);
}

#[test]
fn the_clamp_to_the_memory_limit_is_opt_in() {
    Plan::configured("vram_clamp = true", "gb10", "--memory 32g").expect("vram", "applied", &["becomes 32 GiB"]);
    assert!(!Plan::on("gb10", "--memory 32g").0["decisions"].to_string().contains("becomes 32 GiB"));
    Plan::configured("vram_clamp = true", "h100-nvlink", "--memory 32g").expect("vram", "skipped", &[]);
}

#[test]
fn an_override_is_set_only_where_the_substitute_is_safe() {
    let scratch = Scratch::new();
    let host = HostDir::amd(&scratch, 64.0, &[AmdGpu::discrete(100_301, 12.0)]);
    let plan = |built_for: &str| Plan::on_host(&scratch, &host, &format!("-e PYTORCH_ROCM_ARCH={built_for}"));
    assert_eq!(plan("gfx90a;gfx1030").variable("HSA_OVERRIDE_GFX_VERSION"), Some("10.3.0"));
    plan("gfx1030;gfx1031").expect("gpu-code", "skipped", &["has code"]);
    plan("gfx942").expect("gpu-code", "warning", &["gfx1031", "targets --check"]);
    Plan::on("b200-nvlink", "-e TORCH_CUDA_ARCH_LIST=8.0;9.0").expect("gpu-code", "warning", &["sm_100"]);
    Plan::on("b200-nvlink", "-e TORCH_CUDA_ARCH_LIST=8.0;9.0+PTX").expect("gpu-code", "skipped", &["compute_90"]);
}

#[test]
fn scratch_reclaim_is_turned_off_for_old_firmware_only() {
    for (properties, expected) in [("fw_version 176\n", Some("1")), ("fw_version 177\n", None)] {
        let scratch = Scratch::new();
        let host = HostDir::amd(&scratch, 512.0, &[AmdGpu { properties, ..AmdGpu::discrete(90_402, 192.0) }]);
        assert_eq!(Plan::on_host(&scratch, &host, "").variable("HSA_NO_SCRATCH_RECLAIM"), expected);
    }
}

#[test]
fn some_of_the_tpu_chips_get_bounds_and_all_get_none() {
    let scratch = Scratch::new();
    let host = HostDir::tpu(&scratch, 0x63, 4);
    let some = Plan::on_host(&scratch, &host, "--device /dev/vfio/11 --device /dev/vfio/12");
    assert_eq!(some.variable("TPU_CHIPS_PER_PROCESS_BOUNDS"), Some("1,2,1"));
    some.expect("tpu-hugepages", "warning", &["transparent_hugepage/enabled"]);
    host.set_huge_pages("always");
    Plan::on_host(&scratch, &host, "").expect("tpu-bounds", "skipped", &[]).expect("tpu-hugepages", "skipped", &[]);
}

#[test]
fn a_container_turns_rules_off_however_it_writes_the_list() {
    let mut spec = specs::with_nvidia([0]);
    spec["annotations"] = json!({"gpuhook/disable": " VRAM , Flashinfer-CUDA-norm "});
    Plan::of_spec("b200-nvlink", &spec).expect("flashinfer-cuda-norm", "skipped", &["gpuhook/disable"]);
    assert_eq!(Plan::on("b200-nvlink", "-e GPUHOOK_DISABLE=all").0["env"], json!({}));
    Plan::on("b200-nvlink", "-e GPUHOOK_DISABLE=cpu-thread").expect("cpu-threads", "warning", &["did you mean"]);
}

#[test]
fn a_request_counts_for_what_the_host_has_and_is_named() {
    let plan = Plan::on("b200-nvlink", "-e NVIDIA_VISIBLE_DEVICES=1,3");
    assert_eq!((plan.devices(), &plan.0["rests_on_request"]), (2, &json!(true)));
    assert_eq!(Plan::on("strix-halo", "-e NVIDIA_VISIBLE_DEVICES=all").devices(), 0);
}

#[test]
fn sandboxes_virtual_machines_and_skipped_namespaces_are_left_alone() {
    for (key, value, why) in [
        ("io.kubernetes.cri.container-type", "sandbox", "sandbox"),
        ("io.katacontainers.pkg.oci.container_type", "pod_container", "virtual machine"),
        ("io.kubernetes.cri.sandbox-namespace", "kube-system", "skip_namespaces"),
    ] {
        let mut spec = specs::with_nvidia([0]);
        spec["annotations"] = json!({key: value});
        assert_eq!(Plan::of_spec("b200-nvlink", &spec).expect("vram", "skipped", &[why]).0["env"], json!({}));
    }
}
