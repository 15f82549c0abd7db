//! The limit on each GPU's memory, and what can hold a GPU to one.

use super::limits::Limits;
use crate::base::{Bytes, user};
use crate::facts::host::CGROUPS;
use crate::facts::{Facts, Reading};
use crate::model::{Arch, Device, Limit, Vendor};

/// The releases of NVIDIA's driver whose requests have the layouts that the library knows.
const NVIDIA_RELEASES: std::ops::RangeInclusive<u32> = 535..=620;
pub const KERNEL_LIMITS_SINCE: u32 = 615;

/// The tightest limit that is asked of one GPU, and what comes of it.
#[derive(Clone, Debug)]
pub struct GpuLimit {
    pub size: Bytes,
    pub enforcement: Enforcement,
    /// The operator's limit, where NVIDIA's driver is asked to enforce that too.
    pub for_kernel: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Enforcement {
    Enforced,
    /// Reported as a cap, for this reason.
    Unenforced(String),
    /// Something else holds the GPU to this or less: its size, the kernel, or another limiter.
    Needless(String),
}

/// For each GPU of `Devices::all`. The plan settles them before any rule runs.
#[derive(Default)]
pub struct GpuLimits(pub Vec<Option<GpuLimit>>);

impl Reading for GpuLimits {
    fn read(_: &Facts) -> Self {
        Self::default()
    }
}

/// Why the library cannot count this GPU's memory, if it cannot.
pub fn why_uncounted(facts: &Facts, position: usize, device: &Device) -> Option<String> {
    let why = |text: &str| Some(text.to_owned());
    if device.vendor().is_none() {
        return why("under WSL2 programs reach the GPU another way");
    }
    if position >= Limit::ACCOUNTS.into() {
        return Some(format!("the ledger has room for {} GPUs", Limit::ACCOUNTS));
    }
    let Some(gpu) = device.nvidia() else {
        let node = device.amd().and_then(|gpu| gpu.kfd_node.or(gpu.render_minor));
        return node.map_or(why("it is a GPU of neither NVIDIA's driver nor amdgpu"), |_| None);
    };
    let release = nvidia_release(facts);
    let (first, last) = NVIDIA_RELEASES.into_inner();
    let has_company = || facts.devices.all().filter(|other| other.vendor() == Some(Vendor::Nvidia)).count() > 1;
    match facts.devices.driver(Vendor::Nvidia) {
        _ if gpu.mig.is_some() => why("it is a MIG instance, whose profile is the way to limit it"),
        _ if is_gb10(device) && floor(facts, device).is_none() => {
            why("it shares system memory, where limits are opt-in; set vram_floor in the configuration")
        }
        _ if device.unified_memory && !is_gb10(device) => {
            why("it shares system memory, which its driver allocates another way")
        }
        _ if device.model.as_deref().is_some_and(is_vgpu) => why("it is a vGPU, whose profile is the way to limit it"),
        _ if gpu.minor.is_none() => why("it has no device node of its own, as under WSL2"),
        _ if device.pci.is_none() && has_company() => why("its PCI address could not be told"),
        None => why("the version of NVIDIA's driver could not be told"),
        Some(_) if release.is_some_and(|release| NVIDIA_RELEASES.contains(&release)) => None,
        Some(version) => Some(format!("gpuhook knows NVIDIA's drivers {first} to {last}, and this host has {version}")),
    }
}

fn is_gb10(device: &Device) -> bool {
    device.unified_memory && device.arch == Some(Arch::Sm(121))
}

/// How much of the host's memory this GPU must leave. Only GB10 has a floor, since running out hangs it.
pub fn floor(facts: &Facts, device: &Device) -> Option<Bytes> {
    facts.config.vram_floor.filter(|_| is_gb10(device))
}

/// Whether NVIDIA's driver can be asked to limit this GPU for the container's cgroup. That takes
/// rights which a rootless user and the NRI service lack.
pub fn kernel_can_limit(facts: &Facts, device: &Device) -> bool {
    let is_whole_gpu = device.nvidia().is_some_and(|gpu| gpu.mig.is_none() && gpu.minor.is_some())
        && !device.unified_memory
        && !device.model.as_deref().is_some_and(is_vgpu);
    is_whole_gpu
        && device.uuid.is_some()
        && nvidia_release(facts).is_some_and(|release| release >= KERNEL_LIMITS_SINCE)
        && !facts.capabilities.is_service
        && user::rootless_uid().is_none()
        && facts.host.files().exists(&format!("{CGROUPS}/cgroup.controllers"))
}

pub fn nvidia_release(facts: &Facts) -> Option<u32> {
    facts.devices.driver(Vendor::Nvidia)?.split('.').next()?.parse().ok()
}

/// A profile's name ends in its GiB and a letter, as in `GRID A100D-20C` and `NVIDIA L40S-12Q`.
pub fn is_vgpu(model: &str) -> bool {
    let profile = model.rsplit_once('-').and_then(|(_, last)| last.strip_suffix(['A', 'B', 'C', 'Q']));
    profile.is_some_and(|size| size.parse::<u8>().is_ok())
}

/// The limit that the kernel's `dmem` controller holds a GPU to. It does not count system memory.
pub fn held_by_kernel(facts: &Facts, device: &Device) -> Option<Bytes> {
    let region = facts.get::<Limits>().region_of(device).filter(|_| !device.unified_memory)?;
    region.limit.as_ref().map(|(size, _)| *size).filter(|&size| device.memory.is_none_or(|memory| size < memory))
}
