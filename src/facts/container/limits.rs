//! A container's limits: the tighter of its spec and its cgroup's ancestors, on v1 and v2.

use crate::base::{Bytes, Fact};
use crate::facts::container::cgroup;
use crate::facts::host::{CGROUPS, count_in_list};
use crate::facts::{Facts, Reading};
use crate::model::{Device, PciAddress, Spec};

/// What stands around the PCI address in the `dmem` regions of amdgpu, xe and NVIDIA's driver.
const REGIONS: [(&str, &str); 3] = [("drm/", "/vram"), ("drm/", "/vram0"), ("nvidia/", "/vidmem")];

#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub memory: Fact<Bytes>,
    /// The CPU quota, in CPUs.
    pub quota: Fact<f64>,
    /// How many CPUs its cpuset has.
    pub cpuset: Fact<u32>,
    pub device_memory: Vec<DeviceMemory>,
    /// The container's own v2 folder from the host's root, which may not exist yet.
    pub folder: String,
}

/// One GPU's region in the `dmem` controller.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceMemory {
    pub pci: PciAddress,
    pub region: String,
    /// The tightest limit, and the folder of the cgroup that sets it.
    pub limit: Option<(Bytes, String)>,
}

impl Reading for Limits {
    fn read(facts: &Facts) -> Self {
        let (spec, files) = (facts.spec, facts.host.files());
        let own = cgroup::folder(&spec.linux.cgroups_path, crate::base::user::rootless_uid);
        let mut limits = Self { folder: format!("{CGROUPS}{own}"), ..Self::default() };
        limits.add_spec(spec);
        if spec.linux.cgroups_path.is_empty() {
            return limits;
        }
        let read = |path: String| Fact::from_io(files.read(&path), &path);
        let has = |name: &&str| files.exists(&format!("{CGROUPS}/{name}"));
        let unified = has(&"cgroup.controllers");
        let v1 = |names: &[&'static str]| names.iter().copied().find(|name| !unified && has(name));
        let (memory, cpu, cpuset) = (v1(&["memory"]), v1(&["cpu", "cpu,cpuacct"]), v1(&["cpuset"]));

        for group in cgroup::lineage(&own) {
            let file = |controller: Option<&str>, v1_name, v2_name| match controller {
                Some(controller) => read(format!("{CGROUPS}/{controller}{group}/{v1_name}")),
                None => read([CGROUPS, group, "/", v2_name].concat()),
            };
            let text = file(memory, "memory.limit_in_bytes", "memory.max");
            tighten(&mut limits.memory, text.and_then(|text| cgroup::memory(&text).into()));
            let quota =
                file(cpu, "cpu.cfs_quota_us", "cpu.max").and_then(|text| match (cpu, text.trim().parse::<i128>()) {
                    (Some(_), Ok(quota @ 1..)) => {
                        let period = file(cpu, "cpu.cfs_period_us", "").into_known();
                        cgroup::cpus(quota, period.and_then(|period| period.trim().parse().ok())).into()
                    }
                    _ => cgroup::cpu_max(&text).into(),
                });
            tighten(&mut limits.quota, quota);
            if memory.is_none()
                && let Ok(text) = files.read(&[CGROUPS, group, "/dmem.max"].concat())
            {
                limits.add_device_memory(&text, &format!("{CGROUPS}{group}"));
            }
        }
        // A cpuset matters only beside a quota. Each lies within its parent's, so the deepest decides.
        if limits.quota.known().is_some() {
            let count = cgroup::lineage(&own).rev().find_map(|group| {
                let path = match cpuset {
                    Some(controller) => format!("{CGROUPS}/{controller}{group}/cpuset.cpus"),
                    None => format!("{CGROUPS}{group}/cpuset.cpus.effective"),
                };
                count_in_list(&files.read(&path).ok()?)
            });
            tighten(&mut limits.cpuset, count.into());
        }
        limits
    }
}

/// The most tasks, threads included. A pod's limit is on the cgroup above the container's.
pub struct PidsLimit(pub Option<u64>);

impl Reading for PidsLimit {
    fn read(facts: &Facts) -> Self {
        let linux = &facts.spec.linux;
        let of_pod = facts.spec.pod_name().and_then(|_| {
            let own = cgroup::folder(&linux.cgroups_path, crate::base::user::rootless_uid);
            let (pod, _) = own.rsplit_once('/')?;
            let read = |controller| facts.host.files().attribute(&format!("{CGROUPS}{controller}{pod}/pids.max")).ok();
            read("").or_else(|| read("/pids"))?.trim().parse().ok()
        });
        let unified = linux.resources.unified.get("pids.max").and_then(|text| text.trim().parse().ok());
        Self([linux.resources.pids.limit, unified, of_pod].into_iter().flatten().filter_map(cgroup::limit).min())
    }
}

impl Limits {
    pub fn region_of(&self, device: &Device) -> Option<&DeviceMemory> {
        // The controller does not apply to MIG instances, which have their GPU's address.
        let pci = device.pci.filter(|_| device.nvidia().is_none_or(|gpu| gpu.mig.is_none()))?;
        self.device_memory.iter().find(|region| region.pci == pci)
    }

    fn add_spec(&mut self, spec: &Spec) {
        let resources = &spec.linux.resources;
        let unified = |name| resources.unified.get(name).map(String::as_str);
        tighten(&mut self.memory, resources.memory.limit.and_then(cgroup::limit).map(Bytes).into());
        tighten(&mut self.memory, unified("memory.max").and_then(cgroup::memory).into());
        tighten(
            &mut self.quota,
            resources.cpu.quota.and_then(|quota| cgroup::cpus(quota, resources.cpu.period)).into(),
        );
        tighten(&mut self.quota, unified("cpu.max").and_then(cgroup::cpu_max).into());
        tighten(&mut self.cpuset, count_in_list(&resources.cpu.cpus).into());
        tighten(&mut self.cpuset, unified("cpuset.cpus").and_then(count_in_list).into());
        if let Some(text) = unified("dmem.max") {
            self.add_device_memory(text, &self.folder.clone());
        }
    }

    fn add_device_memory(&mut self, dmem_max: &str, folder: &str) {
        for (region, max) in cgroup::dmem_lines(dmem_max).take(1024) {
            let address = REGIONS.iter().find_map(|(driver, name)| region.strip_prefix(driver)?.strip_suffix(name));
            let Some(pci) = address.and_then(|address| address.parse().ok()) else { continue };
            let limit = max.map(|max| (max, folder.to_owned()));
            match self.device_memory.iter_mut().find(|known| known.pci == pci) {
                Some(known) => {
                    known.limit = [known.limit.take(), limit].into_iter().flatten().min_by_key(|limit| limit.0)
                }
                None => self.device_memory.push(DeviceMemory { pci, region: region.into(), limit }),
            }
        }
    }
}

/// A known limit holds even if another level is unreadable, since that one can only be tighter.
fn tighten<T: PartialOrd>(limit: &mut Fact<T>, other: Fact<T>) {
    let replaces = match (&*limit, &other) {
        (Fact::Known(old), Fact::Known(new)) => new < old,
        (Fact::Known(_), _) | (_, Fact::Absent) => false,
        _ => true,
    };
    if replaces {
        *limit = other;
    }
}
