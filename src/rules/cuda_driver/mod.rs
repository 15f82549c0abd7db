//! A container needs a `libcuda.so.1` that suits both the host's kernel module and the CUDA that
//! its framework was built for.

use super::library_cure::{self, Folder};
use super::{Rule, Verdict};
use crate::base::text::shown;
use crate::base::{Fact, Version};
use crate::facts::Facts;
use crate::facts::container::driver::Supply;
use crate::facts::image::{First, Libcuda, LibcudaOrigin, Route};
use crate::model::build::{Build, Library};
use crate::model::command::file_name;
use crate::model::fit::Fit;
use crate::model::loader::{LIBRARY_PATH, Links};
use crate::model::software::Software;
use crate::model::{Arch, Vendor};

pub const RULE: Rule = Rule {
    name: "cuda-driver",
    on_by_default: true,
    condition: "The container would load a `libcuda.so.1` that fails on this host (a stub, an older compatibility \
                library, or a newer one on a card without forward compatibility), or would find none. \
                Or the driver is too old for the framework's CUDA, or for PTX that the GPU depends on.",
    effect: "Puts a folder that holds only a driver first: links to the host's, or the image's forward-compatible \
             one where the card and the driver allow it. If none works, warns, with both versions.",
    cost: "`LD_LIBRARY_PATH` gains an entry, or `/etc/ld.so.conf.d` a file.",
    decide,
};

/// Each CUDA version, and the first driver branch that has it.
const BRANCHES: [([u32; 2], u32); 22] = [
    ([11, 0], 450),
    ([11, 1], 455),
    ([11, 2], 460),
    ([11, 3], 465),
    ([11, 4], 470),
    ([11, 5], 495),
    ([11, 6], 510),
    ([11, 7], 515),
    ([11, 8], 520),
    ([12, 0], 525),
    ([12, 1], 530),
    ([12, 2], 535),
    ([12, 3], 545),
    ([12, 4], 550),
    ([12, 5], 555),
    ([12, 6], 560),
    ([12, 7], 565),
    ([12, 8], 570),
    ([12, 9], 575),
    ([13, 0], 580),
    ([13, 1], 590),
    ([13, 2], 595),
];
/// The brands that NVIDIA's compatibility libraries list: all but GeForce and Titan.
const COMPAT_BRANDS: [u32; 10] = [1, 2, 7, 8, 9, 10, 11, 12, 13, 14];
/// What a folder of compatibility libraries or of stubs has of the driver.
const SHADOWED: [&str; 7] = [
    "libcuda.so",
    "libcuda.so.1",
    "libcudadebugger.so.1",
    "libnvidia-ml.so",
    "libnvidia-ml.so.1",
    "libnvidia-nvvm.so.4",
    "libnvidia-ptxjitcompiler.so.1",
];
const VLLM_COMPAT: &str = "VLLM_ENABLE_CUDA_COMPATIBILITY";

struct Host<'a> {
    facts: &'a Facts<'a>,
    /// The driver's version, as it is written and as numbers.
    name: &'a str,
    driver: Version,
    supply: Supply,
    /// False if a command's output decides `LD_LIBRARY_PATH`.
    is_path_known: bool,
}

/// The least CUDA that the driver must have.
struct Need {
    cuda: Version,
    /// What the framework was built with.
    built_with: Version,
    why: String,
}

fn decide(facts: &Facts) -> Verdict {
    let Some(gpu) = facts.devices.of(Vendor::Nvidia).find_map(|gpu| gpu.nvidia()) else {
        return Verdict::none_visible(facts, Vendor::Nvidia);
    };
    let name = facts.devices.driver(Vendor::Nvidia);
    let Some((name, driver)) = name.and_then(|name| Some((name, name.parse().ok()?))) else {
        return Verdict::cannot_tell("the driver's version", facts.devices.why_unknown(Vendor::Nvidia));
    };
    let (image, launch) = (&facts.image, facts.image.launch());
    let is_path_known = launch.main().is_none_or(|it| it.variable(facts.spec, LIBRARY_PATH).why_unknown().is_none());
    let host = Host { facts, name, driver, supply: image.driver_supply(), is_path_known };
    let mut first = image.first_libcuda(&host.driver, false);
    let is_by_number = matches!(&first, Fact::Known(First::Own(own, Route::Toolkit)) if !own.supports(&host.driver));
    if is_by_number && host.toolkit_reads_note() {
        first = image.first_libcuda(&host.driver, true);
    }
    let mut level = gpu.cuda_version.map(|cuda| Version(vec![cuda / 1000, cuda % 1000 / 10]));
    let mut judge = |own: &Libcuda, route: Option<&Route>| match host.fault(own) {
        Some(fault) => host.prefer_hosts(own, route, &fault),
        None => {
            level = if own.version().as_ref() == Some(&host.driver) { level.take() } else { level_of(own) };
            Verdict::because(format!("the container loads the libcuda.so.1 in {}", shown(&own.folder)))
        }
    };
    let verdict = match &first {
        Fact::Known(First::Own(own, route)) => judge(own, Some(route)),
        Fact::Known(First::Beside(own)) => judge(own, None),
        Fact::Known(First::Hosts) => Verdict::because("the container loads the host's libcuda.so.1"),
        unfound => host.without_library(unfound.why_unknown()),
    };
    match (level, need(facts)) {
        (Some(level), Some(need)) if !level.at_least(&need.cuda.0) => host.too_old(verdict, &level, &need),
        (Some(level), Some(need)) => {
            host.check_vllms_switch(verdict.and(format!("its CUDA {level} is enough: {}", need.why)), &need)
        }
        _ => verdict,
    }
}

impl Host<'_> {
    /// Why `cuInit` fails with this library, if it is known to.
    fn fault(&self, own: &Libcuda) -> Option<String> {
        let (version, driver) = match (&own.origin, own.version()) {
            (LibcudaOrigin::Stub, _) => return Some("a stub for linking (error 34)".into()),
            (LibcudaOrigin::Driver(name, _), Some(version)) if version < self.driver => {
                return Some(format!("of driver {name}, older than the host's {} (error 803)", self.name));
            }
            (LibcudaOrigin::Driver(name, _), Some(version)) if version > self.driver => (name, self.name),
            _ => return None,
        };
        if self.card_allows(&own.origin) == Some(false) {
            Some(format!("of driver {version}, and this card has no forward compatibility (error 804)"))
        } else {
            (!own.supports(&self.driver))
                .then(|| format!("of driver {version}, which cannot run on the host's {driver} (error 803)"))
        }
    }

    /// Whether every visible card takes a newer library than its kernel module.
    fn card_allows(&self, library: &LibcudaOrigin) -> Option<bool> {
        let allowed =
            if let LibcudaOrigin::Driver(_, Some(note)) = library { &note.brands[..] } else { &COMPAT_BRANDS };
        let mut gpus = self.facts.devices.of(Vendor::Nvidia);
        gpus.try_fold(true, |all, gpu| Some(all && allowed.contains(&gpu.nvidia()?.brand?)))
    }

    /// The legacy hook never does.
    fn toolkit_reads_note(&self) -> bool {
        let version = || self.facts.host.toolkit_version().into_known()?.parse::<Version>().ok();
        self.supply != Supply::LegacyHook && version().is_some_and(|version| version.at_least(&[1, 20]))
    }

    /// A warning, unless a script may put another library first.
    fn finding(&self, verdict: Verdict, text: String) -> Verdict {
        if self.is_path_known { verdict.finding(self.facts, text) } else { verdict.note(text) }
    }

    /// `route` is `None` for a library that lies beside the host's.
    fn prefer_hosts(&self, own: &Libcuda, route: Option<&Route>, fault: &str) -> Verdict {
        let cause = match route {
            Some(Route::LibraryPath) => LIBRARY_PATH.into(),
            Some(Route::File(file)) => shown(file),
            Some(Route::Toolkit) => "NVIDIA's toolkit".into(),
            _ => "ldconfig".into(),
        };
        let problem = format!("{cause} puts the libcuda.so.1 in {} first, which is {fault}", shown(&own.folder));
        let folders: Vec<Folder> = match &self.supply {
            Supply::Folder(folder) => vec![Folder::Existing(folder.clone())],
            supply => supply.folders().into_iter().map(|folder| Folder::Links(self.links_to(folder))).collect(),
        };
        let verdict = Verdict::because(&problem);
        let advice =
            match library_cure::put_first(self.facts, verdict.clone(), &folders, route.unwrap_or(&Route::Default)) {
                _ if folders.is_empty() => "remove it from the image, and let NVIDIA's toolkit mount the host's".into(),
                Ok(cured) => return cured,
                Err(why) if route == Some(&Route::LibraryPath) => format!("take that folder off the path ({why})"),
                Err(why) => format!("remove it from the image ({why})"),
            };
        match self.facts.image.launch().may_remove(&format!("{}/libcuda.so.1", own.folder)) {
            true => verdict.and("a script may remove it").note(format!("{problem}; {advice}")),
            false => self.finding(verdict, format!("{problem}; {advice}")),
        }
    }

    /// The host's libraries of which an image may have copies, and nothing else of a system's folder.
    fn links_to(&self, folder: &str) -> Links {
        // Without nodes, as under WSL, the files' names do not have the driver's version.
        let is_numbered =
            self.facts.devices.of(Vendor::Nvidia).any(|gpu| gpu.nvidia().is_some_and(|it| it.minor.is_some()));
        Links::new(SHADOWED.map(|name| {
            let stem = &name[..name.find(".so").unwrap_or(0) + 3];
            let file = if is_numbered { format!("{stem}.{}", self.name) } else { name.into() };
            (name.into(), format!("{folder}/{file}"))
        }))
    }

    fn without_library(&self, why_unknown: Option<&str>) -> Verdict {
        let facts = self.facts;
        match &self.supply {
            Supply::Folder(folder) => {
                let problem = format!("the driver is mounted at {folder}, and nothing tells the loader of it");
                let paths = facts.image.driver_libraries(folder);
                let links = Links::new(paths.into_iter().map(|path| (file_name(&path).into(), path)));
                library_cure::make_findable(facts, Verdict::because(&problem), "driver", links, Some(folder))
                    .unwrap_or_else(|why| {
                        self.finding(Verdict::because(&problem), format!("{problem}; add it to {LIBRARY_PATH} ({why})"))
                    })
            }
            Supply::Nothing if why_unknown.is_none() && facts.image.builds(Vendor::Nvidia).known().is_some() => {
                let advice = "the container has the GPU's nodes, but not the driver's libcuda.so.1; \
                              ask for the GPU through NVIDIA's toolkit (--gpus all, or --device nvidia.com/gpu=all)";
                self.finding(Verdict::default(), advice.into())
            }
            _ => Verdict::cannot_tell("which libcuda.so.1 the container loads", why_unknown),
        }
    }

    fn too_old(&self, verdict: Verdict, level: &Version, need: &Need) -> Verdict {
        let (facts, why) = (self.facts, &need.why);
        let problem = format!("{why}, but driver {} has CUDA {level}", self.name);
        let is_enough = |compat: &Libcuda| {
            compat.supports(&self.driver) && level_of(compat).is_some_and(|level| level.at_least(&need.cuda.0))
        };
        let allowed = match facts.image.compat_libcuda(&need.built_with) {
            Fact::Known(compat) if is_enough(&compat) => match self.card_allows(&compat.origin) {
                Some(true) if takes_compat(facts) => {
                    return verdict.and(problem).and("the image turns forward compatibility on itself");
                }
                Some(true) => {
                    let reason = format!("{problem}; this card can use the image's forward-compatible library");
                    let advice =
                        |why| format!("{reason}: put {} first in {LIBRARY_PATH} ({why})", shown(&compat.folder));
                    let folder = [Folder::Existing(compat.folder.clone())];
                    return library_cure::put_first(facts, Verdict::because(&reason), &folder, &self.route_of_hosts())
                        .unwrap_or_else(|why| self.finding(Verdict::because(&reason), advice(why)));
                }
                allowed => allowed,
            },
            // The files are out of sight, or a script may put a library from anywhere first.
            other if other.why_unknown().is_some() || !self.is_path_known => {
                self.card_allows(&LibcudaOrigin::Other).filter(|allowed| !allowed)
            }
            _ => Some(false),
        };
        let branch = BRANCHES.iter().find(|(cuda, _)| Version(cuda.to_vec()).at_least(&need.cuda.0));
        let newer = branch.map_or("a newer one".into(), |(_, branch)| format!("{branch} or later"));
        let advice =
            format!("{problem}; update the driver to {newer}, or use an image built for CUDA {level} or older");
        match allowed {
            Some(_) => verdict.finding(facts, advice),
            None => verdict.note(format!("{advice}, unless forward compatibility is in use")),
        }
    }

    /// The host's library is on the path only where the whole driver is mounted, or a system's folder is listed.
    fn route_of_hosts(&self) -> Route {
        let path = self.facts.variable(LIBRARY_PATH).into_known().unwrap_or_default();
        let is_listed = path.split(':').any(|folder| self.supply.folders().contains(&folder.trim_end_matches('/')));
        if is_listed || !self.is_path_known { Route::LibraryPath } else { Route::Toolkit }
    }

    /// vLLM's switch puts the compatibility library first, whether it works or not.
    fn check_vllms_switch(&self, verdict: Verdict, need: &Need) -> Verdict {
        let compat = vllm_takes_compat(self.facts).then(|| self.facts.image.compat_libcuda(&need.built_with));
        match compat.and_then(|compat| self.fault(compat.known()?)) {
            Some(fault) => verdict
                .warn(format!("{VLLM_COMPAT} loads a libcuda.so.1 {fault}; this driver does not need it, so unset it")),
            None => verdict,
        }
    }
}

/// NGC's images try their library in the entrypoint and in every bash, and vLLM does with its switch.
fn takes_compat(facts: &Facts) -> bool {
    (facts.spec.variable("_CUDA_COMPAT_PATH").is_some() && facts.image.launch().runs_shell) || vllm_takes_compat(facts)
}

fn vllm_takes_compat(facts: &Facts) -> bool {
    facts.variable(VLLM_COMPAT).into_known().is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
        && facts.image.shows(Software::Vllm).possibly()
}

/// The CUDA version that a library of the image has.
fn level_of(library: &Libcuda) -> Option<Version> {
    if let LibcudaOrigin::Driver(_, Some(note)) = &library.origin {
        return note.cuda.parse().ok();
    }
    let branch = library.version()?.major();
    BRANCHES.iter().rfind(|(_, first)| *first <= branch).map(|(cuda, _)| Version(cuda.to_vec()))
}

/// What the least demanding of the image's frameworks needs. Within a major version, any driver
/// runs compiled kernels. PTX needs a driver as new as its compiler.
fn need(facts: &Facts) -> Option<Need> {
    let of_major = |built_with: Version, why| Need { cuda: Version(vec![built_with.major()]), built_with, why };
    let by_variable = || {
        let cuda = Version(facts.spec.variable("CUDA_VERSION")?.parse::<Version>().ok()?.0.get(..2)?.to_vec());
        Some(of_major(cuda.clone(), format!("the image's CUDA_VERSION is {cuda}")))
    };
    let of_build = |build: &Build| {
        let by_ptx = fits(facts, build).find_map(|(fit, library, arch)| {
            let cuda = library.code.ptx_toolkit().filter(|_| matches!(fit, Fit::Jit(_)))?;
            let why = format!("{} has only PTX for {arch}, from CUDA {cuda}", build.name);
            Some(Need { cuda: cuda.clone(), built_with: cuda, why })
        });
        let by_version = || {
            build.cuda.clone().map(|cuda| of_major(cuda.clone(), format!("{} is built for CUDA {cuda}", build.name)))
        };
        by_ptx.or_else(by_version).or_else(by_variable)
    };
    match facts.image.builds(Vendor::Nvidia) {
        Fact::Known(builds) => {
            let runs = |build: &&Build| fits(facts, build).all(|(fit, ..)| fit.runs());
            let usable = builds.iter().filter(|build| runs(build) || !builds.iter().any(|other| runs(&other)));
            usable.map(of_build).collect::<Option<Vec<_>>>()?.into_iter().min_by(|a, b| a.cuda.cmp(&b.cuda))
        }
        Fact::Unknown(_) if facts.image.is_in_sight() => None,
        _ => by_variable(),
    }
}

fn fits<'a>(facts: &'a Facts, build: &'a Build) -> impl Iterator<Item = (Fit, &'a Library, &'a Arch)> {
    let architectures = facts.devices.of(Vendor::Nvidia).filter_map(|gpu| gpu.arch.as_ref());
    architectures.filter_map(|arch| build.fit(arch).map(|(fit, library)| (fit, library, arch)))
}

#[cfg(test)]
mod tests;
