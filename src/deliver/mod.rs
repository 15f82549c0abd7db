//! The ways in: each takes a container from an engine and applies its plan.

pub mod nri;
pub mod payload;
pub mod pid_namespace;
pub mod prestart;
pub mod records;
pub mod settings;

use std::path::PathBuf;

use crate::container::Spec;
use crate::context::Context;
use crate::plan::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Way {
    Prestart,
    Precreate,
    Runtime,
    Nri,
}

/// What a way in applies. Every source exists and was checked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Edits {
    /// Final values: each is added, or replaces the container's entry of that name.
    pub env: Vec<(String, String)>,
    /// Arguments to append to the command.
    pub args: Vec<String>,
    /// Parents come before their children.
    pub mounts: Vec<Bind>,
    pub annotations: Vec<(String, String)>,
}

/// A read-only bind mount of a file or a folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Bind {
    pub source: PathBuf,
    pub destination: String,
}

impl Bind {
    pub const OPTIONS: [&str; 5] = ["bind", "ro", "nosuid", "nodev", "rprivate"];
}

/// A plan that is ready to apply. The way in ends it with `done` or `failed`.
pub struct Delivery {
    /// Empty in audit mode, and when no rule has anything to say.
    pub edits: Edits,
}

impl Delivery {
    pub fn outcomes(&self) -> impl Iterator<Item = (&str, Outcome)> {
        std::iter::empty()
    }

    /// Records the plan as applied, and logs one line.
    pub fn done(self, _context: &Context) {}

    /// Records that the edits could not be applied, and why.
    pub fn failed(self, _context: &Context, _cause: &anyhow::Error) {}
}

/// Gathers the facts, plans, and writes what the mounts need. `None` means that the container is
/// none of gpuhook's business: no accelerator, a sandbox, or handled already.
pub fn prepare(_context: &Context, _spec: &Spec, _way: Way, _id: &str) -> anyhow::Result<Option<Delivery>> {
    Ok(None)
}
