//! The `process-memory` library under C callers and other C libraries, and all that it must leave as it is.

use std::env::consts::ARCH;
use std::path::PathBuf;
use std::process::Command;

use crate::process_memory::{EXAMPLE, enabled};
use crate::support::hip::compile;
use crate::support::oci::{self, Bundle, Runtime, wait_until};
use crate::support::tool;

const SOURCE: &str = "tests/processes/forwarding.c";
const NVML: &str = "/nvml/libnvidia-ml.so.1";

/// Builds the library and its caller with `compiler`, and runs the caller behind `loader`, if any.
fn passes(compiler: &[&str], caller_flags: &[&str], loader: &[&str]) {
    let scratch = enabled();
    let mut bundle = Bundle::new(&scratch, Runtime::Crun);
    let cc = |flags: &[&str]| {
        let mut command = Command::new(compiler[0]);
        command.args(&compiler[1..]).args(flags).arg(format!("-DNVML={NVML:?}")).args(["-Wl,--no-as-needed", "-ldl"]);
        command
    };
    bundle.rootfs.add_musl_env().write(NVML, "");
    let library = bundle.rootfs.join(NVML);
    compile(cc(&["-shared", "-fPIC", "-DLIBRARY", &format!("-Wl,-soname,{NVML}")]), SOURCE, &[], &library);
    let linked = caller_flags.contains(&"-DLINKED").then_some(&*library);
    let caller = compile(cc(caller_flags), SOURCE, linked.as_slice(), &scratch.path("caller"));
    // Its libraries are in the rootfs already.
    bundle.rootfs.copy(caller, "/caller");
    bundle.bind(&sysroot(), "/old", &["ro"]).grant(&oci::nvidia(1)).through_wrapper(&EXAMPLE);
    bundle.args(&[loader, &["/caller"]].concat());

    let pid = bundle.create().state()["pid"].to_string();
    bundle.rootfs.write("/host-pid", pid);
    bundle.start();
    wait_until("the container ends", || bundle.state()["status"] == "stopped");
    let output = bundle.output();
    assert_eq!(output.stdout, "passed\n", "{output:#?}");
}

fn sysroot() -> PathBuf {
    tool(&format!("glibc-2.17/{ARCH}-conda-linux-gnu/sysroot"))
}

#[test]
fn a_caller_that_opens_nvml() {
    passes(&["cc"], &[], &[]);
}

#[test]
fn a_linked_caller() {
    passes(&["cc"], &["-DLINKED"], &[]);
    passes(&["cc"], &["-DLINKED", "-fno-pie", "-no-pie"], &[]);
}

#[test]
fn under_musl() {
    passes(&["musl-gcc"], &[], &[]);
    passes(&["musl-gcc"], &["-DLINKED"], &[]);
}

#[test]
fn under_glibc_2_17() {
    let root = sysroot().display().to_string();
    let compiler = ["cc", &format!("--sysroot={root}"), &format!("-B{root}/usr/lib64"), &format!("-L{root}/lib64")];
    passes(&compiler, &[], &["/old/lib64/ld-2.17.so", "--library-path", "/old/lib64"]);
}

#[test]
fn under_a_sanitizer_that_replaces_the_loaders_functions() {
    passes(&["cc"], &["-DSANITIZER", "-rdynamic"], &[]);
}
