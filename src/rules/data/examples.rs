//! `gpuhook rules --test`: runs the examples that rules carry.

use std::collections::BTreeSet;

use regex_lite::Regex;

use super::named::FACTS;
use super::truth::{self, FactSource};
use super::verdict::{Author, matching, verdict};
use crate::config::rule::fact::{NamedFact, Scope, Shape, Value, ValueType};
use crate::config::rule::{Example, Results};
use crate::config::{DataRule, Harmless};
use crate::model::Edit;

/// Keeps what goes wrong, each with its file and line.
#[derive(Default)]
pub struct Tester {
    harmless: Vec<Regex>,
    names: BTreeSet<String>,
    pub examples: usize,
    pub failures: Vec<String>,
}

/// Each expression, or why it is none.
pub fn compile(expressions: &[String], place: &str) -> Result<Vec<Regex>, String> {
    let one = |expression: &String| match Regex::new(expression) {
        Ok(compiled) if compiled.is_match("") => Err(format!("{place}: '{expression}' matches every line")),
        compiled => compiled.map_err(|why| format!("{place}: '{expression}' is not a regular expression: {why}")),
    };
    expressions.iter().map(one).collect()
}

impl Tester {
    /// No failing example's log may have such a line.
    pub fn heed(&mut self, harmless: &Harmless) {
        self.harmless.extend(compile(&harmless.lines, &harmless.place).unwrap_or_default());
    }

    pub fn test_harmless(&mut self, harmless: &Harmless, author: Author) {
        let Harmless { place, lines, reason, sources, log } = harmless;
        if author == Author::Catalog && (reason.is_empty() || sources.is_empty() || log.is_empty()) {
            self.failures.push(format!("{place}: a built-in `harmless` needs `reason`, `sources` and `log`"));
        }
        self.examples += log.len();
        match compile(lines, place) {
            Ok(lines) => self.failures.extend(
                log.iter()
                    .filter(|it| !is_matched(&lines, it))
                    .map(|it| format!("{place}: no expression matches: {it}")),
            ),
            Err(why) => self.failures.push(why),
        }
    }

    /// `in_rust` names the rules that are code.
    pub fn test(&mut self, rule: &DataRule, author: Author, in_rust: &[&str]) {
        let mut faults = Vec::new();
        if author == Author::Catalog {
            faults.extend(lacks(rule).map(|lack| (&rule.place, lack)));
            if !self.names.insert(rule.name.clone()) || (!rule.in_rust && in_rust.contains(&&*rule.name)) {
                faults
                    .push((&rule.place, "its name is taken; to describe a rule in Rust, add `in_rust = true`".into()));
            }
        }
        if rule.in_rust && !in_rust.contains(&&*rule.name) {
            faults.push((&rule.place, "no rule in Rust has this name".into()));
        }
        match compile(&rule.symptoms, &rule.place) {
            Ok(symptoms) => {
                faults.extend(
                    rule.failing.iter().filter_map(|it| Some((&it.place, self.failing(rule, &symptoms, it).err()?))),
                );
                faults.extend(
                    rule.healthy.iter().filter_map(|it| Some((&it.place, self.healthy(rule, &symptoms, it).err()?))),
                );
            }
            Err(why) => self.failures.push(why),
        }
        self.examples += rule.failing.len() + rule.healthy.len();
        self.failures.extend(faults.into_iter().map(|(place, fault)| format!("{place}: {}: {fault}", rule.name)));
    }

    fn failing(&self, rule: &DataRule, symptoms: &[Regex], example: &Example) -> Result<(), String> {
        for line in &example.log {
            if !is_matched(symptoms, line) {
                return Err(format!("no symptom matches the failing example's line: {line}"));
            } else if is_matched(&self.harmless, line) {
                return Err(format!("the failing example's line is listed as harmless: {line}"));
            }
        }
        if !example.has_facts() && !example.log.is_empty() {
            return Ok(());
        }
        let facts = Given::new(example);
        let found = matching(rule, &facts)
            .map_err(|miss| format!("in the failing example, {}", miss.verdict(&facts, Author::Catalog).reason))?;
        if found.is_settled() {
            return Err("the failing example has the rule's variables already".into());
        }
        let said = [false, true].map(|is_enabled| verdict(rule, &facts, Author::Catalog, is_enabled));
        let edits = said[1].edits.iter().filter_map(|edit| match edit {
            Edit::Variable(variable) => Some(format!("{}={}", variable.name, variable.value)),
            other => other.argument().map(Into::into),
        });
        let advice = said.iter().flat_map(|it| it.warnings.iter().chain(&it.notes)).cloned();
        let outcome = edits.chain(advice).chain(found.reason()).chain(found.fix()).collect::<Vec<_>>().join(" ");
        match &example.gives {
            Some(wanted) if !outcome.contains(wanted) => Err(format!("it gives no \"{wanted}\", but: {outcome}")),
            _ if outcome.contains("(unknown)") => Err(format!("the example lacks a fact that braces name: {outcome}")),
            _ => Ok(()),
        }
    }

    fn healthy(&self, rule: &DataRule, symptoms: &[Regex], twin: &Example) -> Result<(), String> {
        if let Some(line) = twin.log.iter().find(|line| is_matched(symptoms, line) && !is_matched(&self.harmless, line))
        {
            return Err(format!("a symptom matches the healthy twin's line: {line}"));
        }
        if !twin.has_facts() {
            return if twin.log.is_empty() { Err("the healthy twin differs in nothing".into()) } else { Ok(()) };
        }
        let failing = rule.failing.iter().find(|example| example.has_facts());
        let whole = failing.map_or_else(|| twin.clone(), |failing| twin.over(failing));
        let facts = Given::new(&whole);
        match matching(rule, &facts) {
            Ok(found) if found.is_settled() => Ok(()),
            Ok(_) => Err("the conditions hold for the healthy twin".into()),
            Err(miss) if miss.is_unknown => {
                Err(format!("for the healthy twin, {}", miss.verdict(&facts, Author::Catalog).reason))
            }
            Err(_) => Ok(()),
        }
    }
}

fn is_matched(expressions: &[Regex], line: &str) -> bool {
    expressions.iter().any(|expression| expression.is_match(line))
}

/// What a built-in rule must have, and this one does not.
fn lacks(rule: &DataRule) -> impl Iterator<Item = String> {
    let has_conditions = !rule.when.0.is_empty() || !rule.cases.is_empty();
    let any = |examples: &[Example], has: fn(&Example) -> bool| examples.iter().any(has);
    let changes = rule.all_results().any(Results::changes);
    let needs = [
        (rule.sources.is_empty() || !rule.sources.iter().all(|it| it.starts_with("http")), "`sources`, as URLs"),
        (rule.failing.is_empty(), "a `failing` example"),
        (rule.healthy.is_empty(), "a `healthy` twin"),
        (rule.acts() && !has_conditions, "conditions"),
        (has_conditions && !any(&rule.failing, Example::has_facts), "a `failing` example with facts"),
        (has_conditions && !any(&rule.healthy, Example::has_facts), "a `healthy` twin with facts"),
        (!rule.symptoms.is_empty() && !any(&rule.failing, |it| !it.log.is_empty()), "a `log` in a failing example"),
        (rule.results.reason.is_none(), "a `reason`"),
        (rule.results.fix.is_none() && !changes, "a `fix`"),
        (changes && rule.cost.is_none(), "a `cost`"),
        (rule.vram_limit.is_some(), "to leave `vram_limit` to the operator"),
        (rule.in_rust && rule.acts(), "to leave its results to its code"),
    ];
    let mut typos = Vec::new();
    for text in rule.all_results().flat_map(Results::texts) {
        truth::replace_braces(text, |label, _| {
            let is_word = label.starts_with(|c: char| c.is_ascii_lowercase()) && !label.contains([' ', ',', '=', ':']);
            typos.extend(
                (is_word && truth::named(label, FACTS).is_none()).then(|| format!("{{{label}}} names no fact")),
            );
            None
        });
    }
    needs.into_iter().filter(|(is_lacking, _)| *is_lacking).map(|(_, what)| format!("it needs {what}")).chain(typos)
}

/// The facts that an example gives.
pub struct Given<'e> {
    example: &'e Example,
    gpus: usize,
}

impl<'e> Given<'e> {
    pub fn new(example: &'e Example) -> Self {
        const MOST_GPUS: usize = 1024;
        let gpus = match example.values.get(&("devices", String::new())) {
            Some(Value::Number(count)) => (*count as usize).min(MOST_GPUS),
            _ => example.gpus.as_ref().map_or(1, Vec::len),
        };
        Self { example, gpus }
    }

    fn get(&self, name: &'static str, key: &str, gpu: usize) -> Option<&Value> {
        let name = (name, key.to_owned());
        let own = self.example.gpus.as_ref().and_then(|gpus| gpus.get(gpu).or(gpus.last())?.get(&name));
        own.or_else(|| self.example.values.get(&name))
    }

    /// What follows from a GPU's architecture.
    fn implied(&self, name: &str, gpu: usize) -> Option<Value> {
        let Value::Text(arch) = self.get("arch", "", gpu)? else { return None };
        let sm = arch.strip_prefix("sm_").and_then(|number| number.parse::<u32>().ok());
        match name {
            "vendor" if sm.is_some() => Some("nvidia".into()),
            "vendor" => Some(if arch.starts_with("gfx") { "amd" } else { "google" }.into()),
            "compute_capability" => Some(sm.map(|sm| format!("{}.{}", sm / 10, sm % 10)).into()),
            _ => None,
        }
    }
}

impl FactSource for Given<'_> {
    fn candidates(&self) -> usize {
        self.gpus
    }

    fn value(&self, fact: &'static NamedFact, key: &str, gpu: usize) -> Value {
        let implied = || self.implied(fact.name, gpu).filter(|_| fact.scope == Scope::Gpu);
        self.get(fact.name, key, gpu).cloned().or_else(implied).unwrap_or_else(|| {
            match fact.value_type == ValueType::Flag || fact.shape != Shape::One {
                true => Value::Absent,
                false => Value::Unknown("the example does not give it".into()),
            }
        })
    }
}
