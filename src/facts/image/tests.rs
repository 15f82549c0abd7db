//! The facts, on root filesystems laid out like well-known images, and on hostile ones.

use std::fs;
use std::time::Duration;

use rustix::fs::{CWD, Mode};
use serde_json::json;

use super::testing::samples::*;
use super::testing::{Elf, SITE, library, place, write};
use super::*;

struct Example {
    folder: tempfile::TempDir,
    rootfs: Rootfs,
    spec: Spec,
}

impl Example {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let rootfs = Rootfs::open(place(folder.path(), "rootfs/any").parent().unwrap()).unwrap();
        Self { folder, rootfs, spec: Spec::default() }
    }

    fn path(&self, inside: &str) -> PathBuf {
        place(&self.folder.path().join("rootfs"), inside)
    }

    fn with(self, inside: &str, content: impl AsRef<[u8]>) -> Self {
        write(&self.folder.path().join("rootfs"), inside, content);
        self
    }

    fn env(mut self, entry: &str) -> Self {
        self.spec.process.env.push(entry.into());
        self
    }

    fn command(mut self, line: &str) -> Self {
        self.spec.process.args = line.split(' ').map(|word| word.replace('~', " ")).collect();
        self
    }

    /// Mounts the folder `volume`, which lies beside the rootfs.
    fn volume(mut self, at: &str, files: &[(&str, &str)]) -> Self {
        let source = self.folder.path().join("volume");
        files.iter().for_each(|(path, content)| write(&source, path, content));
        self.spec
            .mounts
            .push(serde_json::from_value(json!({"destination": at, "type": "bind", "source": source})).unwrap());
        self
    }

    fn image(&self) -> Image<'_> {
        Image::new(&self.spec, Some(&self.rootfs)).caching_in(self.folder.path().join("cache"))
    }

    /// Each library as `SOURCE: TARGETS`.
    fn code(&self, vendor: Vendor) -> Fact<Vec<String>> {
        let describe =
            |library: &crate::model::build::Library| format!("{}: {}", library.source, library.code.names().join(" "));
        self.image()
            .builds(vendor)
            .and_then(|builds| Fact::Known(builds.iter().flat_map(|build| &build.libraries).map(describe).collect()))
    }

    fn version(&self, package: &str) -> Option<String> {
        Some(self.image().package(package).into_known()?.version?.to_string())
    }
}

#[test]
fn an_image_without_code_has_only_its_variable() {
    let example = Example::new().with("opt/rocm/lib/rocblas/library/README", "").with("app/libggml-hip.so", "");
    let example = example.env("TORCH_CUDA_ARCH_LIST=9.0");
    assert_eq!(example.code(Vendor::Amd), Fact::Absent);
    assert!(example.image().claimed_build(Vendor::Amd).is_none());
    let example = example.env("PYTORCH_ROCM_ARCH=gfx942");
    let claimed = Image::new(&example.spec, None).claimed_build(Vendor::Amd).unwrap().libraries.remove(0);
    assert_eq!((claimed.source.as_str(), claimed.code.names()), ("PYTORCH_ROCM_ARCH", vec!["gfx942".into()]));
}

#[test]
fn the_names_of_kernel_files_are_united() {
    let example = Example::new()
        .with("opt/rocm-7.0/lib/rocblas/library/Kernels.so-000-gfx90a-xnack-.hsaco", "")
        .with("opt/rocm-7.0/lib/rocblas/library/TensileLibrary_lazy_gfx10-3-generic.dat", "")
        .with("opt/rocm-7.0/lib/hipblaslt/library/gfx942/TensileLibrary.dat", "")
        .with("opt/rocm", "-> /opt/rocm-7.0");
    let expected = "/opt/rocm/lib/rocblas/library: gfx90a gfx942 gfx10-3-generic";
    assert_eq!(example.code(Vendor::Amd), Fact::Known(vec![expected.into()]));
    assert_eq!(example.code(Vendor::Nvidia), Fact::Absent);
}

#[test]
fn libraries_are_found_where_images_put_them() {
    for (path, command, variable) in [
        ("opt/conda/lib/python3.11/site-packages/TORCH", "python", ""),
        ("opt/conda/envs/ml/lib/python3.11/site-packages/TORCH", "./start.sh", ""),
        ("usr/local/lib64/python3.9/site-packages/TORCH", "python", ""),
        ("usr/lib/python3/dist-packages/TORCH", "python", ""),
        ("srv/.venv/lib/python3.13t/site-packages/TORCH", "python", "PATH=/bin:/srv/.venv/bin/"),
        ("env/lib/python3.12/site-packages/TORCH", "python", "VIRTUAL_ENV=/env"),
        ("srv/e/lib/python3.12/site-packages/TORCH", "/srv/e/bin/python", ""),
        ("srv/e/lib/python3.12/site-packages/TORCH", "sh -c .~/srv/e/bin/activate;~python", ""),
        ("py/versions/3.12.1/lib/python3.12/site-packages/TORCH", "python", "PATH=/py/shims"),
        ("home/a/.local/lib/python3.12/site-packages/TORCH", "python", "HOME=/home/a"),
        ("usr/lib/ollama/cuda_v13/libggml-cuda.so", "ollama serve", ""),
        ("app/libggml-cuda.so", "", ""),
        ("sd.cpp/build/bin/libggml-cuda.so", "/start", ""),
    ] {
        let path = path.replace("TORCH", "torch/lib/libtorch_cuda.so");
        let example = Example::new().with(&path, library("sm_90")).command(command).env(variable);
        assert_eq!(example.code(Vendor::Nvidia), Fact::Known(vec![format!("/{path}: sm_90")]));
    }
}

#[test]
fn python_takes_the_first_copy_and_a_script_may_take_any() {
    let copies = |command| {
        let example = Example::new()
            .with("venv/lib/python3.12/site-packages/torch/lib/libtorch_cuda.so", library("sm_120"))
            .with(&format!("{SITE}/torch/lib/libtorch_cuda.so"), library("sm_90"));
        let code = example.command(command).code(Vendor::Nvidia).into_known().unwrap();
        code.iter().map(|line| line.rsplit(' ').next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(copies("python x.py"), ["sm_90"]);
    assert_eq!(copies("/venv/bin/python x.py"), ["sm_120"]);
    assert_eq!(copies("./start.sh"), ["sm_90", "sm_120"]);
}

#[test]
fn versions_come_from_folder_names() {
    let names = [
        "Torch-2.8.0+cu128.dist-info",
        "torch",
        "a.b-1.2-py3.11.egg-info",
        "bare",
        "two-1.dist-info",
        "two-2.dist-info",
    ];
    let example = names.iter().fold(Example::new(), |example, name| example.with(&format!("{SITE}/{name}/x"), ""));
    let versions = ["torch", "a_b", "bare", "two"].map(|name| example.version(name));
    assert_eq!(versions, [Some("2.8.0".into()), Some("1.2".into()), None, None]);
    assert!(example.image().package("bare").known().is_some());
    assert!(matches!(example.image().package("tor"), Fact::Absent));
    assert!(Image::new(&example.spec, None).package("torch").why_unknown().is_some());
}

#[test]
fn a_volume_hides_the_image_and_links_cross_between_them() {
    let example = Example::new()
        .with("data/env/lib/python3.12/site-packages/vllm-0.1.dist-info/x", "")
        .with("opt/venv", "-> ../data/env")
        .with("usr/bin/python3.12", "")
        .volume(
            "/data/",
            &[
                ("env/lib/python3.12/site-packages/vllm-0.9.dist-info/x", ""),
                ("env/bin/python", "-> /usr/bin/python3.12"),
            ],
        );
    let image = example.image();
    let site = image.package("vllm").into_known().unwrap().site;
    assert_eq!((site.path.as_str(), site.in_volume), ("/data/env/lib/python3.12/site-packages", true));
    assert_eq!(example.version("vllm").unwrap(), "0.9");
    assert_eq!(image.program("/opt/venv/bin/python"), Fact::Known("/usr/bin/python3.12".into()));
}

#[test]
fn a_volume_that_cannot_be_opened_is_unknown_and_a_tmpfs_is_empty() {
    let mut example = Example::new().with("etc/passwd", "a:x:7:7::/:/bin/sh").volume("/etc", &[]);
    assert!(example.image().user_name(7).why_unknown().unwrap().contains("the volume at /etc"));
    example.spec.mounts[0].kind = "tmpfs".into();
    assert_eq!(example.image().user_name(7), Fact::Absent);
    example.spec.mounts.clear();
    assert_eq!([7, 70].map(|uid| example.image().user_name(uid)), [Fact::Known("a".into()), Fact::Absent]);
}

#[test]
fn a_closed_place_matters_only_if_something_leads_to_it() {
    let mut example = Example::new().with(&format!("{SITE}/vllm-0.9.dist-info/x"), "").volume("/work", &[]);
    example.spec.process.cwd = "/work".into();
    assert_eq!((example.version("vllm").unwrap(), example.code(Vendor::Nvidia)), ("0.9".into(), Fact::Absent));
    assert!(example.env("VIRTUAL_ENV=/work/.venv").image().package("vllm").why_unknown().is_some());
}

#[test]
fn scripts_lead_to_a_binary_as_far_as_the_kernel_follows_them() {
    let example = Example::new().with("bin/0", "binary").with("bin/unnamed", "#!\n/bin/0");
    let example =
        (1..=6).fold(example, |it, depth| it.with(&format!("bin/{depth}"), format!("#!/bin/{} -e", depth - 1)));
    assert_eq!(example.image().binary_of("5"), Some(("/bin/0".into(), b"binary".into())));
    assert_eq!(["6", "unnamed"].map(|name| example.image().binary_of(name)), [None, None]);
}

#[test]
fn a_removed_debian_package_has_no_version() {
    let status = "Package: a\nStatus: deinstall ok config-files\nVersion: 1\n\nPackage: ab\nStatus: install ok installed\nVersion: 2:3-1\n";
    let example = Example::new().with("var/lib/dpkg/status", status);
    assert_eq!(["a", "ab"].map(|name| example.image().deb_version(name)), [Fact::Absent, Fact::Known("2:3-1".into())]);
}

#[test]
fn a_library_is_found_by_the_variable_or_the_configuration() {
    let example = Example::new().with("opt/a/liba.so", "").with("opt/b/libb.so", "").with("opt/c/libc.so", "");
    let example = example.with("etc/ld.so.conf", "include ld.so.conf.d/*.conf").env("LD_LIBRARY_PATH=:/opt/a/");
    let example =
        example.with("etc/ld.so.conf.d/b.conf", "# b\n/opt/b # here").with("etc/ld.so.conf.d/c.off", "/opt/c");
    let found = ["liba.so", "libb.so", "libc.so"].map(|name| example.image().has_library(name).into_known());
    assert_eq!(found, [Some("/opt/a/liba.so".into()), Some("/opt/b/libb.so".into()), None]);
}

#[test]
fn the_command_speaks_first_and_then_the_files() {
    use Shows::*;
    let torch = || Example::new().with(&format!("{SITE}/torch/lib/libtorch_cuda.so"), library("sm_90"));
    let shows = |example: Example| {
        [Software::Torch, Software::Nccl, Software::Cuda, Software::Rocm].map(|it| example.image().shows(it))
    };
    assert_eq!(shows(torch().command("bash")), [Yes, Yes, Yes, No]);
    assert_eq!(shows(torch().command("nvidia-smi")), [No; 4]);
    assert_eq!(shows(torch().command("ollama serve")), [No; 4]);
    assert_eq!(shows(Example::new().with("app/libggml-hip.so", library("gfx942"))), [No, No, No, Yes]);
    assert_eq!(shows(Example::new().command("/server")), [No, CannotTell, No, No]);
    assert_eq!(shows(Example::new().command("python x.py")), [CannotTell; 4]);
    assert_eq!(shows(Example::new().command("vllm serve")), [Yes, Yes, CannotTell, CannotTell]);
    assert_eq!(shows(Example::new().with(&format!("{SITE}/numpy/x"), "").command("python x.py")), [No; 4]);
}

#[test]
fn the_start_of_a_library_speaks_for_it_only_if_it_repeats_itself() {
    let targets = |vendor, name: &str, library| {
        let code = Example::new().with(&format!("{SITE}/torch/lib/{name}"), library).code(vendor).into_known()?;
        Some(code[0].split_once(": ").unwrap().1.to_owned())
    };
    let cuda = |fatbins: Vec<Vec<u8>>| targets(Vendor::Nvidia, "libtorch_cuda.so", cuda_library(&fatbins));
    let apart = |count| (0..count).map(|n| fatbin(&[&format!("sm_{}", 80 + n % 3 * 10)])).collect();
    assert_eq!(cuda(vec![fatbin(&["sm_90", "compute_90"]); 5000]).unwrap(), "sm_90 compute_90");
    assert_eq!(cuda(apart(500)).unwrap(), "sm_80 sm_90 sm_100");
    assert_eq!(cuda(apart(5000)), None);

    let pack = |target| compressed(3, ZSTD, &bundle(&[target]));
    let hip = |bundles: &[_]| targets(Vendor::Amd, "libtorch_hip.so", hip_library(bundles));
    assert_eq!(hip(&vec![pack("gfx1030"); 200]).unwrap(), "gfx1030");
    assert_eq!(hip(&[&[pack("gfx1030"), pack("gfx1100"), pack("gfx1031")][..]; 67].concat()), None);
}

#[test]
#[ignore = "slow"]
fn what_is_damaged_or_over_a_limit_gives_no_answer() {
    let is_unknown = |example: Example| example.code(Vendor::Amd).why_unknown().is_some();
    let mut huge_names = hip_library(&[vec![0; 16 << 20]]);
    put(&mut huge_names, 128 + 32, 8, 16 << 20);
    for library in [hip_library(&[b"junk".to_vec()]), hip_library(&[vec![0; 17 << 20]]), huge_names] {
        assert!(is_unknown(Example::new().with("app/libggml-hip.so", library)));
    }
    for (count, path) in [(33, "usr/lib/python3.N/site-packages/x"), (9, "appN/libggml-hip.so"), (1100, "N/x")] {
        let add = |example: Example, n: u32| example.with(&path.replace('N', &n.to_string()), library("gfx942"));
        assert!(is_unknown((0..count).fold(Example::new(), add)), "{path}");
    }
    let path: String = (0..70).map(|n| format!("/{n}/bin:")).collect();
    assert!(is_unknown(Example::new().env(&format!("PATH={path}"))));

    let crowded = Example::new().with(&format!("{SITE}/0"), "").with(&format!("{SITE}/1"), "");
    let names = (2..66_000).map(|n| (crowded.folder.path().join(format!("rootfs{SITE}")), n));
    names.for_each(|(site, n)| fs::hard_link(site.join((n % 2).to_string()), site.join(n.to_string())).unwrap());
    assert!(crowded.image().site_list().why_unknown().unwrap().contains("too many files"));

    let example =
        Example::new().with("etc/ld.so.conf", "include /etc/ld.so.conf").with("etc/passwd", vec![b'x'; 2 << 20]);
    assert!(
        example.image().has_library("a").why_unknown().is_some()
            && example.image().user_name(0).why_unknown().is_some()
    );
}

#[test]
fn links_stay_inside_and_fifos_stay_shut() {
    let outside = Example::new().with("lib/libggml-hip.so", library("gfx1030")).with("passwd", "a:x:7:7");
    let outside = outside.with("lib/python3/site-packages/torch/lib/libtorch_hip.so", library("gfx1030"));
    let root = outside.path("").display().to_string();
    let example = Example::new()
        .with("opt/rocm", format!("-> {root}"))
        .with("app", format!("-> ../../../../../..{root}/lib"))
        .with("usr/lib/ollama", "-> ollama")
        .with("etc/passwd", "-> /data/passwd")
        .volume("/data", &[("passwd", &format!("-> ../../../../../..{root}/passwd"))])
        .env(&format!("VIRTUAL_ENV={root}"));
    let metadata = format!("{SITE}/torch-2.8.dist-info/METADATA");
    for fifo in
        ["usr/local/lib/libggml-hip.so", "usr/lib64", "etc/ld.so.conf", &metadata, &format!("{SITE}/torch/version.py")]
    {
        rustix::fs::mkfifoat(CWD, example.path(fifo), Mode::RWXU).unwrap();
    }
    assert_eq!([Vendor::Amd, Vendor::Nvidia].map(|vendor| example.code(vendor)), [Fact::Absent, Fact::Absent]);
    assert_eq!((example.image().user_name(7), example.image().has_library("a")), (Fact::Absent, Fact::Absent));
    assert_eq!(example.version("torch").unwrap(), "2.8");
}

#[test]
fn the_kernels_files_are_not_read_through_a_volume() {
    let mut example = Example::new().with("etc/passwd", "-> /host/version").volume("/host", &[]);
    example.spec.mounts[0].source = "/proc".into();
    assert!(example.image().user_name(0).why_unknown().unwrap().contains("not a regular file"));
}

#[test]
fn the_cache_answers_for_the_same_file_and_for_no_other() {
    const PATH: &str = "app/libggml-cuda.so";
    let settle = || std::thread::sleep(Duration::from_millis(40));
    let target = |example: &Example| {
        let image = example.image();
        let names = image.builds(Vendor::Nvidia).into_known().unwrap()[0].libraries[0].code.names();
        Cache::store(&example.folder.path().join("cache"), &image.cache().take_new());
        names.concat()
    };
    let example = Example::new().with(PATH, library("sm_80"));
    settle();
    assert_eq!(target(&example), "sm_80");
    let entry = fs::read_dir(example.folder.path().join("cache")).unwrap().next().unwrap().unwrap().path();
    let marked = fs::read_to_string(&entry).unwrap().replace("sm_80", "sm_86");
    fs::write(&entry, &marked).unwrap();
    assert_eq!(target(&example), "sm_86", "the cache was not asked");
    fs::write(&entry, &marked[..marked.len() - 2]).unwrap();
    assert_eq!(target(&example), "sm_80", "an entry that was cut short counted");

    // The same inode, size and modification time: all that an image can arrange.
    let modified = fs::metadata(example.path(PATH)).unwrap().modified().unwrap();
    let example = example.with(PATH, library("sm_90"));
    fs::File::open(example.path(PATH)).unwrap().set_modified(modified).unwrap();
    assert_eq!(target(&example), "sm_90");
}

#[test]
fn a_whole_pytorch_is_remembered_until_a_folder_of_its_libraries_changes() {
    let (own, cudart) = (format!("{SITE}/torch/lib/libc10.so"), format!("{SITE}/nvidia/cu13/lib/libcudart.so.13"));
    let example = Example::new().with(&own, "").with(&cudart, "");
    let example =
        example.with(&format!("{SITE}/torch/lib/libtorch_cuda.so"), Elf::needing("libc10.so libcudart.so.13").bytes());
    let is_broken = |example: &Example| {
        std::thread::sleep(Duration::from_millis(40));
        let image = example.image();
        let needs = image.needs(Vendor::Nvidia).into_known().unwrap();
        Cache::store(&example.folder.path().join("cache"), &image.cache().take_new());
        needs[0].is_broken()
    };
    assert!(!is_broken(&example));
    // A write into a file leaves its folder as it was.
    let example = example.with(&own, Elf::needing("libcublas.so.13").bytes());
    assert!(!is_broken(&example), "the cache was not asked");
    let example = example.with(&own, "");
    fs::remove_file(example.path(&cudart)).unwrap();
    assert!(is_broken(&example));
}

#[test]
fn a_pytorch_that_was_whole_through_the_library_path_is_not_so_without_it() {
    let torch = Elf::needing("libcudart.so.13").bytes();
    let mut example =
        Example::new().with("/far/libcudart.so.13", "").with(&format!("{SITE}/torch/lib/libtorch_cuda.so"), torch);
    std::thread::sleep(Duration::from_millis(40));
    for (path, is_broken) in [("/far", false), ("/far", false), ("/near", true)] {
        example.spec.process.env = vec![format!("LD_LIBRARY_PATH={path}")];
        let image = example.image();
        assert_eq!(image.needs(Vendor::Nvidia).into_known().unwrap()[0].is_broken(), is_broken, "{path}");
        Cache::store(&example.folder.path().join("cache"), &image.cache().take_new());
    }
}

#[test]
fn a_file_that_is_replaced_after_it_was_found_is_not_read() {
    let example = Example::new().volume("/data", &[("a", "first"), ("b", "other"), ("c", "third")]);
    let (files, volume) = (Files::new(&example.spec, Some(&example.rootfs)), example.folder.path().join("volume"));
    let [a, b, _] = ["/data/a", "/data/b", "/data/c"].map(|path| files.file(path).unwrap().unwrap());
    assert_eq!(files.read(&a, 100).unwrap(), b"first");
    fs::rename(volume.join("c"), volume.join("a")).unwrap();
    fs::remove_file(volume.join("b")).unwrap();
    rustix::fs::mkfifoat(CWD, volume.join("b"), Mode::RWXU).unwrap();
    for entry in [a, b] {
        assert!(files.read(&entry, 100).unwrap_err().0.ends_with("it has just been replaced"));
    }
}
