//! Hook files and `hooks_dir`, for podman and CRI-O.

use std::process::Command;

use serde_json::json;

use crate::support::Run;
use crate::tree::{BINARY, Tree, assert_has};

const OWN: &str = "etc/containers/gpuhook-hooks";
const SHARED: &str = "etc/containers/oci/hooks.d";
const PODMAN: &str = "etc/containers/containers.conf.d/zz-gpuhook.conf";
const CRIO: &str = "etc/crio/crio.conf.d/zz-gpuhook.conf";

#[test]
fn podman_keeps_its_default_folder_and_precreate_stays_out_of_the_shared_ones() {
    let tree = Tree::new();
    tree.ok("--example strix-halo install podman");
    tree.ok("install crio");
    let folders = json!(["/usr/share/containers/oci/hooks.d", tree.name(OWN)]);
    assert_eq!(tree.parse(PODMAN)["engine"]["hooks_dir"], folders);
    let file = tree.parse(&format!("{OWN}/gpuhook.json"));
    let args = ["gpuhook", "--example", "strix-halo", "hook", "precreate"];
    assert_eq!(file["hook"], json!({"path": tree.name(BINARY), "args": args}));
    assert_eq!(file["stages"], json!(["precreate"]));
    assert_eq!(tree.parse(&format!("{SHARED}/gpuhook.json"))["stages"], json!(["prestart"]));
}

#[test]
fn the_copy_and_the_launchers_get_the_selinux_label_of_programs() {
    const LABEL: &[u8] = b"system_u:object_r:bin_t:s0\0";
    let tree = Tree::with("usr/bin/true", "");
    rustix::fs::setxattr(tree.path("usr/bin"), "security.selinux", LABEL, rustix::fs::XattrFlags::empty()).unwrap();
    tree.ok("install podman");
    tree.ok("install docker");
    for program in [BINARY, "usr/local/lib/gpuhook/bin/docker/gpuhook-runc"] {
        let mut label = [0; 64];
        let size = rustix::fs::getxattr(tree.path(program), "security.selinux", &mut label).unwrap();
        assert_eq!(&label[..size], LABEL, "{program}");
    }
}

#[test]
fn programs_take_no_acl_from_the_folder_whose_label_they_get() {
    const NAME: &str = "system.posix_acl_access";
    // Each entry has a tag, rights and an id. The second shuts out user 1000.
    let entries = [(1, 7, u32::MAX), (2, 0, 1000), (4, 5, u32::MAX), (0x10, 5, u32::MAX), (0x20, 5, u32::MAX)];
    let words = [2].into_iter().chain(entries.into_iter().flat_map(|(tag, rights, id)| [tag | rights << 16, id]));
    let (tree, acl) = (Tree::with("usr/bin/true", ""), Vec::from_iter(words.flat_map(u32::to_le_bytes)));
    rustix::fs::setxattr(tree.path("usr/bin"), NAME, &acl, rustix::fs::XattrFlags::empty()).unwrap();
    tree.ok("install podman");
    assert_eq!(rustix::fs::getxattr(tree.path(BINARY), NAME, &mut [0; 64]), Err(rustix::io::Errno::NODATA));
}

#[test]
fn podman_keeps_the_folders_that_its_files_set() {
    let tree = Tree::with("usr/share/containers/containers.conf", "engine.hooks_dir = ['/overridden']");
    tree.write("etc/containers/containers.conf", "engine.hooks_dir = ['/a']");
    tree.write("etc/containers/containers.conf.d/50.conf", "engine.hooks_dir = ['/b', {append = true}]");
    tree.write("etc/containers/containers.conf.d/60.conf.off", "not read");
    tree.ok("install podman --via prestart");
    assert_eq!(tree.parse(PODMAN)["engine"]["hooks_dir"], json!(["/a", "/b", tree.name(OWN)]));
}

#[test]
fn from_podman_6_the_drop_in_appends_and_doctor_follows_the_new_order() {
    let tree = Tree::with("etc/containers/containers.conf", "engine.hooks_dir = ['/a']");
    tree.write("a/other.json", "{}");
    tree.write("b/other.json", "{}");
    tree.write("etc/containers/containers.rootful.conf.d/50.conf", "engine.hooks_dir = ['/b']");
    let under_podman = |version: &str, words: &str| {
        let script = format!("#!/bin/sh\necho podman version {version}\n");
        Command::new("install").args(["-D", "/dev/stdin"]).arg(tree.0.path("bin/podman")).feed(script).exits(0);
        let mut gpuhook = tree.command();
        gpuhook.env("PATH", format!("{}:/usr/bin:/bin", tree.0.path("bin").display()));
        gpuhook.args(words.split(' ')).arg("--root").arg(tree.path("")).run()
    };
    under_podman("5.8.2", "install podman").exits(0);
    assert_eq!(tree.parse(PODMAN)["engine"]["hooks_dir"], json!(["/a", tree.name(OWN)]));
    let report = under_podman("6.0.0-dev", "--example gb10 doctor").exits(1).stdout;
    ["turns off the hook /b/other.json", "wakes the hook /a/other.json"].iter().for_each(|it| assert_has(&report, it));

    under_podman("6.0.0-dev", "install podman").exits(0);
    assert_eq!(tree.parse(PODMAN)["engine"]["hooks_dir"], json!([tree.name(OWN), {"append": true}]));
    under_podman("6.0.0-dev", "--example gb10 doctor").exits(0);
}

#[test]
fn crio_gets_a_drop_in_only_for_what_it_lacks() {
    let tree = Tree::with("bin/sh", "");
    tree.ok("install crio");
    let folders = json!(["/usr/share/containers/oci/hooks.d", format!("/{SHARED}")]);
    assert_eq!(tree.parse(CRIO), json!({"crio": {"runtime": {"hooks_dir": folders}}}));
    tree.write("etc/crio/crio.conf.d/00-default", format!("crio.runtime.hooks_dir = ['/{SHARED}/']"));
    tree.ok("install crio");
    assert!(!tree.path(CRIO).exists());
    tree.ok("install crio --via nri");
    assert_eq!(tree.parse(CRIO), json!({"crio": {"nri": {"enable_nri": true}}}));
    assert!(!tree.path(SHARED).exists());
}

#[test]
fn crio_wakes_no_dormant_hook() {
    let tree = Tree::with("bin/sh", "");
    tree.ok("install crio");
    tree.write(&format!("{SHARED}/dormant.json"), "{}");
    assert_has(
        &tree.gpuhook("--example gb10 doctor").exits(1).stdout,
        &format!("wakes the hook /{SHARED}/dormant.json"),
    );
    assert_has(&tree.ok("install --refresh"), "wakes the hook");

    tree.ok("install crio");
    let folders = json!(["/usr/share/containers/oci/hooks.d", "/etc/crio/gpuhook-hooks"]);
    assert_eq!(tree.parse(CRIO)["crio"]["runtime"]["hooks_dir"], folders);
    assert_eq!(tree.parse("etc/crio/gpuhook-hooks/gpuhook.json")["stages"], json!(["prestart"]));
    assert!(!tree.path(SHARED).join("gpuhook.json").exists());
    tree.ok("--example gb10 doctor");
}

#[test]
fn a_hook_file_of_the_users_comes_back_and_changes_to_ours_are_kept() {
    let path = format!("{SHARED}/gpuhook.json");
    let tree = Tree::with(&path, "by hand");
    tree.ok("install crio");
    tree.replace(&path, "\"always\"", "\"hasBindMounts\"");
    tree.write(CRIO, tree.read(CRIO) + "log_level = 'debug'\n");
    let saved = "etc/crio/etc-containers-oci-hooks.d-gpuhook.json.gpuhook-saved";
    assert_has(&tree.ok("uninstall crio"), saved);
    assert_eq!(tree.read(&path), "by hand");
    assert_has(&tree.read(saved), "hasBindMounts");
    assert_eq!(tree.parse(CRIO), json!({"crio": {"runtime": {"log_level": "debug"}}}));
}

#[test]
fn a_spec_that_still_names_the_hook_passes_through_after_uninstall() {
    let tree = Tree::new();
    for words in ["install podman", "install docker", "uninstall podman", "uninstall docker"] {
        tree.ok(words);
    }
    let hook = |stage| Command::new(tree.path(BINARY)).args(["--example", "x", "hook", stage]).feed("{ }").exits(0);
    assert_eq!(hook("precreate").stdout, "{ }");
    assert_eq!(hook("prestart").stdout, "");
}

#[test]
fn files_whose_manifest_was_lost_are_taken_over_by_the_next_install() {
    let tree = Tree::new();
    tree.ok("install podman");
    std::fs::remove_file(tree.path("usr/local/lib/gpuhook/registrations/podman")).unwrap();
    tree.ok("install podman");
    tree.ok("uninstall podman");
    assert!(!tree.path(PODMAN).exists() && !tree.path(OWN).join("gpuhook.json").exists());
}
