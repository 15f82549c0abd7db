//! All that gpuhook asks of a container's files. Each line is a method of [`View`] or of its image,
//! and becomes a method of [`Reader`]. Arguments and answers cross as JSON.

use std::path::Path;

use serde::Serialize;

use super::{Reader, View};
use crate::base::{Bytes, Fact, Version};
use crate::facts::container::driver::Supply;
use crate::facts::container::entrypoint::Loader;
use crate::facts::container::mount_point::{MountPoints, MountType};
use crate::facts::container::preload_file::PreloadFile;
use crate::facts::image::{Conflict, First, Lack, Libcuda, Misfit, Needs, Openings, Site};
use crate::model::build::Build;
use crate::model::launch::Launch;
use crate::model::software::{Shows, Software};
use crate::model::{OsRelease, Vendor};

fn question(name: &str, arguments: impl Serialize) -> Vec<u8> {
    let mut line = [name, " "].concat().into_bytes();
    // One that cannot be written gets no answer.
    let _ = serde_json::to_writer(&mut line, &arguments);
    line
}

/// What delivery needs comes first. With a vendor, also what the rules ask of its frameworks.
pub(super) fn usual(vendor: Option<Vendor>, driver: Option<Version>) -> impl Iterator<Item = Vec<u8>> {
    let first = ["mount_points", "preload_file", "loader", "follow", "site_list"].map(|name| question(name, ()));
    let servers = [Software::Ollama, Software::LlamaCpp, Software::Vllm].map(|software| question("has", [software]));
    let of_vendor = |vendor| {
        let mut all = Vec::from(["builds", "needs"].map(|name| question(name, [vendor])));
        all.extend(["driver_supply", "conflicts", "foreign_program"].map(|name| question(name, ())));
        if vendor == Vendor::Nvidia {
            all.extend(driver.map(|driver| question("first_libcuda", (driver, false))));
            all.extend(["os_release", "cuda_release"].map(|name| question(name, ())));
            all.extend([
                question("program", ["gcc"]),
                question("triton_lacks", (vendor, "/usr/bin/gcc")),
                question("has_library", ["libvulkan.so.1"]),
                question("has_match", ["/etc/OpenCL/vendors/nvidia*.icd"]),
            ]);
        }
        all
    };
    first.into_iter().chain(servers).chain(vendor.map(of_vendor).unwrap_or_default())
}

/// An argument is a reference, or a type with a plain name. `on_host` marks a question that needs no rootfs.
macro_rules! questions {
    ($($(@$on_host:ident)? fn $name:ident($($arg:ident: $($plain:ident)? $(&$lent:ty)?),*) -> $answer:ty;)*) => {
        impl Reader<'_> {$(
            pub fn $name(&self, $($arg: $($plain)? $(&$lent)?),*) -> $answer {
                let question = question(stringify!($name), ($(&$arg,)*));
                self.ask(question, stringify!($($on_host)?).is_empty(), |view| view.$name($($arg),*))
            }
        )*}

        pub(super) fn answer(view: &View, question: &str) -> Option<Vec<u8>> {
            let (name, arguments) = question.split_once(' ')?;
            match name {
                $(stringify!($name) => {
                    let ($($arg,)*): ($($($plain)? $(<$lent as ToOwned>::Owned)?,)*) =
                        serde_json::from_str(arguments).ok()?;
                    serde_json::to_vec(&view.$name($($($arg as $plain)? $(&$arg as &$lent)?),*)).ok()
                })*
                _ => None,
            }
        }
    };
}

questions! {
    // What delivery needs.
    fn mount_points() -> MountPoints;
    fn preload_file() -> PreloadFile;
    fn can_mount(destination: &str, wanted: MountType) -> Result<(), String>;
    fn system_zip(site: &str) -> Fact<String>;
    @on_host fn can_bind(root: &Path, source: &Path, destination: &str) -> Result<(), String>;
    fn loader() -> Loader;
    @on_host fn volume_size(source: &Path) -> Fact<Bytes>;

    // Even the spec's own script is parsed only by the child.
    @on_host fn follow() -> Launch;

    // The system.
    fn program(name: &str) -> Fact<String>;
    fn foreign_program() -> Fact<(String, Vec<u8>)>;
    fn has_file(path: &str) -> bool;
    fn user_name(uid: u32) -> Fact<String>;
    fn is_writable(folder: &str, uid: u32, groups: &[u32]) -> Fact<bool>;

    // For the conditions of rules.
    fn os_release() -> Fact<OsRelease>;
    fn cuda_release() -> Fact<Version>;
    fn rocm_release() -> Fact<Version>;
    fn l4t_release() -> Fact<Version>;
    fn system_package(name: &str) -> Fact<String>;
    fn has_match(pattern: &str) -> Fact<bool>;
    fn program_has_text(name: &str, text: &str) -> Fact<bool>;

    // Frameworks.
    fn site_list() -> Fact<Vec<Site>>;
    fn has(software: Software) -> Shows;
    fn builds(vendor: Vendor) -> Fact<Vec<Build>>;
    fn claimed_build(vendor: Vendor) -> Option<Build>;
    fn misfits(vendor: Vendor) -> Fact<Vec<Misfit>>;
    fn conflicts() -> Fact<Vec<Conflict>>;
    fn ggml_backend(name: &str) -> Fact<String>;
    fn triton_lacks(vendor: Vendor, compiler: &str) -> Fact<Vec<Lack>>;
    fn ptxas_version(path: &str) -> Fact<Version>;

    // Libraries.
    fn has_library(name: &str) -> Fact<String>;
    fn needs(vendor: Vendor) -> Fact<Vec<Needs>>;
    fn openings() -> Openings;
    fn driver_libraries(folder: &str) -> Vec<String>;
    fn driver_supply() -> Supply;
    fn first_libcuda(driver: &Version, reads_note: bool) -> Fact<First>;
    fn compat_libcuda(cuda: &Version) -> Fact<Libcuda>;
}
