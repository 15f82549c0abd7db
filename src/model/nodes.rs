//! How a device node of the host reaches a container.

use std::path::Path;

use super::Spec;
use super::spec::Node;

/// A quick test that most of a spec's paths fail, to go before a comparison of their parts.
pub fn may_be_in_dev(path: &str) -> bool {
    path.trim_start_matches(['/', '.']).starts_with("dev")
}

impl Spec {
    /// The node that the runtime is to create at `path`.
    pub fn node(&self, path: &str) -> Option<&Node> {
        self.linux.devices.iter().rfind(|node| node.path == path)
    }

    /// Whether a mount brings the host's own node, alone or with its folder. Rootless engines do so.
    pub fn binds_node(&self, path: &str) -> bool {
        let mut binds = self.mounts.iter().filter(|mount| mount.source.starts_with("/dev") && mount.is_bind());
        binds.any(|mount| mount.source != "/dev/null" && Path::new(path).starts_with(&mount.destination))
    }

    /// Whether the container has any node from this folder of the host's `/dev`.
    pub fn has_nodes_in(&self, folder: &str) -> bool {
        let paths = self.linux.devices.iter().map(|node| &node.path);
        let mut paths = paths.chain(self.mounts.iter().map(|mount| &mount.destination));
        paths.any(|path| may_be_in_dev(path) && Path::new(path).starts_with(folder)) || self.binds_node(folder)
    }

    /// What the devices cgroup says to opening a node of this major, or with `None` of any major at all.
    /// `None` if the spec has no rule for it.
    pub fn cgroup_allows(&self, major: Option<i64>) -> Option<bool> {
        let opening = self.linux.resources.devices.iter().filter(|rule| rule.access.as_deref() != Some("m"));
        opening.rev().find(|rule| rule.major == major || rule.major.is_none_or(|any| any < 0)).map(|rule| rule.allow)
    }
}
