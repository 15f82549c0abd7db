//! The host's `sys/`, `proc/` and `dev/`, from a directory or a snapshot.

use std::io;
use std::path::{Path, PathBuf};

/// Paths are relative to the host's root, such as `proc/meminfo`.
pub struct Files(pub(super) PathBuf);

impl Files {
    pub fn read(&self, path: &str) -> io::Result<String> {
        std::fs::read_to_string(self.0.join(path))
    }

    /// The names in a folder, in no order.
    pub fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let name = |entry: io::Result<std::fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        std::fs::read_dir(self.0.join(path))?.map(name).collect()
    }

    pub fn exists(&self, path: &str) -> bool {
        self.0.join(path).exists()
    }

    /// The absolute directory behind these files: `/` for the real host, `None` for a snapshot.
    pub fn root(&self) -> Option<&Path> {
        Some(&self.0)
    }
}
