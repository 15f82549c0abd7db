//! Device nodes that grant the example hosts' GPUs. No driver is behind them.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode};

#[derive(Clone, Debug)]
pub struct Node {
    pub path: String,
    pub major: u32,
    pub minor: u32,
}

impl Node {
    pub fn new(path: impl Into<String>, major: u32, minor: u32) -> Self {
        Self { path: path.into(), major, minor }
    }

    /// Creates the node in `dev`, a folder that stands in for `/dev`.
    pub fn create_in(&self, dev: &Path) -> PathBuf {
        let path = dev.join(self.path.strip_prefix("/dev/").unwrap());
        if !path.exists() {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            let number = rustix::fs::makedev(self.major, self.minor);
            rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), number).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
        }
        path
    }
}

/// The first `count` NVIDIA GPUs, and the control node.
pub fn nvidia(count: u32) -> Vec<Node> {
    let gpus = (0..count).map(|minor| Node::new(format!("/dev/nvidia{minor}"), 195, minor));
    gpus.chain([Node::new("/dev/nvidiactl", 195, 255)]).collect()
}

/// The first AMD GPU.
pub fn amd() -> Vec<Node> {
    vec![Node::new("/dev/kfd", 235, 0), Node::new("/dev/dri/renderD128", 226, 128)]
}

/// Fills `dev` like a host's `/dev` that has `gpus`, to be bound into a container.
pub fn stand_in_dev(dev: PathBuf, gpus: &[Node]) -> PathBuf {
    let usual = [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
    for node in usual.map(|(name, major, minor)| Node::new(format!("/dev/{name}"), major, minor)).iter().chain(gpus) {
        node.create_in(&dev);
    }
    for folder in ["pts", "shm", "mqueue"] {
        fs::create_dir(dev.join(folder)).unwrap();
    }
    symlink("pts/ptmx", dev.join("ptmx")).unwrap();
    dev
}
