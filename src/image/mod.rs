//! The GPU code inside binaries.

use crate::container::rootfs::Rootfs;
use crate::host::{Arch, Vendor};

/// The code that an image has for one vendor, as far as a quick look can tell.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImageCode {
    /// Such as `gfx942`, `sm_90` and `compute_90`; sorted.
    pub targets: Vec<String>,
    /// Where they were found: a variable's name, or a path in the image.
    pub source: String,
    /// Read from the image's files, not only claimed by a variable.
    pub from_files: bool,
}

/// How code for a set of targets runs on one GPU.
#[derive(Clone, Debug, PartialEq)]
pub enum Fit {
    Native,
    /// The driver compiles this PTX target at first use.
    Jit(String),
    /// With `HSA_OVERRIDE_GFX_VERSION` at `version`, the code for `substitute` runs.
    Override {
        version: String,
        substitute: String,
        safe: bool,
    },
    None,
}

pub fn fit(_arch: &Arch, _targets: &[String]) -> Fit {
    Fit::Native
}

/// A bounded look, cheap enough for a container's start. `None` means that it could not tell.
pub fn glance<'a>(
    _vendor: Vendor,
    _variable: impl Fn(&str) -> Option<&'a str>,
    _rootfs: Option<&Rootfs>,
) -> Option<ImageCode> {
    None
}
