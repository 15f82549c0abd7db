//! A stand-in for the HIP and CUDA runtimes, and a program that asks it, for test containers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use super::hosts::gib;
use super::{Run, source};

/// The program that [`install`] builds. It prints a line like [`STRIX_HALO_OWN`] for each device.
pub const PROGRAM: &str = "hip-memory";
pub const LIBRARY: &str = "libamdhip64.so.6";

/// What the program prints for [`Gpu::strix_halo`], without gpuhook and with it.
pub const STRIX_HALO_OWN: &str = "29.0 GiB free of 128.0\n";
pub const STRIX_HALO_CORRECTED: &str = "95.8 GiB free of 96.0\n";

/// One device, with the runtime's own figures.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub pci: String,
    pub uuid: [u8; 16],
    pub free: u64,
    pub total: u64,
}

impl Gpu {
    pub fn new(pci: &str, free_gib: f64, total_gib: f64) -> Self {
        Self { pci: pci.to_owned(), uuid: [0; 16], free: gib(free_gib), total: gib(total_gib) }
    }

    /// What HIP reports on a 96 GiB carve-out. `pci` must be the host's address of that GPU.
    pub fn strix_halo(pci: &str) -> Self {
        Self::new(pci, 29.0, 128.0)
    }
}

/// Builds [`LIBRARY`] and [`PROGRAM`] in `folder`, and returns the program. It finds the library
/// beside itself if `/proc` is mounted, and needs this machine's `libc.so.6` and loader.
pub fn install(folder: &Path, gpus: &[Gpu]) -> PathBuf {
    let library = runtime(cc(), &folder.join(LIBRARY), gpus);
    program(cc(), "tests/support/hip/memory.c", &library, &folder.join(PROGRAM))
}

pub fn cc() -> Command {
    Command::new("cc")
}

/// Builds the stand-in as `library`. It is CUDA's if the compiler has `-DCUDA=12` or `-DCUDA=13`.
pub fn runtime(mut compiler: Command, library: &Path, gpus: &[Gpu]) -> PathBuf {
    let device = |Gpu { pci, uuid, free, total }: &Gpu| {
        format!("{{{pci:?}, {{{}}}, {total}u, {free}u}},", uuid.map(|byte| byte.to_string()).join(","))
    };
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    compiler
        .args(["-shared", "-fPIC"])
        .arg(format!("-DDEVICES={}", gpus.iter().map(device).collect::<String>()))
        .arg(format!("-Wl,-soname,{}", library.file_name().unwrap().display()));
    compile(compiler, "tests/support/hip/runtime.c", &[], library)
}

/// Builds a C file of this repository against `library`.
pub fn program(mut compiler: Command, file: &str, library: &Path, output: &Path) -> PathBuf {
    compiler.arg("-Wl,-rpath,$ORIGIN");
    compile(compiler, file, &[library], output)
}

pub fn compile(mut compiler: Command, file: &str, libraries: &[&Path], output: &Path) -> PathBuf {
    compiler.args(["-Wall", "-Wextra", "-Werror"]).arg(source(file)).args(libraries).arg("-o").arg(output).ok();
    output.to_owned()
}
