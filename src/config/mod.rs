//! The operator's configuration: `config.toml`, and `rules.d/*.toml` beside it.

mod arch;
mod entry;
mod file;
mod options;
mod site_rule;

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};

pub use options::Options;
pub use site_rule::{Condition, OnContainer, OnDevice, Presence, Requirement, SiteRule};

use self::entry::Named;
use self::file::Layer;
use crate::base::Bytes;

#[derive(Clone, Debug)]
pub struct Config {
    /// Record every plan, and change nothing.
    pub audit: bool,
    /// Fail the container on a failure of gpuhook's own.
    pub fail_on_error: bool,
    pub skip_namespaces: Vec<String>,
    /// Kubernetes namespaces with a mode of their own.
    apply_namespaces: Vec<String>,
    audit_namespaces: Vec<String>,
    pub driver_root: Option<PathBuf>,
    /// The size to give a default `/dev/shm` that is too small.
    pub grow_shm: Option<Bytes>,
    pub vram_clamp: bool,
    /// Take a scheduler's share of a GPU as its limit.
    pub vram_shares: bool,
    pub container_warnings: bool,
    pub rules: Vec<SiteRule>,
    enable: Vec<Named>,
    disable: Vec<Named>,
    /// Why `config.toml`, or a drop-in that may hold gpuhook back, cannot be used. No container is changed then.
    pub broken: Option<Problem>,
    /// Why files of `rules.d` were dropped.
    pub dropped: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub file: PathBuf,
    /// With the file, the line and the fix.
    pub message: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            audit: false,
            fail_on_error: false,
            skip_namespaces: vec!["kube-system".into(), "gpu-operator".into()],
            apply_namespaces: Vec::new(),
            audit_namespaces: Vec::new(),
            driver_root: None,
            grow_shm: None,
            vram_clamp: false,
            vram_shares: false,
            container_warnings: true,
            rules: Vec::new(),
            enable: Vec::new(),
            disable: Vec::new(),
            broken: None,
            dropped: Vec::new(),
        }
    }
}

impl Config {
    /// Reads each `config.toml` with its `rules.d`, the later over the earlier. Missing files are no
    /// problem: none is needed. `built_in` names the built-in rules.
    pub fn load(paths: &[PathBuf], built_in: &[&str]) -> Self {
        let with_drop_ins = |main: &PathBuf| {
            let folder = main.with_file_name("rules.d");
            let read = |path: &PathBuf| (path.clone(), file::read(path));
            let rest =
                drop_ins(&folder).map_or_else(|why| vec![(folder, Err(why))], |paths| paths.iter().map(read).collect());
            [read(main)].into_iter().chain(rest).collect()
        };
        let groups: Vec<Vec<File>> = paths.iter().map(with_drop_ins).collect();
        let says_nothing = groups.iter().flatten().all(|(_, text)| text.as_ref().is_ok_and(String::is_empty));
        if says_nothing { Self::default() } else { Self::from_files(&groups, built_in) }
    }

    /// Each group is a `config.toml` and then its drop-ins.
    fn from_files(groups: &[Vec<File>], built_in: &[&str]) -> Self {
        let mut parsed = Vec::new();
        for group in groups {
            let mut taken = Default::default();
            for (position, (file, text)) in group.iter().enumerate() {
                let layer =
                    text.clone().and_then(|text| Layer::parse(&file.to_string_lossy(), &text)?.claim(&mut taken));
                parsed.push((file, text.as_deref().ok(), position == 0, layer));
            }
        }

        // A file may name a rule that a later one defines, so names are checked once all are read.
        let site_rules = parsed.iter().filter_map(|(.., layer)| layer.as_ref().ok()).flat_map(|layer| &layer.rules);
        let site: Vec<String> = site_rules.map(|it| it.name.clone()).collect();
        let lost: Vec<&str> = parsed.iter().filter_map(|(_, text, _, layer)| text.filter(|_| layer.is_err())).collect();
        let (mut config, mut asks_to_fail) = (Self::default(), false);
        for (file, text, is_main, layer) in parsed {
            match layer.and_then(|layer| layer.naming_only(built_in, &site, &lost)) {
                Ok(layer) => layer.apply(&mut config),
                Err(message) => {
                    config.reject(
                        Problem { file: file.clone(), message },
                        is_main || text.is_none_or(file::may_restrain),
                    );
                    asks_to_fail |= text.is_some_and(file::asks_to_fail);
                }
            }
        }
        config.fail_on_error |= asks_to_fail;
        config
    }

    /// With the mode of a pod's namespace. A broken file may have said otherwise, so then none leaves audit mode.
    pub fn for_namespace(&self, namespace: Option<&str>) -> Cow<'_, Self> {
        let is_in = |list: &[String]| list.iter().any(|name| Some(&**name) == namespace);
        let applies = is_in(&self.apply_namespaces) && self.problems().next().is_none();
        match is_in(&self.audit_namespaces) || (self.audit && !applies) {
            audit if audit == self.audit => Cow::Borrowed(self),
            audit => Cow::Owned(Self { audit, ..self.clone() }),
        }
    }

    /// Going on without a file that `is_needed` might do what the operator has forbidden.
    fn reject(&mut self, problem: Problem, is_needed: bool) {
        match self.broken {
            None if is_needed => self.broken = Some(problem),
            _ => self.dropped.push(problem),
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.broken.iter().chain(&self.dropped)
    }

    /// Whether the operator may hold a container to a limit on GPU memory.
    pub fn has_limits(&self) -> bool {
        self.vram_shares || self.rules.iter().any(|rule| rule.vram_limit.is_some())
    }

    pub fn disables(&self, rule: &str) -> bool {
        self.disable.iter().any(|named| named.name == rule)
    }

    pub fn enables(&self, rule: &str) -> bool {
        self.enable.iter().any(|named| named.name == rule)
    }

    #[cfg(test)]
    pub fn parse(text: &str, built_in: &[&str]) -> Self {
        Self::from_files(&[vec![("config.toml".into(), Ok(text.into()))]], built_in)
    }
}

/// A file's name, and its text or why that could not be read.
type File = (PathBuf, Result<String, String>);

/// The `.toml` files of a folder, by name. Hidden ones are editors' and Kubernetes's own.
fn drop_ins(folder: &Path) -> Result<Vec<PathBuf>, String> {
    let entries = match std::fs::read_dir(folder) {
        Ok(entries) => entries,
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        Err(error) => return Err(format!("{}: cannot list the folder: {error}", folder.display())),
    };
    let is_drop_in = |name: &str| name.ends_with(".toml") && !name.starts_with('.');
    let mut paths: Vec<_> = entries
        .flatten()
        .filter(|entry| is_drop_in(&entry.file_name().to_string_lossy()))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    Ok(paths)
}

#[cfg(test)]
mod tests;
