//! What sysfs says of any PCI device, whoever made it.

use super::{Files, Iommu, PciAddress};
use crate::fact::Fact;
use crate::text;

pub const DEVICES: &str = "sys/bus/pci/devices";

pub fn folder(address: PciAddress) -> String {
    format!("{DEVICES}/{address}")
}

/// The kernel writes -1 for "none".
pub fn numa_node(files: &Files, folder: &str) -> Option<u32> {
    files.value(&format!("{folder}/numa_node"))
}

pub fn iommu(files: &Files, folder: &str) -> Fact<Iommu> {
    let path = format!("{folder}/iommu_group/type");
    match Fact::from_io(files.attribute(&path), &path) {
        Fact::Absent if files.exists(&format!("{folder}/iommu_group")) => {
            Fact::Unknown("the kernel does not give the IOMMU group's type".into())
        }
        kind => kind.and_then(|kind| match kind.trim() {
            "DMA" | "DMA-FQ" => Fact::Known(Iommu::Translating),
            "identity" => Fact::Known(Iommu::Passthrough),
            other => Fact::Unknown(format!("the IOMMU group's type is \"{}\"", text::excerpt(other))),
        }),
    }
}
