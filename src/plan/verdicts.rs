//! What the limit and the rules want for a container, whatever can be delivered. Each runs once.

use super::limit::Policy;
use crate::base::text;
use crate::facts::Facts;
use crate::facts::container::mount_point::MountPoints;
use crate::facts::container::names;
use crate::facts::container::preload_file::PreloadFile;
use crate::rules::{self, Listing, Verdict};

/// Each with its rule's name.
pub struct Verdicts<'a>(pub(super) Vec<(&'a str, Verdict)>);

impl<'a> Verdicts<'a> {
    pub fn of(facts: &'a Facts, listing: Listing) -> Self {
        if reads_ahead(facts) {
            facts.image.read_ahead(&facts.devices);
        }
        // First, so that they survive a volume that stalls.
        let _ = (facts.get::<MountPoints>(), facts.get::<PreloadFile>());
        let (limit, mut verdicts) = (Policy::decide(facts), Vec::new());
        // What is broken may have been meant to hold gpuhook back.
        if facts.config.broken.is_none() {
            verdicts = rules::verdicts(facts, listing);
        }
        limit.enter(facts, &mut verdicts);
        if facts.spec.has_no_engine && !facts.capabilities.is_service {
            warn_of_the_images_name(facts, &mut verdicts);
        }
        if is_wanted(facts) && facts.config.broken.is_none() {
            warn_of_unknown_names(facts, &mut verdicts);
        }
        Self(verdicts)
    }
}

/// Whether gpuhook's workarounds are for this container at all.
pub(super) fn is_wanted(facts: &Facts) -> bool {
    let is_exempt = facts.exemption.as_ref().is_some_and(|exemption| exemption.stops_every_rule());
    !is_exempt && facts.steering.disabled_by("all").is_none()
}

/// No question of a limit's is to wait behind those of the rules, which a volume may stall.
pub fn reads_ahead(facts: &Facts) -> bool {
    is_wanted(facts) && facts.config.broken.is_none() && !facts.config.has_limits()
}

/// A dry run must not promise what a start would not deliver.
fn warn_of_the_images_name(facts: &Facts, verdicts: &mut [(&str, Verdict)]) {
    let needs_it = |name: &str| facts.config.rules.iter().any(|rule| rule.name == name && rule.needs_image_name());
    for (_, verdict) in verdicts.iter_mut().filter(|(name, verdict)| verdict.edits() && needs_it(name)) {
        verdict.warnings.push(format!("neither Docker nor podman is installed here. {}", names::WHERE_KNOWN));
    }
}

/// A mistyped name in a disable list becomes a warning of the rule that was probably meant.
fn warn_of_unknown_names(facts: &Facts, verdicts: &mut [(&str, Verdict)]) {
    let rules: Vec<&str> = verdicts.iter().map(|(rule, _)| *rule).collect();
    for (name, source) in facts.steering.disabled.iter().filter(|(name, _)| !rules.contains(&&**name)).take(8) {
        let nearest = text::nearest(name, rules.iter().copied());
        if let Some((rule, verdict)) = verdicts.iter_mut().find(|(rule, _)| Some(*rule) == nearest) {
            verdict.warnings.push(format!(
                "{source} names \"{}\", which is no rule; did you mean \"{rule}\"?",
                text::excerpt(name)
            ));
        }
    }
}
