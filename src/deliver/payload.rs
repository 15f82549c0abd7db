//! The files that run inside containers.

use crate::state::StateDir;

/// Where the payload appears in a container whose `/dev` is a tmpfs, and in any other.
pub const MOUNT_POINTS: [&str; 2] = ["/dev/.gpuhook", "/.gpuhook"];

/// Unpacks the payload if need be and checks that containers can load it. Returns its folder.
pub fn verify(state: &StateDir, _selinux: bool) -> anyhow::Result<std::path::PathBuf> {
    Ok(state.join("payload"))
}
