//! Bad input gets a clear error, and no file changes.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::support::oci::Namespace;
use crate::support::{GPUHOOK, Run};
use crate::tree::{CONTAINERD_TOML, DAEMON_JSON, Tree, assert_has};

#[track_caller]
fn refused(tree: &Tree, words: &str, cause: &str) {
    let before = tree.files();
    assert_has(&tree.gpuhook(words).exits(2).stderr, cause);
    assert_eq!(tree.files(), before);
}

#[test]
fn a_file_that_cannot_be_parsed_is_left_alone() {
    for (engine, path, content, cause) in [
        ("docker", DAEMON_JSON, "{\n  \"debug\": true,\n}", "line 3 column 1"),
        ("docker", DAEMON_JSON, "// Docker refuses comments too.\n{}", "line 1 column 1"),
        ("docker", DAEMON_JSON, "[]", "expected a map"),
        ("docker", DAEMON_JSON, r#"{"runtimes": []}"#, "cannot set runtimes.gpuhook"),
        ("docker", DAEMON_JSON, r#"{"default-runtime": 1}"#, "default-runtime must be a string"),
        ("docker", DAEMON_JSON, &format!("{{\"a\": {}", "[".repeat(100_000)), "recursion limit"),
        ("docker", DAEMON_JSON, &" ".repeat(2 << 20), "limit of 1 MiB"),
        ("containerd", CONTAINERD_TOML, "version = 2\n[plugins\n", "line 2"),
        ("containerd", CONTAINERD_TOML, "version = '2'\n", "version must be a number"),
        ("containerd", CONTAINERD_TOML, &format!("a = {}", "[".repeat(100_000)), "cannot parse"),
        ("podman", "etc/containers/containers.conf", "[engine]\nhooks_dir = '/x'\n", "must be a list"),
        ("podman", "etc/containers/containers.conf.d/zzz.conf", "engine.hooks_dir = []\n", "must sort before"),
        ("crio", "etc/crio/crio.conf.d/10-own", "hooks_dir = [\n", "cannot parse"),
    ] {
        let tree = Tree::with(path, content);
        refused(&tree, &format!("install {engine}"), cause);
        refused(&tree, &format!("install {engine}"), &tree.name(path));
    }
}

#[test]
fn a_file_that_broke_after_install_stops_only_its_own_uninstall() {
    let tree = Tree::new();
    tree.ok("install docker");
    tree.ok("install containerd");
    tree.write(CONTAINERD_TOML, "[");
    refused(&tree, "uninstall containerd", "cannot parse");
    assert_has(&tree.gpuhook("uninstall --all").exits(1).stderr, CONTAINERD_TOML);
    assert!(!tree.path(DAEMON_JSON).exists());
}

#[test]
fn a_way_that_the_engine_cannot_take_names_those_it_can() {
    let tree = Tree::new();
    refused(&tree, "install crio --via precreate", "use --via prestart or --via nri");
    refused(&tree, "install docker --via nri", "use --via runtime");
    refused(&tree, "install podman --via runtime", "use --via precreate or --via prestart");
    refused(&tree, "uninstall containerd --via prestart", "use --via nri or --via runtime");
    refused(&tree, "install --all", "belong to uninstall");
    refused(&tree, "uninstall --refresh", "belongs to install");
    refused(&tree, "install lxc", "podman, crio, containerd, docker");
}

#[test]
fn flags_that_would_fail_under_the_engine_are_refused_now() {
    let tree = Tree::new();
    refused(&tree, "--example strix install docker", "strix-halo");
    refused(&tree, "--host /no/such/host install podman", "/no/such/host");
    refused(&tree, "--state-dir /a\nb install containerd", "printable");
}

#[test]
fn a_fifo_or_a_link_out_of_the_root_is_not_touched() {
    let tree = Tree::new();
    fs::create_dir_all(tree.path("etc/docker")).unwrap();
    Command::new("mkfifo").arg(tree.path(DAEMON_JSON)).ok();
    refused(&tree, "install docker", "not a regular file");

    let outside = tree.0.write("outside.json", "{}");
    fs::remove_file(tree.path(DAEMON_JSON)).unwrap();
    symlink(&outside, tree.path(DAEMON_JSON)).unwrap();
    refused(&tree, "install docker", "leads to no file");
    assert_eq!(fs::read_to_string(outside).unwrap(), "{}");
}

#[test]
fn a_registration_that_is_damaged_newer_or_lost_is_not_guessed_at() {
    let (tree, manifest) = (Tree::new(), "usr/local/lib/gpuhook/registrations/docker");
    tree.ok("install docker");
    tree.replace(manifest, "\"version\": 1", "\"version\": 2");
    refused(&tree, "uninstall docker", "has version 2");
    tree.write(manifest, "{");
    refused(&tree, "uninstall docker", "damaged");
    fs::remove_file(tree.path(manifest)).unwrap();
    refused(&tree, "install docker", "gpuhook's own launcher");
}

#[test]
fn a_write_that_fails_takes_back_those_before_it() {
    let (tree, host) = (Tree::with(DAEMON_JSON, "{}"), Namespace::new());
    let before = tree.files();
    host.sh(&format!("mount --bind -o ro {0} {0}", tree.name("etc")));
    let ran = host.command(GPUHOOK).args(["install", "docker", "--root", &tree.name("")]).run().exits(1);
    assert_has(&ran.stderr, "Read-only file system");
    assert_eq!(tree.files(), before);
}

#[test]
fn a_read_only_usr_local_moves_the_binary_to_opt() {
    let (tree, host) = (Tree::with("usr/local/x", ""), Namespace::new());
    host.sh(&format!("mount --bind -o ro {0} {0}", tree.name("usr")));
    host.command(GPUHOOK).args(["install", "docker", "--root", &tree.name("")]).ok();
    assert_has(&tree.read(DAEMON_JSON), &tree.name("opt/gpuhook/bin/docker/gpuhook-runc"));
    tree.ok("uninstall docker");
    assert!(!tree.path("opt").exists());
}
