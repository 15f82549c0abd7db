//! Registers gpuhook with an engine, and takes the registration back.
//!
//! Both start by undoing the last registration in memory, so one path serves a first install, a
//! repeat, a change of way or flags, and an uninstall. Nothing is written until all is planned.

mod changes;
mod containerd;
mod content;
mod crio;
mod docker;
mod dockerd;
mod document;
mod engine;
mod files;
mod hooks;
mod launcher;
mod manifest;
mod plan;
mod podman;
mod root;
pub mod running;
mod service;
mod site;
mod transition;

use std::fs;

use anyhow::Context as _;
pub use changes::{Change, Changes, Role};
pub use containerd::serves_no_pods;
pub use content::Content;
pub use dockerd::Dockerd;
pub use engine::{Engine, way_name};
pub use hooks::{OPERATOR_FOLDER, VENDOR_FOLDER};
pub use launcher::{quote, quote_path};
pub use manifest::{Manifest, Registered};
pub use root::Root;
pub use service::UNIT;
pub use site::Site;
pub use transition::{Outcome, Transition};

/// The running binary, as its stable copy should be.
pub fn own_binary() -> anyhow::Result<Content> {
    Ok(Content::new(fs::read("/proc/self/exe").context("cannot read gpuhook's own binary")?, 0o755))
}

/// Brings the stable copy up to date, if an engine runs it. No engine's file is touched.
pub fn refresh(site: &Site) -> anyhow::Result<Outcome> {
    let mut changes = Changes::new(site.root.clone());
    for engine in Engine::ALL {
        let registered = Manifest::load(site, engine)?.and_then(|manifest| manifest.registered);
        if registered.is_some_and(|registered| registered.binary == site.copy()) {
            changes.set(&site.copy(), Role::Binary, Some(own_binary()?));
        }
    }
    Ok(Outcome { list: changes.list()?, changes, notes: Vec::new(), restart: None })
}
