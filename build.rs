//! Compiles the libraries in `preload/` and lists the payload, which the binary embeds. Also tunes
//! how the binary is linked, since it starts once per container.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

// Never compiled from here: these lines make `cargo fmt` cover the libraries.
#[cfg(false)]
#[path = "preload/library/lib.rs"]
mod library;
#[cfg(false)]
#[path = "preload/nvml/lib.rs"]
mod nvml;

/// A folder of `preload/`, and the payload file that it becomes.
const LIBRARIES: [(&str, &str); 2] = [("library", "libgpuhook.so"), ("nvml", "libgpuhook-nvml.so")];

/// What makes a library load into any image: no standard library, no `DT_NEEDED`, no unwinder.
/// Each folder's `rustc-args` adds to it. Those of `library` leave the loader two segments to map
/// and none to protect, since every `exec` in a container pays for each.
const PORTABLE: [&str; 10] = [
    "--edition=2024",
    "--crate-type=cdylib",
    "-Cpanic=abort",
    "-Copt-level=s",
    "-Clto",
    "-Ccodegen-units=1",
    "-Cstrip=symbols",
    "-Clink-arg=-nostdlib",
    "-Clink-arg=-Wl,--hash-style=both,-z,nodelete,-Bsymbolic",
    "-Clink-arg=-Wl,--build-id=none",
];

fn main() {
    println!("cargo::rerun-if-changed=preload");
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let out = PathBuf::from(variable("OUT_DIR"));
    let preload = Path::new(&variable("CARGO_MANIFEST_DIR")).join("preload");
    link_unwinder_statically();
    set_cold_code_apart(&out);
    let mut files = Vec::new();
    for (folder, name) in LIBRARIES {
        compile(&preload.join(folder), &out.join(name));
        files.push((name.to_owned(), out.join(name)));
    }
    collect(&preload.join("python"), "python", &mut files);

    let mut digest = Sha256::new();
    let mut list = String::new();
    for (name, path) in &files {
        digest.update(name);
        digest.update(fs::read(path).expect("a payload file is readable"));
        write!(list, "({name:?}, include_bytes!({path:?})),").unwrap();
    }
    let digest: String = digest.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    let code = format!("const DIGEST: &str = {digest:?};\nstatic FILES: &[(&str, &[u8])] = &[{list}];\n");
    fs::write(out.join("payload.rs"), code).expect("OUT_DIR is writable");
}

/// Loading `libgcc_s` would take a tenth of a hook's time.
fn link_unwinder_statically() {
    let linker = env::var("RUSTC_LINKER").unwrap_or("cc".into());
    let found = Command::new(linker).arg("-print-file-name=libgcc_eh.a").output();
    if found.is_ok_and(|found| found.stdout.starts_with(b"/")) {
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
}

/// Only if the linker in use takes the script: gold and mold do not.
fn set_cold_code_apart(out: &Path) {
    println!("cargo::rerun-if-changed=src/cold.ld");
    let flag = format!("-T{}/src/cold.ld", variable("CARGO_MANIFEST_DIR"));
    fs::write(out.join("probe.rs"), "fn main() {}").expect("OUT_DIR is writable");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.current_dir(out).args(["probe.rs", "--target", &variable("TARGET"), &format!("-Clink-arg={flag}")]);
    rustc.args(variable("CARGO_ENCODED_RUSTFLAGS").split('\x1f').filter(|flag| !flag.is_empty()));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    if variable("PROFILE") == "release" && rustc.output().is_ok_and(|probe| probe.status.success()) {
        println!("cargo::rustc-link-arg-bins={flag}");
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

/// Under `cargo clippy` the workspace wrapper is clippy, so the libraries are linted too.
fn compile(folder: &Path, library: &Path) {
    let wrapper = env::var("RUSTC_WORKSPACE_WRAPPER").ok().filter(|wrapper| !wrapper.is_empty());
    let mut programs = wrapper.into_iter().chain([variable("RUSTC")]);
    let mut rustc = Command::new(programs.next().unwrap());
    rustc.args(programs).args(PORTABLE).arg("--target").arg(variable("TARGET"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.arg(format!("@{}", folder.join("rustc-args").display()));
    let status = rustc.arg(folder.join("lib.rs")).arg("-o").arg(library).status();
    assert!(status.is_ok_and(|status| status.success()), "cannot compile {}", folder.display());
}

fn collect(folder: &Path, prefix: &str, files: &mut Vec<(String, PathBuf)>) {
    let mut paths: Vec<_> =
        fs::read_dir(folder).expect("preload/python exists").flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        let name = path.file_name().unwrap().to_string_lossy();
        if name.starts_with('.') || name == "__pycache__" {
            continue;
        }
        let name = format!("{prefix}/{name}");
        if path.is_dir() { collect(&path, &name, files) } else { files.push((name, path)) }
    }
}
