//! Who gpuhook runs for. A rootless engine's hook is uid 0 in a user namespace, with no `HOME`.

use std::path::PathBuf;
use std::sync::OnceLock;

/// The ordinary user behind this process, or `None` for the host's root.
pub fn rootless_uid() -> Option<u32> {
    static UID: OnceLock<Option<u32>> = OnceLock::new();
    *UID.get_or_init(|| match rustix::process::geteuid().as_raw() {
        // The host's root owns every procfs. Asking so costs a tenth of a first look into `/proc/self`.
        0 if rustix::fs::stat("/proc").is_ok_and(|proc| proc.st_uid == 0) => None,
        0 => mapped_owner(&std::fs::read_to_string("/proc/self/uid_map").ok()?),
        uid => Some(uid),
    })
}

/// Rootless engines map uid 0, alone, to their user. A system container maps a whole range.
fn mapped_owner(uid_map: &str) -> Option<u32> {
    uid_map.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["0", outside, "1"] => outside.parse().ok().filter(|&uid| uid != 0),
        _ => None,
    })
}

/// The XDG folder that `variable` names, or `fallback` under the user's home.
pub fn xdg_folder(uid: u32, variable: &str, fallback: &str) -> Option<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    absolute(variable).or_else(|| {
        Some(absolute("HOME").or_else(|| Some(nix::unistd::User::from_uid(uid.into()).ok()??.dir))?.join(fallback))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_single_mapped_uid_is_rootless() {
        assert_eq!(mapped_owner("   0  1000  1\n 1 100000 65536\n"), Some(1000));
        assert_eq!(mapped_owner("0 0 4294967295\n"), None);
        assert_eq!(mapped_owner("0 100000 65536\n"), None);
        assert_eq!(mapped_owner("0 0 1\n"), None);
    }
}
