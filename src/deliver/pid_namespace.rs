//! The host's PID namespace, for the `process-memory` library to translate PIDs with.

use std::path::PathBuf;

use crate::fact::Fact;
use crate::state::StateDir;

/// Whether this kernel translates PIDs between namespaces.
pub fn translation_works() -> Fact<bool> {
    Fact::Absent
}

/// A mount source that is the host's PID namespace.
pub fn source(state: &StateDir) -> anyhow::Result<PathBuf> {
    Ok(state.join("host-pidns"))
}
