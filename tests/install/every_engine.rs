//! What holds for every engine and way in.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::process::Command;

use crate::support::{GPUHOOK, Run, source};
use crate::tree::{BINARY, CONTAINERD_TOML, DAEMON_JSON, Tree, assert_has};

const WAYS: [(&str, &str); 7] = [
    ("podman", "precreate"),
    ("podman", "prestart"),
    ("crio", "prestart"),
    ("crio", "nri"),
    ("containerd", "nri"),
    ("containerd", "runtime"),
    ("docker", "runtime"),
];

fn configured() -> Tree {
    let tree = Tree::with(DAEMON_JSON, "{\n\t\"mtu\": 1.4e3,\n\t\"debug\" : true\n}");
    tree.write(CONTAINERD_TOML, "# Ours.\nversion = 2 # two\n\n[debug]\n    level = 'info'\n#uid = 0");
    tree.write("etc/containers/containers.conf", "[engine]\nhooks_dir = ['/srv/hooks']\n");
    tree.write("etc/crio/crio.conf", "[crio.runtime]\nlog_level = 'info'\n");
    tree
}

#[test]
fn a_second_install_changes_nothing_and_uninstall_restores_the_original_bytes() {
    for (engine, way) in WAYS {
        for tree in [configured(), Tree::new()] {
            let (original, install) = (tree.files(), format!("--example strix-halo install {engine} --via {way}"));
            tree.ok(&install);
            let installed = tree.files();
            assert_ne!(installed, original);
            assert_has(&tree.ok(&install), "nothing changed");
            assert_eq!(tree.files(), installed, "{install}");

            tree.ok(&format!("uninstall {engine}"));
            let mut left = tree.files();
            left.retain(|path, _| !path.starts_with("usr"));
            assert_eq!(left, original, "{install}");
            assert_has(&tree.ok(&format!("uninstall {engine}")), "nothing changed");
            tree.ok(&format!("uninstall {engine} --purge"));
            assert_eq!(tree.files(), original, "{install}");
        }
    }
}

#[test]
fn a_dry_run_prints_a_diff_and_writes_nothing() {
    for (engine, way) in WAYS {
        let tree = configured();
        let original = tree.files();
        let diff = tree.ok(&format!("install {engine} --via {way} --dry-run"));
        assert_has(&diff, &format!("+++ {}", tree.name("etc")));
        assert!(diff.lines().any(|line| line.starts_with('+') && line.contains("lib/gpuhook/bin/")), "{diff}");
        assert_eq!(tree.files(), original);
    }
    let tree = configured();
    tree.ok("install docker");
    let installed = tree.files();
    assert_has(&tree.ok("uninstall docker --dry-run"), "-\t\"default-runtime\": \"gpuhook\"");
    assert_eq!(tree.files(), installed);
}

#[test]
fn each_engine_has_its_default_way_and_restart_command() {
    let tree = Tree::new();
    for (engine, way, restart) in [
        ("crio", "prestart", "systemctl restart crio"),
        ("containerd", "nri", "systemctl restart containerd gpuhook-nri.service"),
        ("docker", "runtime", "systemctl restart docker"),
    ] {
        let printed = tree.ok(&format!("install {engine}"));
        assert_has(&printed, &format!("via {way}"));
        assert_has(&printed, restart);
    }
    let printed = tree.ok("install podman");
    assert!(printed.contains("via precreate") && !printed.contains("systemctl"), "{printed}");
}

#[test]
fn an_edit_keeps_mode_owner_comments_line_ends_and_a_backup() {
    let original = "\u{feff}# Ours.\r\nversion = 2\r\n[debug]\r\n  level = 'info' # quiet\r\n";
    let tree = Tree::with(CONTAINERD_TOML, original);
    tree.chmod(CONTAINERD_TOML, 0o640);
    chown(tree.path(CONTAINERD_TOML), Some(12), Some(34)).unwrap();
    tree.ok("install containerd");
    let (added, backup) = ("\r\n[plugins.\"io.containerd.nri.v1.nri\"]\r\ndisable = false\r\n", ".gpuhook-backup");
    assert_eq!(tree.read(CONTAINERD_TOML), format!("{original}{added}"));
    assert_eq!(tree.read(&format!("{CONTAINERD_TOML}{backup}")), original);
    for suffix in ["", backup] {
        let file = fs::metadata(tree.path(&format!("{CONTAINERD_TOML}{suffix}"))).unwrap();
        assert_eq!((file.mode() & 0o7777, file.uid(), file.gid()), (0o640, 12, 34));
    }
}

#[test]
fn a_symlinked_file_is_edited_through_its_link() {
    let tree = Tree::with("srv/docker.conf", "{}\n");
    fs::create_dir_all(tree.path("etc/docker")).unwrap();
    symlink("/srv/docker.conf", tree.path(DAEMON_JSON)).unwrap();
    let original = tree.files();
    tree.ok("install docker");
    assert!(tree.path(DAEMON_JSON).is_symlink());
    assert_has(&tree.read("srv/docker.conf"), "default-runtime");
    tree.ok("uninstall docker");
    assert_eq!(tree.files(), original);
}

#[test]
fn the_registered_binary_is_a_root_owned_copy_that_refresh_updates() {
    let tree = Tree::new();
    assert_has(&tree.ok("install --refresh"), "No registered copy");
    assert!(tree.files().is_empty());
    tree.ok("install crio");
    let copy = fs::symlink_metadata(tree.path(BINARY)).unwrap();
    assert_eq!((copy.is_file(), copy.uid(), copy.mode() & 0o7777), (true, 0, 0o755));

    let installed = tree.files();
    tree.write(BINARY, "an older version");
    tree.ok("install --refresh");
    assert_eq!(tree.files(), installed);
    assert!(fs::read(tree.path(BINARY)).unwrap() == fs::read(GPUHOOK).unwrap());
}

#[test]
fn a_root_that_holds_a_system_is_registered_as_that_system_will_see_it() {
    let tree = Tree::with("bin/sh", "");
    for engine in ["podman", "crio", "containerd", "docker"] {
        tree.ok(&format!("install {engine}"));
    }
    assert_eq!(tree.parse("etc/containers/oci/hooks.d/gpuhook.json")["hook"]["path"], format!("/{BINARY}"));
    let mentions = Command::new("grep").args(["-rl", &tree.name("")]).arg(tree.path("")).run();
    assert_eq!((mentions.code, &*mentions.stdout), (Some(1), ""));
}

#[test]
fn the_binary_stays_until_the_last_engine_has_gone() {
    let tree = configured();
    let original = tree.files();
    for words in ["install docker", "install containerd", "install crio --via nri", "uninstall containerd"] {
        tree.ok(words);
    }
    assert_has(&tree.read("etc/systemd/system/gpuhook-nri.service"), BINARY);
    Command::new(tree.path(BINARY)).arg("--version").ok();
    tree.ok("uninstall --all");
    assert_eq!(tree.files(), original);
}

#[test]
fn installs_that_run_at_once_equal_one() {
    let tree = configured();
    let original = tree.files();
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| tree.ok("install docker")))));
    tree.ok("uninstall docker");
    assert_eq!(tree.files(), original);
}

#[test]
fn a_version_1_registration_can_be_uninstalled() {
    let tree = Tree::new();
    Command::new("cp").arg("-rT").arg(source("tests/install/fixtures/version-1")).arg(tree.path("")).ok();
    let original = tree.read("etc/docker/daemon.json.gpuhook-backup");
    tree.ok("uninstall docker");
    assert_eq!(tree.read(DAEMON_JSON), original);
    assert_eq!(tree.files().into_keys().collect::<Vec<_>>(), ["etc", "etc/docker", DAEMON_JSON]);
}
