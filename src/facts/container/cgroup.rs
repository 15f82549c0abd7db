//! Cgroup paths, and the formats of the files in them.

use std::borrow::Cow;

use crate::base::Bytes;

/// Deeper than any engine nests, and a bound on the files that one start reads.
const DEPTH_LIMIT: usize = 32;
/// v1 writes "no limit" as the largest signed number, rounded down to a page.
const NO_LIMIT_FROM: i128 = 1 << 62;

/// The container's own folder from the top of the hierarchy, starting with `/`. The root is the empty string.
pub fn folder(cgroups_path: &str, rootless_uid: impl FnOnce() -> Option<u32>) -> String {
    let mut names: Vec<Cow<str>> = Vec::new();
    match cgroups_path.splitn(4, ':').collect::<Vec<_>>()[..] {
        [slice, prefix, name] if !cgroups_path.contains('/') => {
            let uid = rootless_uid();
            if let Some(uid) = uid {
                let own = ["user.slice".into(), format!("user-{uid}.slice"), format!("user@{uid}.service")];
                names.extend(own.map(Cow::Owned));
            }
            let default = if uid.is_some() { "user.slice" } else { "system.slice" };
            names.extend(slices(if slice.is_empty() { default } else { slice }).map(Cow::Owned));
            names.push(match prefix {
                _ if name.ends_with(".slice") => name.into(),
                "" => [name, ".scope"].concat().into(),
                _ => [prefix, "-", name, ".scope"].concat().into(),
            });
        }
        _ => {
            for name in cgroups_path.split('/') {
                match name {
                    "" | "." => {}
                    ".." => drop(names.pop()),
                    _ => names.push(name.into()),
                }
            }
        }
    }
    names.iter().take(DEPTH_LIMIT).flat_map(|name| ["/", name]).collect::<Vec<_>>().concat()
}

/// The folders from the root down to a [`folder`], and that one itself.
pub fn lineage(folder: &str) -> impl DoubleEndedIterator<Item = &str> {
    folder.match_indices('/').map(|(slash, _)| &folder[..slash]).chain([folder])
}

/// systemd keeps `a-b.slice` inside `a.slice`. `-.slice` is the root.
fn slices(slice: &str) -> impl Iterator<Item = String> {
    let stem = slice.strip_suffix(".slice").unwrap_or(slice);
    let ends = stem.match_indices('-').map(|(dash, _)| dash).chain([stem.len()]);
    ends.take(if stem == "-" { 0 } else { DEPTH_LIMIT }).map(|end| [&stem[..end], ".slice"].concat())
}

/// Zero, −1 and v1's sentinel mean no limit.
pub fn limit(number: i128) -> Option<u64> {
    (1..NO_LIMIT_FROM).contains(&number).then_some(number as u64)
}

/// `memory.max` or `memory.limit_in_bytes`. The kernel takes suffixes, so a spec may have them.
pub fn memory(text: &str) -> Option<Bytes> {
    limit(text.parse::<Bytes>().ok()?.0.into()).map(Bytes)
}

/// A quota per period, as a number of CPUs.
pub fn cpus(quota: i128, period: Option<u64>) -> Option<f64> {
    Some(limit(quota)? as f64 / period.filter(|&period| period > 0).unwrap_or(100_000) as f64)
}

/// `cpu.max`: `400000 100000`, or `max 100000`.
pub fn cpu_max(text: &str) -> Option<f64> {
    let mut fields = text.split_whitespace();
    cpus(fields.next()?.parse().ok()?, fields.next().and_then(|period| period.parse().ok()))
}

/// The lines of `dmem.max` or `dmem.current`: a region, and its figure unless that is `max`.
pub fn dmem_lines(text: &str) -> impl Iterator<Item = (&str, Option<Bytes>)> {
    text.lines()
        .filter_map(|line| line.trim().split_once(char::is_whitespace))
        .map(|(region, figure)| (region, memory(figure)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own(path: &str, uid: Option<u32>) -> String {
        folder(path, || uid)
    }

    #[test]
    fn expands_both_forms_of_path() {
        let whole = |path| lineage(&own(path, None)).map(String::from).collect::<Vec<_>>();
        assert_eq!(whole("/kubepods/pod1/c"), ["", "/kubepods", "/kubepods/pod1", "/kubepods/pod1/c"]);
        assert_eq!(whole(""), [""]);
        assert_eq!(
            own("kubepods-burstable-pod1.slice:cri-containerd:c", None),
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1.slice/cri-containerd-c.scope"
        );
        assert_eq!(own(":docker:c", None), "/system.slice/docker-c.scope");
        assert_eq!(own("-.slice::c", None), "/c.scope");
        assert_eq!(
            own("user.slice:libpod:c", Some(7)),
            "/user.slice/user-7.slice/user@7.service/user.slice/libpod-c.scope"
        );
        assert_eq!(own("/a/../../../etc", None), "/etc");
        assert_eq!(own("", None), "");
    }

    #[test]
    fn every_way_to_say_no_limit_is_none() {
        for text in ["max\n", "0", "-1", "9223372036854771712\n", "18446744073709551615", ""] {
            assert_eq!(memory(text), None, "{text}");
        }
        assert_eq!(memory("268435456\n"), Some(Bytes::mib(256)));
        assert_eq!(cpu_max("max 100000\n"), None);
        assert_eq!(cpu_max("150000 50000\n"), Some(3.0));
        assert_eq!(cpus(-1, Some(100_000)), None);
        assert_eq!(cpus(50_000, Some(0)), Some(0.5));
    }
}
