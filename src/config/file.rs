//! One configuration file.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use toml::de::DeTable;

use super::entry::{Entry, Named, Source};
use super::{Config, SiteRule, site_rule};
use crate::base::{Bytes, text};

const SIZE_LIMIT: Bytes = Bytes::mib(1);
/// The built-in rules of gpuhook 0.1, whose names no site rule can have. Any later name may be in a
/// site's files already, so a site rule of that name takes the built-in one's place.
const RESERVED: &str = "flashinfer-cuda-norm custom-all-reduce vram nccl-p2p process-memory cpu-threads shared-memory \
    device-visibility gpu-code scratch-reclaim tpu-bounds tpu-hugepages";
const KEYS: [&str; 13] = [
    "mode",
    "on_error",
    "skip_namespaces",
    "apply_namespaces",
    "audit_namespaces",
    "enable",
    "disable",
    "driver_root",
    "grow_shm",
    "vram_clamp",
    "vram_shares",
    "container_warnings",
    "rule",
];

/// A file's text. A missing file is an empty one.
pub fn read(path: &Path) -> Result<String, String> {
    let fail = |cause: String| format!("{}: {cause}", path.display());
    let mut bytes = Vec::new();
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    // With nobody writing yet, a pipe would pass for an empty file.
    if file.as_ref().is_ok_and(|file| file.metadata().is_ok_and(|found| found.file_type().is_fifo())) {
        return Err(fail("it is a pipe; save the configuration as a file".into()));
    }
    match file.and_then(|file| file.take(SIZE_LIMIT.0 + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        Err(error) => Err(fail(format!("cannot read the file: {error}"))),
        Ok(size) if size as u64 > SIZE_LIMIT.0 => {
            Err(fail(format!("larger than the limit of {SIZE_LIMIT}; split it into rules.d")))
        }
        Ok(_) => text::decode(&bytes).map(str::to_owned).map_err(fail),
    }
}

/// Whether a file that is broken elsewhere still says `on_error = "fail"`.
pub fn asks_to_fail(text: &str) -> bool {
    let mut lines = text.lines().map(str::trim).take_while(|line| !line.starts_with('['));
    lines.any(|line| {
        line.starts_with("on_error") && Layer::parse("", line).is_ok_and(|layer| layer.fail_on_error == Some(true))
    })
}

/// Whether a broken file may have been meant to hold gpuhook back: it has more than rules and `enable`.
pub fn may_restrain(text: &str) -> bool {
    let mut in_rule = false;
    text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).any(|line| {
        let mut words = line.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty());
        let key = words.next().unwrap_or_default();
        if line.starts_with('[') {
            in_rule = key == "rule";
            return !in_rule;
        }
        // A setting that was added at the file's end lands in its last rule.
        let is_setting = || !site_rule::is_key(key) && KEYS.iter().any(|it| strsim::osa_distance(it, key) <= 1);
        if in_rule { is_setting() } else { key != "enable" }
    })
}

/// `false` turns off what an earlier file has turned on.
fn shm_size(entry: Entry) -> Result<Option<Bytes>, String> {
    const FORMS: &str = "a size above 64 MiB, such as \"8GiB\", or false";
    match entry.value.as_bool() {
        Some(false) => Ok(None),
        _ => entry
            .parsed(FORMS)
            .ok()
            .filter(|&size| size > Bytes::mib(64))
            .map(Some)
            .ok_or_else(|| entry.expected(FORMS)),
    }
}

/// What one file says. A later file's setting replaces an earlier one's; rules and lists of rules add up.
#[derive(Default)]
pub struct Layer {
    audit: Option<bool>,
    fail_on_error: Option<bool>,
    skip_namespaces: Option<Vec<String>>,
    apply_namespaces: Option<Vec<String>>,
    audit_namespaces: Option<Vec<String>>,
    driver_root: Option<PathBuf>,
    grow_shm: Option<Option<Bytes>>,
    vram_clamp: Option<bool>,
    vram_shares: Option<bool>,
    container_warnings: Option<bool>,
    enable: Vec<Named>,
    disable: Vec<Named>,
    pub rules: Vec<SiteRule>,
}

impl Layer {
    pub fn parse(name: &str, text: &str) -> Result<Self, String> {
        let mut layer = Self::default();
        let source = Source::new(name, text);
        let table = DeTable::parse(text).map_err(|error| {
            format!("{}: not valid TOML: {}", source.place(error.span().map_or(0, |span| span.start)), error.message())
        })?;
        for entry in source.entries(table.get_ref()) {
            match entry.key {
                "mode" => layer.audit = Some(entry.choice(&[("apply", false), ("audit", true)])?),
                "on_error" => layer.fail_on_error = Some(entry.choice(&[("continue", false), ("fail", true)])?),
                "skip_namespaces" => layer.skip_namespaces = Some(entry.each(|item| Ok(item.named()?.name))?),
                "apply_namespaces" => layer.apply_namespaces = Some(entry.each(|item| Ok(item.named()?.name))?),
                "audit_namespaces" => layer.audit_namespaces = Some(entry.each(|item| Ok(item.named()?.name))?),
                "enable" => layer.enable = entry.each(|item| item.named())?,
                "disable" => layer.disable = entry.each(|item| item.named())?,
                "driver_root" if !entry.string()?.starts_with('/') => return Err(entry.expected("an absolute path")),
                "driver_root" => layer.driver_root = Some(entry.string()?.into()),
                "grow_shm" => layer.grow_shm = Some(shm_size(entry)?),
                "vram_clamp" => layer.vram_clamp = Some(entry.boolean()?),
                "vram_shares" => layer.vram_shares = Some(entry.boolean()?),
                "container_warnings" => layer.container_warnings = Some(entry.boolean()?),
                "rule" => layer.rules = entry.each(SiteRule::parse)?,
                _ => return Err(entry.unknown_key(&KEYS)),
            }
        }
        Ok(layer)
    }

    /// Adds its rules' names, each with its place, to those that are `taken`, and refuses one that is there.
    pub fn claim(self, taken: &mut BTreeMap<String, String>) -> Result<Self, String> {
        let mut own = BTreeMap::new();
        for rule in &self.rules {
            let earlier = own.insert(rule.name.clone(), rule.place.clone());
            let built_in = RESERVED.split(' ').any(|name| name == rule.name).then_some("a built-in rule");
            if let Some(first) = earlier.as_ref().or(taken.get(&rule.name)).map(String::as_str).or(built_in) {
                return Err(format!("{}: the name \"{}\" is taken ({first}); choose another", rule.place, rule.name));
            }
        }
        taken.extend(own);
        Ok(self)
    }

    /// Refuses a name in `enable` or `disable` that is no rule's, nor stands in a file that was `lost`.
    pub fn naming_only(self, built_in: &[&str], site: &[String], lost: &[&str]) -> Result<Self, String> {
        let is_lost =
            |name| lost.iter().any(|text| text.split(['"', '\'']).any(|it| it.trim().eq_ignore_ascii_case(name)));
        let names = || built_in.iter().copied().chain(site.iter().map(String::as_str));
        let mut named = self.enable.iter().chain(&self.disable);
        let Some(Named { name, place }) = named.find(|it| names().all(|name| name != it.name) && !is_lost(&it.name))
        else {
            return Ok(self);
        };
        let nearest = text::nearest(name, names()).unwrap_or_default();
        Err(format!("{place}: there is no rule \"{}\"; did you mean \"{nearest}\"?", text::excerpt(name)))
    }

    pub fn apply(self, config: &mut Config) {
        config.audit = self.audit.unwrap_or(config.audit);
        config.fail_on_error = self.fail_on_error.unwrap_or(config.fail_on_error);
        config.grow_shm = self.grow_shm.unwrap_or(config.grow_shm);
        config.vram_clamp = self.vram_clamp.unwrap_or(config.vram_clamp);
        config.vram_shares = self.vram_shares.unwrap_or(config.vram_shares);
        config.container_warnings = self.container_warnings.unwrap_or(config.container_warnings);
        config.driver_root = self.driver_root.or(config.driver_root.take());
        for (given, list) in [
            (self.skip_namespaces, &mut config.skip_namespaces),
            (self.apply_namespaces, &mut config.apply_namespaces),
            (self.audit_namespaces, &mut config.audit_namespaces),
        ] {
            if let Some(namespaces) = given {
                *list = namespaces;
            }
        }
        config.enable.extend(self.enable);
        config.disable.extend(self.disable);
        // Only a user's rule can have the name of one that is there: the operator's.
        config.rules.retain(|earlier| self.rules.iter().all(|rule| rule.name != earlier.name));
        config.rules.extend(self.rules);
    }
}
