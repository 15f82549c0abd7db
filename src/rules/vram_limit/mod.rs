//! A limit on the GPU memory that a container's processes hold together.

mod demands;

use self::demands::{Demand, Demands};
use super::vram::{self, Gpu};
use super::{Rule, Verdict};
use crate::base::Bytes;
use crate::facts::Facts;
use crate::facts::container::limits::Limits;
use crate::model::{Device, Limit, Vendor};

pub const RULE: Rule = Rule {
    name: "vram-limit",
    on_by_default: true,
    condition: "A GPU of the container has a limit from `GPUHOOK_VRAM_LIMIT`, from a site rule's `vram_limit`, \
                or with `vram_shares` from the scheduler.",
    effect: "Preloads a library that reports the limit as the GPU's size, and refuses allocations past it.",
    cost: "Every process in the container loads a small library, and the ledger takes 4 MiB of the container's memory.",
    symptoms: &["gpuhook: out of GPU memory"],
    decide,
};

/// The releases of NVIDIA's driver whose requests have the layouts that the library knows.
const NVIDIA_RELEASES: std::ops::RangeInclusive<u32> = 535..=620;

/// The tightest limit that is asked of one GPU, and what comes of it.
#[derive(Clone, Debug)]
pub struct Asked {
    pub size: Bytes,
    demand: Demand,
    pub fate: Fate,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Enforced,
    /// Reported as a cap, for this reason.
    Unenforced(String),
    /// Something else holds the GPU to this or less: its size, the kernel, or another limiter.
    Needless(String),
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
        let node = device.amd().and_then(|gpu| gpu.kfd_node);
        return node.map_or(why("it is a GPU of neither NVIDIA's driver nor KFD"), |_| None);
    };
    let release = nvidia_release(facts);
    let (first, last) = NVIDIA_RELEASES.into_inner();
    let has_company = || facts.devices.all().filter(|other| other.vendor() == Some(Vendor::Nvidia)).count() > 1;
    match nvidia_driver(facts) {
        _ if gpu.mig.is_some() => why("it is a MIG instance, whose profile is the way to limit it"),
        _ if device.unified_memory => why("it shares system memory, which its driver allocates another way"),
        _ if device.model.as_deref().is_some_and(is_vgpu) => why("it is a vGPU, whose profile is the way to limit it"),
        _ if gpu.minor.is_none() => why("it has no device node of its own, as under WSL2"),
        _ if device.pci.is_none() && has_company() => why("its PCI address could not be told"),
        None => why("the version of NVIDIA's driver could not be told"),
        Some(_) if release.is_some_and(|release| NVIDIA_RELEASES.contains(&release)) => None,
        Some(version) => Some(format!("gpuhook knows NVIDIA's drivers {first} to {last}, and this host has {version}")),
    }
}

fn nvidia_driver<'a>(facts: &'a Facts) -> Option<&'a str> {
    facts.devices.drivers.iter().find(|(vendor, _)| *vendor == Vendor::Nvidia).map(|(_, version)| version.as_str())
}

fn nvidia_release(facts: &Facts) -> Option<u32> {
    nvidia_driver(facts)?.split('.').next()?.parse().ok()
}

/// A profile's name ends in its GiB and a letter, as in `GRID A100D-20C` and `NVIDIA L40S-12Q`.
fn is_vgpu(model: &str) -> bool {
    let profile = model.rsplit_once('-').and_then(|(_, last)| last.strip_suffix(['A', 'B', 'C', 'Q']));
    profile.is_some_and(|size| size.parse::<u8>().is_ok())
}

/// The limit that the kernel's `dmem` controller holds a GPU to. It does not count system memory.
pub fn held_by_kernel(facts: &Facts, device: &Device) -> Option<Bytes> {
    let region = facts.get::<Limits>().region_of(device).filter(|_| !device.unified_memory)?;
    region.limit.as_ref().map(|(size, _)| *size).filter(|&size| device.memory.is_none_or(|memory| size < memory))
}

/// `position` is the GPU's among `Devices::all`.
pub fn asked(facts: &Facts, position: usize, device: &Device) -> Option<Asked> {
    let demands = facts.get::<Demands>().0.get(position).filter(|demands| !demands.is_empty())?;
    let total = vram::whole_size(facts, device);
    let sized = || demands.iter().filter_map(|demand| Some((demand.amount.of(total)?, demand)));
    let (size, demand) = sized().min_by_key(|(size, _)| *size)?;
    let by_kernel = held_by_kernel(facts, device).filter(|&held| held <= size);
    // Another limiter shows itself by variables and mounts, which the container chooses.
    let other = demands::other_limiter(facts, position, device).filter(|_| !sized().any(|(_, demand)| demand.binds));
    let by_other = other.and_then(|(name, amount)| Some((name, amount.of(total).filter(|&held| held <= size)?)));
    let fate = match (by_kernel.map(|held| ("the dmem controller", held)).or(by_other), total) {
        (Some((name, held)), _) => Fate::Needless(format!("{name} holds it to {held} already")),
        // An APU may allocate beyond the pool that it reports.
        (_, Some(total)) if size >= total && !device.unified_memory => Fate::Needless(format!("it has only {total}")),
        _ => why_uncounted(facts, position, device).map_or(Fate::Enforced, Fate::Unenforced),
    };
    Some(Asked { size, demand: demand.clone(), fate })
}

fn decide(facts: &Facts) -> Verdict {
    let (steering, demands) = (&facts.steering, &facts.get::<Demands>().0);
    let is_heard = facts.exemption.is_none() && steering.disabled_by(RULE.name).is_none();
    let complaints = steering.vram_limit_complaints.iter().filter(|_| is_heard).cloned();
    let mut verdict = Verdict { warnings: complaints.collect(), ..Verdict::default() };
    let mut described = Vec::new();
    for (position, device) in facts.devices.all().enumerate().take(demands.len()) {
        let Some(first) = demands[position].first() else { continue };
        let gpu = Gpu::new(facts, position, device);
        let Some(Asked { size, demand: Demand { amount, source, .. }, fate }) = &gpu.limit else {
            let (amount, source) = (first.amount, &first.source);
            verdict.warn_once(format!(
                "the limit of {amount} from {source} is not enforced, since a GPU's size could not be told; \
                 give a size such as 8GiB"
            ));
            continue;
        };
        let part = if amount.of(None).is_none() { format!(" ({amount})") } else { String::new() };
        let limit = format!("{size}{part} from {source}");
        described.push(match fate {
            Fate::Needless(why) => format!("{}: the limit of {limit} is not needed, since {why}", gpu.label(facts)),
            Fate::Enforced => format!("{}: held to {limit}", gpu.label(facts)),
            Fate::Unenforced(why) => {
                verdict.warn_once(format!("the limit of {limit} is not enforced: {why}"));
                format!("{}: the limit of {limit} is only a cap", gpu.label(facts))
            }
        });
        if gpu.has_limit() {
            verdict.edits.extend(gpu.edits(facts));
        }
    }
    verdict.reason = vram::summary(described);
    if !verdict.edits() {
        return if verdict.reason.is_empty() { verdict.and(nothing_asked(facts)) } else { verdict };
    }
    if facts.spec.variable("GGML_CUDA_ENABLE_UNIFIED_MEMORY").is_some() {
        verdict =
            verdict.note("GGML_CUDA_ENABLE_UNIFIED_MEMORY makes llama.cpp use managed memory, which escapes the limit");
    }
    match steering.disabled_by(RULE.name) {
        Some(source) => verdict.and(format!("{source} cannot turn the operator's limit off")),
        None => verdict,
    }
}

fn nothing_asked(facts: &Facts) -> String {
    super::why_declined(facts, RULE.name).unwrap_or_else(|| "no GPU has a limit".into())
}

#[cfg(test)]
mod tests;
