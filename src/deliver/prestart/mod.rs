//! `hook prestart`: mounts the payload into a container that the runtime has already created.

use crate::context::Context;

/// Serves the container that `state`, the runtime's JSON from stdin, names.
pub fn run(_context: &Context, _state: &[u8]) -> anyhow::Result<()> {
    Ok(())
}
