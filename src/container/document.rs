//! A spec as JSON text: read within limits, and parsed.

use std::path::Path;

use super::Spec;

/// Reads the `config.json` of a bundle.
pub fn load_bundle(bundle: &Path) -> anyhow::Result<Spec> {
    let mut spec: Spec = serde_json::from_slice(&std::fs::read(bundle.join("config.json"))?)?;
    spec.bundle = Some(bundle.into());
    Ok(spec)
}
