//! An NVIDIA host with a stand-in NVML, and container starts on it.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::hosts::HostDir;
use crate::support::nvml::{Nvml, StandIn};
use crate::support::{Ran, Run, Scratch};
use crate::{on_host, through_a_snapshot};

pub struct Node {
    pub scratch: Scratch,
    pub host: HostDir,
    pub nvml: StandIn,
}

impl Node {
    pub fn new(nvml: &Nvml) -> Self {
        let scratch = Scratch::new();
        Self { host: HostDir::nvidia(&scratch, nvml), nvml: nvml.install(&scratch), scratch }
    }

    /// A host that shows nothing but NVML.
    pub fn bare(nvml: &Nvml) -> Self {
        let scratch = Scratch::new();
        Self { host: HostDir::new(&scratch), nvml: nvml.install(&scratch), scratch }
    }

    pub fn gpuhook(&self) -> Command {
        let mut command = on_host(&self.scratch, self.host.path());
        command.arg("--nvml").arg(&self.nvml.library);
        command
    }

    /// `inspect --json`, once a snapshot has given the same.
    #[track_caller]
    pub fn inspect(&self, code: i32) -> Value {
        through_a_snapshot(&self.scratch, || self.gpuhook(), &["inspect", "--json"], code)
    }

    #[track_caller]
    pub fn explain(&self) -> Value {
        self.gpuhook().args(["explain", "--json"]).ok().json()
    }

    /// Passes a container with GPUs 0 and 1 through the hook.
    #[track_caller]
    pub fn start(&self) -> Start {
        Start::by(&mut self.gpuhook())
    }

    /// The probes and workers that are at work for this node.
    pub fn probes(&self) -> usize {
        let state = self.scratch.path("state").display().to_string();
        let commands = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path().join("cmdline"));
        let commands = commands.filter_map(|path| std::fs::read_to_string(path).ok());
        commands.filter(|command| command.starts_with("gpuhook\0probe\0") && command.contains(&state)).count()
    }

    /// Waits for every probe to end, and expects nothing of it but the cache.
    #[track_caller]
    pub fn settle(&self) {
        eventually("the probe ends", Duration::from_secs(75), || self.probes() == 0);
        let files = self.cache_files();
        assert!(files.iter().all(|file| file.ends_with("answer.json")), "{files:?}");
    }

    pub fn cache_files(&self) -> Vec<std::path::PathBuf> {
        let entries = walkdir::WalkDir::new(self.scratch.path("state/nvml")).into_iter().flatten();
        entries.filter(|entry| !entry.file_type().is_dir()).map(|entry| entry.into_path()).collect()
    }
}

pub fn spec() -> String {
    let gpu = |minor: u32| json!({"path": format!("/dev/nvidia{minor}"), "type": "c", "major": 195, "minor": minor});
    let spec = json!({
        "ociVersion": "1.2.0",
        "process": {"args": ["sh"], "env": ["PATH=/bin"], "cwd": "/"},
        "root": {"path": "/nonexistent"},
        "mounts": [{"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}],
        "linux": {"devices": [gpu(0), gpu(1)]},
    });
    spec.to_string()
}

#[derive(Debug)]
pub struct Start {
    pub ran: Ran,
    pub took: Duration,
}

impl Start {
    #[track_caller]
    pub fn by(gpuhook: &mut Command) -> Self {
        let began = Instant::now();
        let ran = gpuhook.args(["hook", "precreate"]).feed(spec()).exits(0);
        assert_eq!(ran.json()["process"]["args"], json!(["sh"]));
        Self { ran, took: began.elapsed() }
    }

    /// Whether it got what SM 100 needs, which only NVML can have told.
    pub fn saw_blackwell(&self) -> bool {
        self.ran.json()["process"]["env"].as_array().unwrap().contains(&json!("FLASHINFER_USE_CUDA_NORM=1"))
    }
}

#[track_caller]
pub fn eventually(what: &str, limit: Duration, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + limit;
    while !holds() {
        assert!(Instant::now() < deadline, "waited {limit:?} in vain until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
