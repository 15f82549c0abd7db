//! The devices that a container sees: its grants, narrowed as each vendor's runtime narrows them.

mod amd;
mod list;
mod nvidia;
mod tpu;

use std::borrow::Cow;

pub use amd::architecture_override;

use super::grants::Grants;
use super::request::Request;
use crate::base::{Fact, text};
use crate::facts::host::{Host, Inventory};
use crate::facts::{Facts, Reading};
use crate::model::{Details, Device, Mesh, Spec, Vendor};

/// The variables that narrow a container's GPUs.
pub const VARIABLES: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

#[derive(Clone, Debug, Default)]
pub struct Devices {
    /// How many are granted, hidden ones included.
    pub granted: usize,
    /// In the order that the container numbers them.
    pub visible: Vec<Device>,
    /// Further granted GPUs that an index could mean, where CUDA's order is not known.
    pub alternatives: Vec<Device>,
    /// The other granted GPUs. A variable hides them, which any process can unset.
    pub hidden: Vec<Device>,
    pub order_unknown: bool,
    /// The requests that the devices rest on: a toolkit has yet to add their nodes.
    pub requests: Vec<&'static str>,
    /// Requests for devices of this host that nothing in sight will fulfil. Those devices are not granted.
    pub unfulfilled: Vec<Unfulfilled>,
    /// AMD GPUs whose render node is granted without `/dev/kfd`. They cannot compute, and do not count as granted.
    pub without_kfd: Vec<Device>,
    /// Intel's GPUs, which only their own rule looks at. They do not count as granted.
    pub intel: Vec<Device>,
    /// For a container with the host's `/dev` and nothing to compute on: each GPU that its maker's driver has not
    /// taken, with the driver that has.
    pub undriven: Vec<(Vendor, Option<String>)>,
    /// What is wrong with the visibility variables.
    pub complaints: Vec<String>,
    /// Why a vendor's devices, or some of their facts, could not be told.
    pub unknown: Vec<(Vendor, String)>,
    pub drivers: Vec<(Vendor, String)>,
    /// How many TPU chips are granted, and how many the host has.
    pub tpu_chips: usize,
    pub host_tpu_chips: usize,
}

impl Reading for Mesh {
    fn read(facts: &Facts) -> Self {
        let (devices, count) = (&facts.devices, facts.devices.gpus());
        let mut gpus = Cow::Borrowed(&devices.visible[..count]);
        if !devices.alternatives.is_empty() {
            gpus.to_mut().extend_from_slice(&devices.alternatives);
        }
        let links = if count < 2 { Vec::new() } else { facts.host.links(&gpus) };
        Self::new(&gpus, count, &links, |position| devices.label(position))
    }
}

/// Whether an Intel GPU is granted, also beside another vendor's.
pub struct HasIntelGpu(pub bool);

impl Reading for HasIntelGpu {
    fn read(facts: &Facts) -> Self {
        let mut devices = Devices::default();
        devices.add(facts.spec, &Grants::of(facts.spec), Vendor::Intel, facts.host.inventory(Vendor::Intel));
        Self(!devices.intel.is_empty())
    }
}

#[derive(Clone, Debug)]
pub struct Unfulfilled {
    pub vendor: Vendor,
    pub request: Request,
    pub devices: Vec<Device>,
}

impl Devices {
    pub fn of_host(spec: &Spec, grants: &Grants, host: &Host) -> Self {
        let mut devices = Self::default();
        for vendor in Vendor::ALL.into_iter().filter(|&vendor| grants.concern(vendor)) {
            devices.add(spec, grants, vendor, host.inventory(vendor));
        }
        // Beside another vendor's GPU, it is the host's display adapter.
        if devices.granted == 0 && grants.concern(Vendor::Intel) {
            devices.add(spec, grants, Vendor::Intel, host.inventory(Vendor::Intel));
        }
        if let Some(device) = (grants.dxg && devices.granted == 0).then(|| host.wsl_device()).flatten() {
            devices.granted = 1;
            devices.visible.push(device);
        }
        if devices.granted == 0 && grants.nvidia.all && devices.unknown.is_empty() {
            devices.undriven = host.undriven_gpus();
        }
        devices
    }

    /// Adds what the container sees of one vendor's devices.
    pub fn add(&mut self, spec: &Spec, grants: &Grants, vendor: Vendor, inventory: Fact<Inventory>) {
        let devices = match inventory {
            Fact::Absent => return,
            Fact::Known(inventory) => {
                self.drivers.extend(inventory.driver_version.map(|version| (vendor, version)));
                self.unknown.extend(inventory.problems.into_iter().map(|why| (vendor, why)));
                inventory.devices
            }
            Fact::Unknown(why) => {
                self.unknown.push((vendor, why));
                // An NVIDIA node is a GPU whatever else is unknown. A render or VFIO node may not be.
                if vendor == Vendor::Nvidia { nvidia::from_nodes(grants) } else { Vec::new() }
            }
        };
        match vendor {
            Vendor::Nvidia => nvidia::add(self, spec, grants, devices),
            Vendor::Amd => amd::add(self, spec, grants, devices),
            Vendor::Google => tpu::add(self, spec, grants, devices),
            Vendor::Intel => {
                let is_granted = |gpu: &Device| matches!(&gpu.details, Details::Intel(it) if grants.render.has(Some(it.render_minor)));
                self.intel.extend(devices.into_iter().filter(is_granted));
            }
        }
    }

    /// Every device that the container may see.
    pub fn possible(&self) -> impl Iterator<Item = &Device> {
        self.visible.iter().chain(&self.alternatives)
    }

    /// Every granted device, with the hidden ones last, and then those that serve only graphics and video.
    pub fn all(&self) -> impl Iterator<Item = &Device> {
        self.possible().chain(&self.hidden).chain(&self.without_kfd)
    }

    pub fn driver(&self, vendor: Vendor) -> Option<&str> {
        self.drivers.iter().find(|(maker, _)| *maker == vendor).map(|(_, version)| version.as_str())
    }

    pub fn of(&self, vendor: Vendor) -> impl Iterator<Item = &Device> {
        self.possible().filter(move |device| device.vendor() == Some(vendor))
    }

    /// How many GPUs are visible. They come first; TPU chips follow.
    pub fn gpus(&self) -> usize {
        self.visible.iter().filter(|device| device.tpu().is_none()).count()
    }

    /// What to call the device at this position of [`Self::all`].
    pub fn label(&self, position: usize) -> String {
        match self.all().nth(position).and_then(|device| device.pci) {
            Some(pci) if self.order_unknown || position >= self.visible.len() => format!("GPU {pci}"),
            Some(pci) => format!("GPU {position} ({pci})"),
            None => format!("GPU {position}"),
        }
    }

    pub fn why_unknown(&self, vendor: Vendor) -> Option<&str> {
        self.unknown.iter().find(|(of, _)| *of == vendor).map(|(_, why)| why.as_str())
    }

    /// Whether the container reaches for a device of this host that it cannot compute on.
    pub fn has_unusable(&self) -> bool {
        !self.unfulfilled.is_empty() || !self.without_kfd.is_empty() || !self.undriven.is_empty()
    }

    /// The devices that a request will bring, in the host's order.
    fn requested(
        &mut self,
        vendor: Vendor,
        request: &Request,
        host: Vec<Device>,
        names: impl Fn(&str, usize, &Device) -> bool,
    ) -> Vec<Device> {
        let is_named = |entry: &str, (index, device): (usize, &Device)| entry == "all" || names(entry, index, device);
        let missing =
            request.entries.iter().find(|entry| !host.iter().enumerate().any(|device| is_named(entry, device)));
        let granted: Vec<Device> = host
            .into_iter()
            .enumerate()
            .filter(|(index, device)| request.entries.iter().any(|entry| is_named(entry, (*index, device))))
            .map(|(_, device)| device)
            .collect();
        if !granted.is_empty() {
            if request.by.is_none() {
                self.unfulfilled.push(Unfulfilled { vendor, request: request.clone(), devices: granted });
                return Vec::new();
            }
            self.requests.push(request.source);
            self.complaints.extend(missing.map(|entry| {
                format!(
                    "{} asks for \"{}\", which this host does not have; remove that entry",
                    request.source,
                    text::excerpt(entry)
                )
            }));
        }
        granted
    }
}

/// The devices at `picks`, in that order, and the rest.
fn take(devices: Vec<Device>, picks: &[usize]) -> (Vec<Device>, Vec<Device>) {
    let mut slots: Vec<Option<Device>> = devices.into_iter().map(Some).collect();
    let picked = picks.iter().filter_map(|&pick| slots[pick].take()).collect();
    (picked, slots.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests;
