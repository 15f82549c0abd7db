//! NVIDIA's legacy hook refuses a container whose `NVIDIA_REQUIRE_*` the host does not meet. CDI does not look.

use super::nvidia_hook_mode::{MODE, runs_alone};
use super::{Rule, Verdict};
use crate::base::{Version, text};
use crate::facts::Facts;
use crate::facts::container::request::has_nvidia_runtime;
use crate::model::requirement::{Outcome, Subject, evaluate};
use crate::model::{Arch, Spec, Vendor};

pub const RULE: Rule = Rule {
    name: "nvidia-require",
    on_by_default: true,
    condition: "NVIDIA's legacy hook will test the container's `NVIDIA_REQUIRE_*` variables, or an old image's \
                `CUDA_VERSION`, and a granted GPU does not meet them.",
    effect: "Warns, with the condition and what the host has.",
    cost: "None: nothing is changed.",
    decide,
};

const MOST_VARIABLES: usize = 32;

fn decide(facts: &Facts) -> Verdict {
    let (spec, devices) = (facts.spec, &facts.devices);
    // The values that Go takes for true.
    let is_true = |value: &str| ["1", "t", "T", "true", "TRUE", "True"].contains(&value);
    if spec.variable("NVIDIA_DISABLE_REQUIRE").is_some_and(is_true) {
        return Verdict::because("the container sets NVIDIA_DISABLE_REQUIRE");
    }
    let driver = devices.driver(Vendor::Nvidia);
    for (name, expression) in requirements(spec) {
        for (gpu, details) in devices.all().filter_map(|gpu| Some((gpu, gpu.nvidia()?))) {
            let cuda = details.cuda_version.map(|cuda| format!("{}.{}", cuda / 1000, cuda % 1000 / 10));
            let arch = if let Some(Arch::Sm(sm)) = gpu.arch { Some(format!("{}.{}", sm / 10, sm % 10)) } else { None };
            let subject = Subject { cuda: cuda.as_deref(), driver, arch: arch.as_deref(), brand: details.brand };
            let problem = match evaluate(&expression, subject) {
                Outcome::Met | Outcome::Unknown => continue,
                Outcome::Malformed(term) => format!("has the malformed term {}", text::excerpt(term)),
                Outcome::Unmet(term) => {
                    let [driver, cuda] = [driver, subject.cuda].map(|value| value.unwrap_or("unknown"));
                    format!(
                        "requires {}, which this GPU on driver {driver} (CUDA {cuda}) does not meet",
                        text::excerpt(term)
                    )
                }
            };
            let problem = format!("{} {problem}", text::excerpt(name));
            return match is_tested(facts) {
                true => Verdict::warning(format!(
                    "{problem}, so NVIDIA's hook refuses the start; use a newer driver or an image for an older CUDA, \
                     or set NVIDIA_DISABLE_REQUIRE=1 to try it as it is"
                )),
                false => Verdict::because(problem).and("no hook is seen to test it"),
            };
        }
    }
    Verdict::because("no NVIDIA_REQUIRE_ variable is seen to be unmet")
}

/// Each variable with its expression.
fn requirements(spec: &Spec) -> Vec<(&str, String)> {
    let names = spec.process.env.iter().filter_map(|entry| Some(entry.split_once('=')?.0));
    let names = names.filter(|name| name.starts_with("NVIDIA_REQUIRE_") && !name.starts_with("NVIDIA_REQUIRE_JETPACK"));
    let mut all: Vec<_> =
        names.take(MOST_VARIABLES).filter_map(|name| Some((name, spec.variable(name)?.to_owned()))).collect();
    if spec.variable("NVIDIA_REQUIRE_CUDA").is_none_or(str::is_empty)
        && let Some(cuda) = spec.variable("CUDA_VERSION").and_then(|value| value.parse::<Version>().ok())
    {
        all.push(("CUDA_VERSION", format!("cuda>={}.{}", cuda.major(), cuda.0.get(1).unwrap_or(&0))));
    }
    all
}

/// Under NVIDIA's runtime, `auto` meant the legacy hook before toolkit 1.18.
fn is_tested(facts: &Facts) -> bool {
    let (host, mode) = (facts.host, facts.host.toolkit_setting(MODE).into_known());
    let is_old = || {
        host.toolkit_version()
            .known()
            .and_then(|it| it.parse::<Version>().ok())
            .is_some_and(|it| !it.at_least(&[1, 18]))
    };
    let by_runtime = || match mode.as_deref() {
        Some("legacy" | "csv") => true,
        None | Some("auto") => is_old(),
        Some(_) => false,
    };
    let by_hook = || runs_alone(facts) && mode.as_deref().is_none_or(|mode| ["auto", "legacy"].contains(&mode));
    !facts.devices.requests.is_empty()
        && if has_nvidia_runtime(facts.spec) { by_runtime() } else { by_hook() }
        && host.toolkit_setting("disable-require").known().is_none_or(|value| value != "true")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Details;
    use crate::rules::nvidia_hook_mode::tests::with_hook;
    use crate::rules::testing::{Case, nvidia};

    fn warnings(variables: &[&str], configuration: &str, runtime: &str) -> String {
        let mut gpu = nvidia(0, 89);
        let Details::Nvidia(details) = &mut gpu.details else { unreachable!() };
        (details.brand, details.cuda_version) = (Some(5), Some(12_040));
        let case = variables.iter().fold(Case::new([gpu]).env("NVIDIA_VISIBLE_DEVICES=all"), |case, it| case.env(it));
        let mut case = with_hook(case, configuration);
        (case.spec.runtime, case.spec.all_devices) = (Some(runtime.into()), false);
        case.verdict(&RULE).warnings.concat()
    }

    #[test]
    fn only_the_legacy_hook_tests_the_variables() {
        let newer = "NVIDIA_REQUIRE_CUDA=cuda>=12.8 brand=tesla,driver>=550";
        assert!(warnings(&[newer], "", "runc").starts_with("NVIDIA_REQUIRE_CUDA requires cuda>=12.8, which"));
        assert!(warnings(&["CUDA_VERSION=12.8.1"], "", "runc").starts_with("CUDA_VERSION requires cuda>=12.8,"));
        assert!(warnings(&["NVIDIA_REQUIRE_ARCH=arch~9"], "", "runc").contains("malformed"));
        assert_ne!(warnings(&[newer], "[nvidia-container-runtime]\nmode = 'legacy'", "nvidia"), "");
        for healthy in [
            warnings(&[newer], "", "nvidia"),
            warnings(&[newer], "disable-require = true", "runc"),
            warnings(&[newer, "NVIDIA_DISABLE_REQUIRE=true"], "", "runc"),
            warnings(&[newer, "NVIDIA_REQUIRE_CUDA=cuda>=12.4", "CUDA_VERSION=13.0"], "", "runc"),
            warnings(&["NVIDIA_REQUIRE_JETPACK_HOST_MOUNTS=base-only"], "", "runc"),
        ] {
            assert_eq!(healthy, "");
        }
    }
}
