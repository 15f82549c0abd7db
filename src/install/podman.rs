//! podman: a hook file in a folder of its own, and a drop-in that adds the folder to `hooks_dir`.
//!
//! A shared folder will not do: CRI-O refuses to start beside a `precreate` file, and rootless
//! podman reads no folder that it is not told of.

use std::path::PathBuf;

use super::hooks::{self, Layers, OPERATOR_FOLDER, VENDOR_FOLDER};
use super::plan::{Plan, Request};
use super::site::Site;

const HOOKS_DIR: [&str; 2] = ["engine", "hooks_dir"];

pub fn folder(site: &Site) -> PathBuf {
    site.user_config.clone().unwrap_or("/etc".into()).join("containers")
}

pub fn plan(request: &Request) -> anyhow::Result<Plan> {
    let (site, mut plan) = (request.site, Plan::default());
    let own = folder(site).join("gpuhook-hooks");
    hooks::add_file(&mut plan, request, &own)?;

    let layers = Layers::read(request.files, configuration(site))?;
    let default: &[&str] = if site.is_system() { &[VENDOR_FOLDER, OPERATOR_FOLDER] } else { &[] };
    let (mut folders, own) = (layers.folders(&HOOKS_DIR, default)?, site.root.for_engine(&own));
    folders.retain(|folder| *folder != own);
    folders.push(own);
    layers.set(&mut plan, &folder(site).join("containers.conf.d/zz-gpuhook.conf"), &HOOKS_DIR, folders.into())?;

    if site.is_system() && request.flags.iter().any(|flag| flag == "--state-dir") {
        plan.notes
            .push("Rootless users cannot write this --state-dir; each should run `gpuhook install podman` too.".into());
    }
    Ok(plan)
}

/// The files of containers.conf(5), in the order that podman reads them.
fn configuration(site: &Site) -> Vec<PathBuf> {
    let mut folders = vec![PathBuf::from("/usr/share/containers"), "/etc/containers".into()];
    folders.extend((!site.is_system()).then(|| folder(site)));
    let files = |folder: PathBuf| {
        let drop_ins = site.root.list(folder.join("containers.conf.d")).into_iter();
        let drop_ins = drop_ins.filter(|path| path.extension().is_some_and(|extension| extension == "conf"));
        [folder.join("containers.conf")].into_iter().chain(drop_ins)
    };
    folders.into_iter().flat_map(files).collect()
}
