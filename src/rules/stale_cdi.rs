//! A CDI file names the driver's libraries by version, so a driver upgrade outdates it.

use super::{Rule, Verdict};
use crate::base::Version;
use crate::facts::Facts;
use crate::model::Vendor;

pub const RULE: Rule = Rule {
    name: "stale-cdi",
    on_by_default: true,
    condition: "The spec mounts NVIDIA libraries of another version than the loaded driver's.",
    effect: "Warns: generate the CDI file again, or reboot if the libraries are the newer.",
    cost: "None: nothing is changed.",
    decide,
};

fn decide(facts: &Facts) -> Verdict {
    if facts.devices.of(Vendor::Nvidia).next().is_none() {
        return Verdict::none_visible(facts, Vendor::Nvidia);
    }
    let mounted: Vec<_> = facts.spec.mounts.iter().filter_map(|mount| driver_version_in(&mount.source)).collect();
    let Some(first) = mounted.first() else { return Verdict::because("the spec mounts no driver library by version") };
    let Some(driver) = facts.devices.driver(Vendor::Nvidia) else {
        return Verdict::cannot_tell("the driver's version", None);
    };
    if mounted.contains(&driver) {
        return Verdict::because(format!("the mounted libraries are the driver's, {driver}"));
    }
    let fix = match first.parse::<Version>().ok() > driver.parse().ok() {
        true => "the driver was upgraded and its old module is still loaded: reboot the host".into(),
        false => format!("generate the CDI file again: {}", regenerate(facts)),
    };
    Verdict::warning(format!("the spec mounts the libraries of driver {first}, but the host runs {driver}; {fix}"))
}

/// The command that writes the CDI file in force. From toolkit 1.18 a service writes one that outranks `/etc/cdi`.
pub fn regenerate(facts: &Facts) -> &'static str {
    match ["/run/cdi/nvidia.yaml", "/var/run/cdi/nvidia.yaml"]
        .iter()
        .any(|it| facts.host.has_path(it).known().is_some())
    {
        true => "`sudo systemctl restart nvidia-cdi-refresh` writes /var/run/cdi/nvidia.yaml",
        false => "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`",
    }
}

/// The version in the name of a driver's `libcuda` or NVML. A compatibility library is meant to differ.
pub fn driver_version_in(path: &str) -> Option<&str> {
    let (folder, name) = path.rsplit_once('/')?;
    let version = name.strip_prefix("libcuda.so.").or_else(|| name.strip_prefix("libnvidia-ml.so."))?;
    // WSL and Jetson number theirs 1.1.
    let is_drivers =
        version.find('.') == Some(3) && version.len() < 16 && version.bytes().all(|c| c == b'.' || c.is_ascii_digit());
    (is_drivers && !folder.contains("compat")).then_some(version)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    use crate::rules::testing::{Case, nvidia};

    fn warnings(source: &str) -> String {
        let case = Case::new([nvidia(0, 89)]).with(json!({"mounts": [{"source": source}]}));
        let mut facts = case.facts();
        facts.devices.drivers.push((Vendor::Nvidia, "580.95.05".into()));
        decide(&facts).warnings.concat()
    }

    #[test]
    fn the_advice_is_for_the_file_in_force() {
        let refreshed = Case::new([nvidia(0, 89)]).host_file("var/run/cdi/nvidia.yaml", "");
        assert!(regenerate(&refreshed.facts()).contains("restart nvidia-cdi-refresh"));
    }

    #[test]
    fn the_libraries_must_be_the_loaded_drivers() {
        assert!(warnings("/usr/lib64/libcuda.so.580.65.06").contains("cdi generate"));
        assert!(warnings("/usr/lib64/libnvidia-ml.so.580.105.08").contains("reboot"));
        for healthy in ["/lib/libcuda.so.580.95.05", "/wsl/libcuda.so.1.1", "/cuda/compat/libcuda.so.590.44.01"] {
            assert_eq!(warnings(healthy), "");
        }
    }
}
