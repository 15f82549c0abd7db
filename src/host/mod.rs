//! Facts about the machine.

mod device;
mod files;

use std::path::PathBuf;
use std::time::Duration;

pub use device::*;
pub use files::Files;

use crate::bytes::Bytes;
use crate::fact::Fact;
use crate::options::Options;
use crate::state::StateDir;

/// One vendor's devices, in the order of its runtime: NVML's, KFD's, or by PCI address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub devices: Vec<Device>,
    pub driver_version: Option<String>,
    /// Why some devices, or some of their facts, are missing.
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SystemMemory {
    pub total: Bytes,
    pub available: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HugePages {
    Always,
    Madvise,
    Never,
}

pub struct Host {
    files: Files,
}

impl Host {
    pub fn open(
        options: &Options,
        _state: &StateDir,
        _nvml_wait: Duration,
        _driver_root: Option<PathBuf>,
    ) -> anyhow::Result<Self> {
        Ok(Self { files: Files(options.host.clone().unwrap_or_else(|| "/".into())) })
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    /// Absent when the host has none of this vendor's devices. Loads no library in that case.
    pub fn inventory(&self, _vendor: Vendor) -> Fact<Inventory> {
        Fact::Absent
    }

    /// The GPU behind `/dev/dxg`, for when no vendor's inventory has it.
    pub fn wsl_device(&self) -> Option<Device> {
        None
    }

    /// Peer access for every ordered pair: `[from][to]`. The diagonal is absent.
    pub fn links(&self, devices: &[Device]) -> Vec<Vec<Fact<Link>>> {
        vec![vec![Fact::Absent; devices.len()]; devices.len()]
    }

    pub fn memory(&self) -> Fact<SystemMemory> {
        Fact::Absent
    }

    pub fn huge_pages(&self) -> Fact<HugePages> {
        Fact::Absent
    }

    /// How many CPUs are online.
    pub fn cpus(&self) -> Fact<u32> {
        Fact::Absent
    }

    /// The NVML library that belongs to this host, for commands that ask it directly.
    pub fn nvml_library(&self) -> Option<PathBuf> {
        None
    }
}

/// The `DEVICE` object of `inspect --json` and `explain --json`.
impl serde::Serialize for Device {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::json!({"vendor": self.vendor(), "arch": self.arch.as_ref().map(Arch::to_string)})
            .serialize(serializer)
    }
}
