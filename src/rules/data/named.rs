//! The table of named facts. A new fact is one entry here. It then works in `when`, in `{braces}`,
//! in examples, in the schema and in the manual.

use std::ops::Deref;

use crate::base::{Fact, Version};
use crate::config::rule::fact::Shape::{Keyed, KeyedBy, KeyedByPackage, One, Several};
use crate::config::rule::fact::ValueType::{self, Flag, Model, Name, Number, Size, Text, Word};
use crate::config::rule::fact::{NamedFact, Scope, Value};
use crate::facts::Facts;
use crate::facts::container::driver;
use crate::facts::container::grants::{DRM_MAJOR, NVIDIA_MAJOR};
use crate::facts::container::limits::Limits;
use crate::facts::container::ranks::{Machines, Ranks};
use crate::facts::container::request::has_runtime_hook;
use crate::facts::container::shm::ShmSize;
use crate::facts::host::platform::{Fabric, Health};
use crate::facts::host::{FabricState, PciGpu};
use crate::model::command::Command;
use crate::model::software::{Shows, Software, Workload};
use crate::model::{Arch, Category, Details, Device, Mesh, Spec, Vendor};

/// One fact of one container.
pub struct Query<'q, 'a> {
    pub facts: &'q Facts<'a>,
    /// For the facts of a GPU.
    pub gpu: &'q Device,
    /// For a keyed fact.
    pub key: &'q str,
}

impl<'a> Deref for Query<'_, 'a> {
    type Target = Facts<'a>;

    fn deref(&self) -> &Facts<'a> {
        self.facts
    }
}

pub fn read(fact: &NamedFact, query: &Query) -> Value {
    READERS[fact.index](query)
}

macro_rules! facts {
    ($($scope:ident { $($name:ident: $shape:expr, $type:expr, $meaning:literal, |$it:ident| $value:expr;)* })*) => {
        #[allow(non_camel_case_types)]
        enum Index { $($($name,)*)* }

        pub static FACTS: &[NamedFact] = &[$($(NamedFact {
            name: stringify!($name),
            scope: Scope::$scope,
            shape: $shape,
            value_type: $type,
            meaning: $meaning,
            index: Index::$name as usize,
        },)*)*];

        static READERS: &[fn(&Query) -> Value] = &[$($(|$it| Value::from($value),)*)*];
    };
}

const VERSION: ValueType = ValueType::Version;
const MAKERS: &[&str] = &["nvidia", "amd", "intel", "other"];
const LAUNCHERS: &[&str] =
    &["vllm", "sglang", "ray", "torchrun", "deepspeed", "accelerate", "python", "shell", "other"];
const SOFTWARE: &[&str] = &["cuda", "rocm", "nccl", "torch", "triton", "vllm", "sglang", "ray", "ollama", "llama.cpp"];

facts! {
    Gpu {
        vendor: One, Word(&["nvidia", "amd", "google", "intel"]), "Its maker.",
            |it| Value::or_unknown(it.gpu.vendor().map(Vendor::name));
        arch: One, ValueType::Arch, "Its architecture, such as `sm_89`, `8.9`, `hopper`, `gfx11*` or `v5e`.",
            |it| architecture(it, |arch| Some(arch.to_string()));
        compute_capability: One, VERSION, "NVIDIA's number for the architecture, such as 8.9.",
            |it| architecture(it, |arch| if let Arch::Sm(sm) = arch { Some(format!("{}.{}", sm / 10, sm % 10)) } else { None });
        model: One, Model, "Its name. A pattern may match any part of it.", |it| Value::or_unknown(it.gpu.model.clone());
        category: Several, Word(&["instinct", "radeon", "apu"]), "The kinds of AMD GPU that it is.",
            |it| Value::several(it.gpu.amd().into_iter().flat_map(|amd| &amd.categories).map(category));
        pci_id: One, Name, "The PCI device id of an AMD or Intel GPU, such as `0x56a5`.", |it| pci_id(it.gpu);
        kernel_driver: One, Name, "`nvidia`, `amdgpu`, `i915` or `xe`.", |it| kernel_driver(it.gpu);
        driver: One, VERSION, "The version of NVIDIA's driver, or of a separately installed `amdgpu`.", |it| driver(it);
        driver_cuda: One, VERSION, "The newest CUDA that NVIDIA's driver has.",
            |it| it.gpu.nvidia().map(|gpu| Value::or_unknown(gpu.cuda_version.map(|it| format!("{}.{}", it / 1000, it % 1000 / 10))));
        firmware: One, Number, "An AMD GPU's `fw_version` in KFD.", |it| it.gpu.amd().map(|gpu| Value::or_unknown(gpu.firmware));
        gpu_memory: One, Size, "Its memory.", |it| Value::or_unknown(it.gpu.memory);
        integrated: One, Flag, "It is part of the processor: an APU other than MI300A, a Jetson, GB10, or Intel's.",
            |it| is_integrated(it.gpu);
        unified_memory: One, Flag, "It shares the system's memory.", |it| it.gpu.unified_memory;
        mig: One, Flag, "It is a MIG instance.", |it| it.gpu.nvidia().is_some_and(|gpu| gpu.mig.is_some());
        kfd: One, Flag, "An AMD GPU is granted with `/dev/kfd`, and so can compute. Another vendor's GPU matches neither `true` nor `false`.",
            |it| it.gpu.amd().map_or(Value::Inapplicable, |_| it.devices.without_kfd.iter().all(|gpu| !std::ptr::eq(gpu, it.gpu)).into());
        iommu: One, Word(&["translating", "passthrough", "none"]), "The mode of its IOMMU group.",
            |it| Value::or_unknown(it.gpu.iommu_mode());
        fabric: One, Word(&["ready", "starting", "not-started", "failed"]), "The state of its NVSwitch fabric.",
            |it| it.gpu.nvidia().map(|gpu| fabric(it, gpu.index));
        health: One, Word(&["ok", "needs-reset", "needs-reboot", "degraded", "remap-failed"]),
            "What NVML says that an NVIDIA GPU needs.", |it| it.gpu.nvidia().map(|gpu| health(it, gpu.index));
    }
    Chosen {
        devices: One, Number, "How many devices meet the conditions on a GPU.", |_it| Value::Inapplicable;
    }
    Container {
        mesh: One, Flag, "Every pair of its GPUs has peer access. With one GPU it is neither true nor false.",
            |it| if it.devices.gpus() < 2 { Value::Inapplicable } else { Value::or_unknown(it.get::<Mesh>().is_full) };
        p2p_behind_iommu: One, Flag, "Peer access between its GPUs runs over PCIe, behind a translating IOMMU.",
            |it| behind_iommu(it);
        all_tpu_chips: One, Flag, "It has every TPU chip of the host.",
            |it| it.devices.tpu_chips > 0 && it.devices.tpu_chips == it.devices.host_tpu_chips;
        engine: One, Word(&["docker", "podman", "containerd", "crio"]), "The engine that starts it.",
            |it| Value::or_unknown(engine(it.spec));
        pod: One, Flag, "It is in a Kubernetes pod.", |it| it.spec.pod_name().or(it.spec.pod_namespace()).is_some();
        namespace: One, Name, "Its pod's namespace.", |it| it.spec.pod_namespace();
        labels: Keyed, Text, "Its pod's labels. Only the NRI service sees them.", |it| label(it);
        annotations: Keyed, Text, "Its annotations, and its pod's.", |it| it.spec.annotation(it.key);
        image: One, Name, "Its image's name.", |it| Value::or_unknown(it.spec.image_name());
        env: Keyed, Text, "The variables that it is started with.", |it| it.spec.variable(it.key);
        args: Several, Text, "Each word of its command.", |it| it.spec.process.args.clone();
        command: One, Text, "The words of its command, with spaces between them.", |it| it.spec.process.args.join(" ");
        mounts: Several, Text, "Where something is mounted in it.",
            |it| Value::several(it.spec.mounts.iter().map(|mount| &mount.destination));
        nodes: Several, Text, "The device nodes that its spec gives it, or mounts.", |it| nodes(it.spec);
        capabilities: Several, Name, "Its capabilities, such as `CAP_SYS_ADMIN`.",
            |it| Value::or_unknown(it.spec.process.capabilities.as_ref().map(|sets| sets.effective.clone()));
        uid: One, Number, "Its user.", |it| Value::or_unknown(it.capabilities.sees_user.then_some(it.spec.process.user.uid));
        groups: Several, Name, "Its user's groups, by number.", |it| groups(it);
        cpus: One, Number, "Its CPU quota.", |it| Value::limit(it.get::<Limits>().quota.clone());
        memory: One, Size, "Its memory limit.", |it| Value::limit(it.get::<Limits>().memory.clone());
        shm: One, Size, "The size of its `/dev/shm`.", |it| Value::limit(it.get::<ShmSize>().0.clone());
        host_network: One, Flag, "It shares the host's network.", |it| it.spec.namespace("network").is_none();
        host_ipc: One, Flag, "It shares the host's IPC.", |it| it.spec.namespace("ipc").is_none();
        privileged: One, Flag, "It may open every device.", |it| it.spec.cgroup_allows(None) == Some(true);
        read_only: One, Flag, "Its root filesystem is read-only.", |it| it.spec.is_read_only("/");
        seccomp: One, Flag, "It has a seccomp filter.",
            |it| Value::or_unknown(it.spec.root.as_ref().map(|_| it.spec.linux.seccomp.is_some()));
        nvidia_hook: One, Flag, "NVIDIA's hook adds its GPUs, as with `--gpus`.", |it| has_runtime_hook(it.spec);
        nvidia_nodes_allowed: One, Flag, "Its spec does not forbid it to open NVIDIA's nodes.",
            |it| it.spec.cgroup_allows(Some(NVIDIA_MAJOR)) != Some(false);
        render_nodes_allowed: One, Flag, "Its spec does not forbid it to open the nodes in `/dev/dri`.",
            |it| it.spec.cgroup_allows(Some(DRM_MAJOR)) != Some(false);
        driver_capabilities: KeyedBy(&["compute", "utility", "video", "graphics", "display"]), Flag,
            "The parts of NVIDIA's driver that the toolkit mounts.", |it| driver::has_capability(it.spec, it.key);
    }
    Host {
        kernel: One, VERSION, "The kernel's version.", |it| Value::or_unknown(it.host.kernel_release());
        kernel_release: One, Name, "The kernel's release, as `uname -r` prints it.",
            |it| Value::or_unknown(it.host.kernel_release());
        cmdline: Several, Name, "The kernel's options, such as `nomodeset`.", |it| it.host.all_kernel_options();
        modules: Keyed, Flag, "The kernel modules that are loaded.", |it| it.host.has_module(it.key);
        module_parameters: Keyed, Name, "Their parameters, such as `nvidia_drm.modeset`.", |it| it.host.module_parameter(it.key);
        nvidia_open_module: One, Flag, "NVIDIA's kernel module is the open one.", |it| it.host.nvidia_open_module();
        host_files: Keyed, Flag, "Something is at this path of the host.", |it| it.host.has_path(it.key);
        host_os: One, Name, "The `ID` in the host's `os-release`.", |it| it.host.os().and_then(|os| Fact::Known(os.id));
        host_os_version: One, VERSION, "Its `VERSION_ID`.", |it| it.host.os().and_then(|os| os.version.into());
        host_vendors: Several, Word(MAKERS), "The makers of the host's GPUs, with a driver or without.",
            |it| host_gpus(it, |gpu| gpu.vendor.clone());
        host_drivers: Several, Name, "The maker and the driver of each, such as `nvidia:nouveau` or `amd:none`.",
            |it| host_gpus(it, |gpu| format!("{}:{}", gpu.vendor, gpu.driver.as_deref().unwrap_or("none")));
        display_vendor: One, Word(MAKERS), "The maker of the GPU that the firmware has put the screen on.",
            |it| it.host.pci_gpus().and_then(|gpus| gpus.into_iter().find(|gpu| gpu.is_boot_display).map(|gpu| gpu.vendor).into());
        cpu: One, Name, "`x86_64` or `aarch64`.", |it| it.host.cpu();
        host_memory: One, Size, "The host's memory.", |it| Value::or_unknown(it.host.memory().known().map(|it| it.total));
        huge_pages: One, Word(&["always", "madvise", "never"]), "The setting of transparent huge pages.",
            |it| Value::or_unknown(it.host.huge_pages().known().map(|mode| mode.name()));
        cgroup: One, Number, "The cgroup version, 1 or 2.", |it| it.host.cgroup_version();
        systemd: One, Flag, "The host runs systemd.", |it| it.host.systemd();
        rootless: One, Flag, "The engine runs in a user namespace.", |it| is_there(it.host.user_namespace());
        selinux: One, Flag, "SELinux is enforcing.", |it| is_there(it.host.selinux());
        secure_boot: One, Flag, "Secure Boot is on.", |it| it.host.secure_boot();
        virtual_machine: One, Flag, "An x86 host is a virtual machine.", |it| it.host.virtual_machine();
        wsl: One, Flag, "The host is WSL2.", |it| is_there(it.host.wsl());
        rdma: One, Flag, "The host has an active RDMA port.", |it| is_there(it.host.rdma());
        l4t: One, VERSION, "The release of Jetson Linux, such as 36.4.3. Only a Jetson has one.", |it| l4t(it);
        toolkit: One, VERSION, "The version of NVIDIA's container toolkit.",
            |it| it.host.toolkit_version().and_then(|it| Fact::Known(versioned(it.parse::<Version>().ok())));
        toolkit_config: Keyed, Name, "Its settings, such as `nvidia-container-runtime.mode`.", |it| it.host.toolkit_setting(it.key);
    }
    Launch {
        utility: One, Flag, "The command runs nothing on a GPU, as `nvidia-smi` and `--help` do not.",
            |it| it.image.launch().workload() == Workload::Utility;
        launcher: Several, Word(LAUNCHERS), "What the command is, and what it starts in the end.", |it| launchers(it);
        program: Several, Name, "The file name of each program that runs.", |it| Value::several(it.image.launch().programs.iter().map(|program| program.name()));
        program_lines: Several, Text, "The name and arguments of each, with spaces between them.",
            |it| Value::several(it.image.launch().working().map(|program| program.args.join(" ")));
        starts: KeyedBy(SOFTWARE), Flag, "The software that is sure to run.", |it| it.image.starts(software(it.key));
        software: KeyedBy(SOFTWARE), Flag, "The software that may run, by the command and the image.",
            |it| match it.image.shows(software(it.key)) {
                Shows::CannotTell => Value::Unknown(String::new()),
                shows => (shows == Shows::Yes).into(),
            };
        ranks: One, Number, "How many GPU ranks it starts in this container.", |it| Value::or_unknown(it.get::<Ranks>().local);
        several_machines: One, Flag, "Its job spans machines.",
            |it| Value::or_unknown(Some(it.get::<Ranks>().machines).filter(|it| *it != Machines::CannotTell).map(|it| it == Machines::Several));
        packages: KeyedByPackage, VERSION, "The packages of the Python that runs.",
            |it| it.image.package(it.key).and_then(|package| Fact::Known(versioned(package.version.and(package.release))));
        python: One, VERSION, "That Python's version.",
            |it| python(it);
    }
    Image {
        system_packages: Keyed, VERSION, "The packages of dpkg or apk.", |it| it.image.system_package(it.key);
        libraries: Keyed, VERSION, "The libraries that the loader finds, each with the version that ends its file's name.",
            |it| it.image.has_library(it.key).and_then(|path| Fact::Known(versioned(path.rsplit_once(".so.").and_then(|(_, it)| it.parse::<Version>().ok()))));
        files: Keyed, Flag, "Something is at this path. It may have patterns, and start with `{site}` for Python's packages.",
            |it| it.image.has_match(it.key);
        programs: Keyed, Flag, "The programs on `PATH`.", |it| is_there(it.image.program(it.key));
        gpu_code: KeyedBy(&["nvidia", "amd"]), Flag, "A framework in the image has code for this maker's GPUs.",
            |it| is_there(it.image.builds(if it.key == "amd" { Vendor::Amd } else { Vendor::Nvidia }));
        ggml_backends: Keyed, Flag, "The backends of llama.cpp and its kin, such as `cuda`, `hip` and `vulkan`.",
            |it| is_there(it.image.ggml_backend(it.key));
        cuda: One, VERSION, "The CUDA that PyTorch is built for, or else the one in `/usr/local/cuda`.", |it| it.image.cuda_release();
        rocm: One, VERSION, "The ROCm that PyTorch is built for, or else the one in `/opt/rocm`.", |it| it.image.rocm_release();
        image_l4t: One, VERSION, "The Jetson Linux that the image is for.", |it| it.image.l4t_release();
        os: One, Name, "The `ID` in the image's `os-release`.", |it| it.image.os_release().and_then(|os| Fact::Known(os.id));
        os_version: One, VERSION, "Its `VERSION_ID`.", |it| it.image.os_release().and_then(|os| os.version.into());
    }
    ImageSearch {
        program_text: Keyed, Flag, "With the key `PROGRAM:TEXT`, that program's file has the text. The first search is slow.",
            |it| it.key.split_once(':').map(|(program, text)| it.image.program_has_text(program, text));
    }
}

fn is_there<T>(fact: Fact<T>) -> Fact<bool> {
    fact.and_then(|_| Fact::Known(true))
}

/// For a thing that is there.
fn versioned(version: Option<impl Into<Value>>) -> Value {
    version.map_or(Value::Present, Into::into)
}

fn architecture(it: &Query, name: fn(&Arch) -> Option<String>) -> Value {
    let why = || it.gpu.vendor().and_then(|vendor| it.devices.why_unknown(vendor)).unwrap_or_default();
    it.gpu.arch.as_ref().map_or_else(|| Value::Unknown(why().into()), |arch| name(arch).into())
}

fn category(category: &Category) -> &'static str {
    match category {
        Category::Instinct => "instinct",
        Category::Radeon => "radeon",
        Category::Apu => "apu",
    }
}

fn pci_id(gpu: &Device) -> Value {
    let id = match &gpu.details {
        Details::Amd(gpu) => gpu.device_id,
        Details::Intel(gpu) => gpu.device_id,
        _ => None,
    };
    Value::or_unknown(id.map(|id| format!("{id:#06x}")))
}

fn kernel_driver(gpu: &Device) -> Value {
    Value::or_unknown(match &gpu.details {
        Details::Nvidia(gpu) => gpu.minor.map(|_| "nvidia"),
        Details::Amd(_) => Some("amdgpu"),
        Details::Intel(gpu) => return gpu.driver.clone().into(),
        _ => None,
    })
}

fn driver(it: &Query) -> Value {
    Value::or_unknown(it.gpu.vendor().and_then(|vendor| it.devices.driver(vendor)))
}

fn is_integrated(gpu: &Device) -> Value {
    match &gpu.details {
        Details::Amd(amd) => {
            (amd.categories.contains(&Category::Apu) && !amd.categories.contains(&Category::Instinct)).into()
        }
        // A card is behind a bridge, and so never on the first bus.
        Details::Intel(_) => Value::or_unknown(gpu.pci.map(|address| address.bus == 0)),
        Details::Wsl => Value::Unknown(String::new()),
        _ => gpu.unified_memory.into(),
    }
}

fn fabric(facts: &Facts, index: u32) -> Fact<&'static str> {
    facts.get::<Fact<Fabric>>().as_ref().and_then(|Fabric(states)| match states.get(index as usize) {
        Some(Some(FabricState::Completed)) => Fact::Known("ready"),
        Some(Some(FabricState::InProgress)) => Fact::Known("starting"),
        Some(Some(FabricState::NotStarted)) => Fact::Known("not-started"),
        Some(Some(FabricState::Failed)) => Fact::Known("failed"),
        _ => Fact::Absent,
    })
}

fn health(facts: &Facts, index: u32) -> Fact<&'static str> {
    facts.get::<Fact<Health>>().as_ref().and_then(|Health(all)| match all.get(index as usize) {
        Some(Some(health)) => Fact::Known(health.name()),
        _ => Fact::Unknown("NVML does not report it".into()),
    })
}

fn behind_iommu(facts: &Facts) -> Value {
    match facts.get::<Mesh>() {
        _ if facts.devices.gpus() < 2 => Value::Absent,
        Mesh { behind_iommu: false, is_full: None, gap, .. } => Value::Unknown(gap.clone().unwrap_or_default()),
        mesh => mesh.behind_iommu.into(),
    }
}

fn engine(spec: &Spec) -> Option<&'static str> {
    let is_annotated = |start: &str| spec.annotations.keys().any(|key| key.starts_with(start));
    let hosts_file = spec.mount_at("/etc/hosts").map_or("", |mount| &mount.source);
    let is_in_paths = |word: &str| spec.linux.cgroups_path.contains(word) || hosts_file.contains(word);
    Some(match spec.annotation("io.container.manager") {
        Some("libpod") => "podman",
        _ if is_annotated("io.kubernetes.cri-o.") => "crio",
        _ if is_annotated("io.kubernetes.cri.") || is_annotated("nerdctl/") => "containerd",
        _ if is_in_paths("libpod") => "podman",
        _ if is_in_paths("docker") => "docker",
        _ => return None,
    })
}

fn label(it: &Query) -> Value {
    match it.spec.pod.as_ref().and_then(|pod| pod.labels.as_ref()) {
        Some(labels) => labels.get(it.key).cloned().into(),
        None if it.spec.pod_name().is_none() => Value::Absent,
        None => Value::Unknown("only the NRI service sees a pod's labels".into()),
    }
}

fn groups(facts: &Facts) -> Value {
    let user = &facts.spec.process.user;
    let all = [&user.gid].into_iter().chain(&user.additional_gids).map(u32::to_string);
    if facts.capabilities.sees_user { Value::several(all) } else { Value::Unknown(String::new()) }
}

fn nodes(spec: &Spec) -> Value {
    let mounted = spec.mounts.iter().filter(|mount| mount.source.starts_with("/dev/") && mount.is_bind());
    Value::several(spec.linux.devices.iter().map(|node| &node.path).chain(mounted.map(|mount| &mount.destination)))
}

/// A Jetson's GPU is on no bus, and WSL2 does not show what is behind its node.
fn host_gpus(facts: &Facts, name: fn(&PciGpu) -> String) -> Value {
    match facts.host.pci_gpus() {
        Fact::Known(gpus) if facts.host.wsl().known().is_none() => Value::several(gpus.iter().map(name)),
        _ if facts.host.inventory(Vendor::Nvidia).known().is_some() => Value::several([name(&PciGpu {
            vendor: "nvidia".into(),
            driver: Some("nvidia".into()),
            is_boot_display: false,
        })]),
        _ if facts.host.wsl().known().is_some() => Value::Unknown("WSL2 does not show its GPUs".into()),
        other => is_there(other).into(),
    }
}

/// The first snapshots kept only the major release.
fn l4t(facts: &Facts) -> Fact<String> {
    match facts.host.l4t_release() {
        Fact::Unknown(_) => facts.host.l4t().and_then(|major| Fact::Known(major.0.to_string())),
        release => release,
    }
}

fn python(facts: &Facts) -> Fact<Version> {
    match facts.image.launch().pythons().find_map(|python| python.version.parse().ok()) {
        Some(version) => Fact::Known(version),
        None => facts
            .image
            .sites()
            .and_then(|sites| sites.iter().find_map(|site| site.path.rsplit_once("/python")?.1.parse().ok()).into()),
    }
}

fn launchers(it: &Query) -> Value {
    let mut both = vec![Command::written(&it.spec.process.args).launcher, it.image.launch().command().launcher];
    both.dedup();
    Value::several(both.into_iter().map(|launcher| launcher.name()))
}

fn software(name: &str) -> Software {
    use Software::*;
    let all = [Cuda, Rocm, Nccl, Torch, Triton, Vllm, Sglang, Ray, Ollama, LlamaCpp];
    all[SOFTWARE.iter().position(|known| *known == name).unwrap_or_default()]
}
