//! The processes on this machine, as far as `/proc` shows them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(pub u32);

/// A process, told from a later one with the same pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    pid: u32,
    started: u64,
}

impl Process {
    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let mut pids: Vec<u32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        pids.sort_unstable();
        pids.into_iter().map(Self).collect()
    }

    pub fn named(name: &str) -> impl Iterator<Item = Self> {
        Self::all().into_iter().filter(move |process| process.name() == name)
    }

    pub fn path(self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.0).into()
    }

    /// Empty once the process has gone.
    pub fn read(self, entry: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(entry)).unwrap_or_default()).into_owned()
    }

    pub fn name(self) -> String {
        self.read("comm").trim_end().into()
    }

    pub fn arguments(self) -> Vec<String> {
        split_arguments(&self.read("cmdline"))
    }

    /// A way to reach `path` as this process sees it.
    pub fn reach(self, path: &str) -> PathBuf {
        self.path(if path.starts_with('/') { "root" } else { "cwd" }).join(path.trim_start_matches('/'))
    }

    pub fn instance(self) -> Option<Instance> {
        let started = self.read("stat").rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
        Some(Instance { pid: self.0, started })
    }
}

pub fn split_arguments(cmdline: &str) -> Vec<String> {
    cmdline.split_terminator('\0').map(String::from).collect()
}

/// The value of the last `--flag VALUE` or `--flag=VALUE`.
pub fn flag_value<'a>(arguments: &'a [String], flag: &str) -> Option<&'a str> {
    arguments.iter().enumerate().rev().find_map(|(index, argument)| match argument.strip_prefix(flag)? {
        "" => arguments.get(index + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    })
}

/// What tells a file, a folder or a namespace from every other.
pub fn identity(path: &Path) -> std::io::Result<(u64, u64)> {
    fs::metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
}
