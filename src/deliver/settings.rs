//! The `settings` file, which tells the preload library what to do in one container.

use crate::plan::Correction;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub variables: Vec<Variable>,
    /// Lines to print once on the container's stderr, at start and never on `exec`.
    pub warnings: Vec<String>,
    pub corrections: Vec<Correction>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Variable {
    /// Set unless the process has it, even empty.
    Default { name: String, value: String },
    /// Added at the end of a colon-separated list, if absent.
    Append { name: String, entry: String },
    /// Always overwritten.
    Output { name: String, value: String },
}

impl Settings {
    pub fn encode(&self) -> Vec<u8> {
        Vec::new()
    }
}
