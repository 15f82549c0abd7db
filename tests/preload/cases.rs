//! Hosts that users have reported, as a program in a real container sees them.

use crate::library::joined;
use crate::support::Scratch;
use crate::support::hip::{self, Gpu, gib};
use crate::support::hosts::{AmdGpu, HostDir};
use crate::support::oci::{self, Bundle, Node, Runtime};

/// A container that has every GPU of `host`, and a stand-in HIP with each one's own free and total GiB.
fn container<'a>(scratch: &'a Scratch, host: &HostDir, own: &[(f64, f64)], env: &[&str]) -> Bundle<'a> {
    let mut bundle = Bundle::new(scratch, Runtime::Runc);
    let gpus: Vec<_> =
        own.iter().zip(0..).map(|(&(free, total), card)| Gpu::new(&HostDir::amd_pci(card), free, total)).collect();
    hip::install(&bundle.rootfs.join("/bin"), &gpus);
    bundle.grant(&oci::amd()).args(&[hip::PROGRAM]);
    if gpus.len() > 1 {
        bundle.grant(&[Node::new("/dev/dri/renderD129", 226, 129)]);
    }
    env.iter().for_each(|entry| _ = bundle.env(entry));
    bundle.precreate(&["--host", host.path().to_str().unwrap()]);
    bundle
}

fn figures(bundle: &Bundle) -> String {
    joined(&bundle.run().exits(0).stdout)
}

#[test]
fn a_large_carve_out_is_reported_with_a_warning_and_followed_live() {
    let scratch = Scratch::new();
    let host = HostDir::strix_halo(&scratch);
    let mut bundle = container(&scratch, &host, &[(29.0, 128.0)], &[]);
    bundle.idle();
    assert_eq!(bundle.exec(&[hip::PROGRAM]).exits(0).stdout, hip::STRIX_HALO_CORRECTED);
    host.set_amd_figure(0, "vram_used", gib(10.0)).set_amd_figure(0, "gtt_used", gib(1.0));
    let entered = bundle.exec(&[hip::PROGRAM]).exits(0);
    assert_eq!((entered.stdout.as_str(), entered.stderr.as_str()), ("85.0 GiB free of 96.0\n", ""));
    assert_eq!(bundle.output().stderr.lines().filter(|line| line.contains("ttm.pages_limit")).count(), 1);
}

#[test]
fn more_free_than_total_becomes_the_pools_size() {
    let scratch = Scratch::new();
    let host = HostDir::amd(&scratch, 124.9, &[AmdGpu::apu(110_501, 0.5, 120.0)]);
    let bundle = container(&scratch, &host, &[(120.0, 62.5)], &[]);
    assert_eq!(figures(&bundle), "120.0 GiB free of 120.0");
    host.set_memory(124.9, 70.0);
    assert_eq!(figures(&bundle), "70.0 GiB free of 120.0");
}

#[test]
fn a_laptops_small_carve_out_leaves_hips_figures_standing() {
    let scratch = Scratch::new();
    let host = HostDir::amd(&scratch, 30.6, &[AmdGpu::apu(110_500, 0.5, 15.3)]);
    assert_eq!(figures(&container(&scratch, &host, &[(14.1, 15.3)], &[])), "14.1 GiB free of 15.3");
}

#[test]
fn a_stranded_carve_out_is_not_promised() {
    let scratch = Scratch::new();
    let host = HostDir::amd(&scratch, 31.0, &[AmdGpu::apu(110_501, 96.0, 15.5)]);
    let ran = container(&scratch, &host, &[(15.0, 15.5)], &[]).run().exits(0);
    assert_eq!(ran.stdout, "15.0 GiB free of 15.5\n");
    assert!(ran.stderr.starts_with("gpuhook: warning: ") && ran.stderr.contains("carve-out"), "{}", ran.stderr);
}

#[test]
fn beside_a_discrete_card_only_the_apu_is_corrected() {
    let scratch = Scratch::new();
    let host = HostDir::discrete_and_apu(&scratch);
    let own = [(23.0, 24.0), (29.0, 128.0)];
    assert_eq!(figures(&container(&scratch, &host, &own, &[])), "23.0 GiB free of 24.0; 95.8 GiB free of 96.0");
    let capped = container(&scratch, &host, &own, &["GPUHOOK_VRAM=48GiB"]);
    assert_eq!(figures(&capped), "23.0 GiB free of 24.0; 48.0 GiB free of 48.0");
}
