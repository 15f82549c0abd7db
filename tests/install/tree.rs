//! A folder for `--root`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::rootfs::{Entry, inventory};
use crate::support::{GPUHOOK, Ran, Run, Scratch, require_root};

pub const BINARY: &str = "usr/local/lib/gpuhook/bin/gpuhook";
pub const DAEMON_JSON: &str = "etc/docker/daemon.json";
pub const CONTAINERD_TOML: &str = "etc/containerd/config.toml";

pub struct Tree(pub Scratch);

impl Tree {
    pub fn new() -> Self {
        require_root();
        let tree = Self(Scratch::new());
        fs::create_dir(tree.path("")).unwrap();
        tree
    }

    pub fn with(path: &str, content: &str) -> Self {
        let tree = Self::new();
        tree.write(path, content);
        tree
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path("root").join(path)
    }

    pub fn name(&self, path: &str) -> String {
        self.path(path).to_str().unwrap().into()
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        self.0.write(&format!("root/{path}"), content);
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    /// A stand-in runtime that prints its name and each argument on a line.
    pub fn runtime(&self, name: &str) -> String {
        let path = self.name(name);
        // Written by a child, lest another test's fork keep it open for writing.
        let script = format!("#!/bin/sh\nprintf '%s\\n' '{name}' \"$@\"\n");
        Command::new("install").args(["/dev/stdin", &path]).feed(script).exits(0);
        path
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    #[track_caller]
    pub fn parse(&self, path: &str) -> Value {
        let text = self.read(path);
        let text = text.trim_start_matches('\u{feff}');
        if path.ends_with(".json") { serde_json::from_str(text).unwrap() } else { toml::from_str(text).unwrap() }
    }

    pub fn replace(&self, path: &str, from: &str, to: &str) {
        assert!(self.read(path).contains(from), "{path} lacks {from}");
        self.write(path, self.read(path).replacen(from, to, 1));
    }

    pub fn files(&self) -> BTreeMap<String, Entry> {
        let mut files = inventory(&self.path(""));
        files.remove("");
        files
    }

    /// Runs gpuhook on this root, with `words` split at spaces. It sees no process but itself.
    pub fn gpuhook(&self, words: &str) -> Ran {
        self.command().args(words.split(' ')).arg("--root").arg(self.path("")).run()
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork", "--mount-proc", GPUHOOK]).env_remove("CLICOLOR_FORCE");
        command
    }

    #[track_caller]
    pub fn ok(&self, words: &str) -> String {
        self.gpuhook(words).exits(0).stdout
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
