//! Finds the rules' symptoms in a log, in one pass.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;

use regex_lite::Regex;

use super::lines::Lines;
use super::literals::{self, Texts};
use super::words::Words;
use crate::base::text;
use crate::config::{Config, Harmless};
use crate::rules::{self, KnownIssue};

/// How gpuhook's own warnings begin. They may quote an error that has not happened.
const WARNING: &str = "gpuhook: warning: ";
const MOST_WARNINGS: usize = 16;
/// How much of a line is kept on each side of a match.
const CONTEXT: usize = 120;

#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    /// By its place among the known issues, or among the harmless lines.
    Symptom(usize),
    Harmless(usize),
    Warning,
}

struct Pattern {
    meaning: Meaning,
    source: String,
    /// The search for all patterns looks for the first set.
    words: Vec<Texts>,
    /// Made when a line first has its words.
    regex: OnceCell<Option<Regex>>,
}

impl Pattern {
    fn new(meaning: Meaning, source: &str) -> Self {
        Self { meaning, source: source.into(), words: literals::of(source), regex: OnceCell::new() }
    }

    fn find(&self, line: &str, in_lower_case: &str) -> Option<Range<usize>> {
        if !self.words.iter().skip(1).all(|set| set.iter().any(|word| in_lower_case.contains(word))) {
            return None;
        }
        let compile = || Regex::new(&self.source).inspect_err(|why| log::warn!("a symptom is ignored: {why}")).ok();
        Some(self.regex.get_or_init(compile).as_ref()?.find(line)?.range())
    }
}

/// All that is looked for.
pub struct Symptoms {
    pub(super) issues: Vec<KnownIssue>,
    pub(super) harmless: Vec<Harmless>,
    patterns: Vec<Pattern>,
    /// Each with the pattern that needs it.
    words: Words<usize>,
    /// The patterns that need no word.
    wordless: Vec<usize>,
}

impl Symptoms {
    pub fn new(config: &Config) -> Self {
        let (issues, harmless) = (rules::known_issues(config), rules::harmless(config));
        let pattern = |meaning| move |source: &String| Pattern::new(meaning, source);
        let symptoms =
            issues.iter().zip(0..).flat_map(|(it, at)| it.symptoms().iter().map(pattern(Meaning::Symptom(at))));
        let others = harmless.iter().zip(0..).flat_map(|(it, at)| it.lines.iter().map(pattern(Meaning::Harmless(at))));
        let patterns: Vec<Pattern> = symptoms.chain(others).chain([Pattern::new(Meaning::Warning, WARNING)]).collect();
        let (mut words, mut wordless) = (Vec::new(), Vec::new());
        for (index, pattern) in patterns.iter().enumerate() {
            match pattern.words.first() {
                Some(set) => words.extend(set.iter().map(|word| (word.clone().into(), index))),
                None => wordless.push(index),
            }
        }
        Self { issues, harmless, patterns, words: Words::new(words), wordless }
    }
}

/// A line that a pattern has matched.
#[derive(Clone, Debug)]
pub struct Sighting {
    /// Its number in the log, or none for what the engine says.
    pub number: Option<u64>,
    /// Tells lines apart, and gives their order.
    pub(super) place: u64,
    /// The match with some of the line around it.
    pub line: String,
    pub matched: String,
}

#[derive(Default)]
pub struct Findings {
    /// By the issue's place: the first line for each of its symptoms.
    pub(super) symptoms: BTreeMap<usize, Vec<Sighting>>,
    pub(super) harmless: BTreeMap<usize, Sighting>,
    /// gpuhook's own warnings, each with its rule.
    pub warnings: Vec<(String, String)>,
    pub lines: u64,
}

pub struct Scanner<'a> {
    lines: Lines,
    search: Search<'a>,
}

struct Search<'a> {
    symptoms: &'a Symptoms,
    findings: Findings,
    has_matched: Vec<bool>,
    /// For each pattern, the last line that had one of its words.
    last_tried: Vec<u64>,
    candidates: Vec<usize>,
    place: u64,
}

impl<'a> Scanner<'a> {
    pub fn new(symptoms: &'a Symptoms) -> Self {
        let count = symptoms.patterns.len();
        let (has_matched, last_tried, candidates) = (vec![false; count], vec![0; count], Vec::new());
        let search = Search { symptoms, findings: Findings::default(), has_matched, last_tried, candidates, place: 0 };
        Self { lines: Lines::default(), search }
    }

    /// Any part of the log, such as half a line.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.lines.feed(bytes, &mut |line, number| self.search.look_at(line, Some(number)));
    }

    /// What the engine says, such as its error.
    pub fn add(&mut self, message: &str) {
        Lines::default().feed(format!("{message}\n").as_bytes(), &mut |line, _| self.search.look_at(line, None));
    }

    /// How the container ended, in the words that rules' symptoms look for.
    pub fn add_exit(&mut self, status: Option<i64>, is_oom_killed: bool) {
        if is_oom_killed {
            self.add("gpuhook: the container was killed for lack of memory (OOMKilled)");
        }
        if let Some(status) = status.filter(|status| *status != 0) {
            self.add(&format!("gpuhook: the container exited with status {status}"));
        }
    }

    pub fn finish(mut self) -> Findings {
        let mut lines = self.lines.count;
        self.lines.finish(&mut |line, number| {
            lines = if line.is_empty() { lines } else { number };
            self.search.look_at(line, Some(number));
        });
        Findings { lines, ..self.search.findings }
    }
}

impl Search<'_> {
    fn look_at(&mut self, line: &[u8], number: Option<u64>) {
        let Symptoms { patterns, words, wordless, .. } = self.symptoms;
        self.place += 1;
        self.candidates.clone_from(wordless);
        words.find(line, |index| {
            if std::mem::replace(&mut self.last_tried[index], self.place) != self.place {
                self.candidates.push(index);
            }
        });
        if self.candidates.iter().all(|&index| self.has_matched[index]) {
            return;
        }
        let line = String::from_utf8_lossy(line);
        let may_warn = self.candidates.iter().any(|&index| patterns[index].meaning == Meaning::Warning);
        if may_warn && let Some((_, warning)) = line.split_once(WARNING) {
            let own = |(rule, words): (&str, &str)| (text::shorten(rule, 64).into(), text::shorten(words, 1000).into());
            let is_new =
                |own: &_| self.findings.warnings.len() < MOST_WARNINGS && !self.findings.warnings.contains(own);
            let warning = warning.split_once(": ").map(own).filter(is_new);
            return self.findings.warnings.extend(warning);
        }
        let is_harmless = |index: usize| matches!(patterns[index].meaning, Meaning::Harmless(_));
        let wanted = self.candidates.iter().copied().filter(|&index| is_harmless(index) || !self.has_matched[index]);
        let lower = line.to_ascii_lowercase();
        let mut matches: Vec<_> =
            wanted.filter_map(|index| Some((index, patterns[index].find(&line, &lower)?))).collect();
        if matches.iter().any(|(index, _)| is_harmless(*index)) {
            matches.retain(|(index, _)| is_harmless(*index) && !self.has_matched[*index]);
        }
        for (index, range) in matches {
            self.has_matched[index] = true;
            let matched = text::shorten(&line[range.clone()], 2 * CONTEXT).into();
            let sighting = Sighting { number, place: self.place, line: around(&line, range), matched };
            match patterns[index].meaning {
                Meaning::Symptom(issue) => self.findings.symptoms.entry(issue).or_default().push(sighting),
                Meaning::Harmless(entry) => _ = self.findings.harmless.entry(entry).or_insert(sighting),
                Meaning::Warning => {}
            }
        }
    }
}

fn around(line: &str, matched: Range<usize>) -> String {
    let start = line[..matched.start].char_indices().nth_back(CONTEXT).map_or(0, |(at, _)| at);
    let length = line[start..matched.end].chars().count().min(3 * CONTEXT) + CONTEXT;
    format!("{}{}", if start > 0 { "…" } else { "" }, text::shorten(line[start..].trim(), length))
}
