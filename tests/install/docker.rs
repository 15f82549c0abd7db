//! daemon.json, and the launchers that it names.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::Run;
use crate::tree::{BINARY, DAEMON_JSON, Tree, assert_has};

/// What reaches the real runtime when Docker calls the one named `name`.
#[track_caller]
fn call(tree: &Tree, name: &str) -> String {
    let path = tree.parse(DAEMON_JSON)["runtimes"][name]["path"].as_str().unwrap().to_owned();
    Command::new(path).args(["state", "a b"]).ok().stdout
}

fn with_runtimes() -> (Tree, Value) {
    let tree = Tree::new();
    let config = json!({
        "default-runtime": "crun",
        "runtimes": {
            "crun": {"path": tree.runtime("it is $crun"), "runtimeArgs": ["--debug"]},
            "nvidia": {"args": [], "path": tree.runtime("nvidia")},
        },
    });
    tree.write(DAEMON_JSON, format!("{config:#}\n"));
    (tree, config)
}

#[test]
fn chains_in_front_of_the_default_runtime_and_of_nvidia() {
    let (tree, before) = with_runtimes();
    tree.ok("install docker");
    let config = tree.parse(DAEMON_JSON);
    assert_eq!(config["default-runtime"], "gpuhook");
    assert_eq!(config["runtimes"]["gpuhook"]["runtimeArgs"], json!(["--debug"]));
    assert_eq!(config["runtimes"]["crun"], before["runtimes"]["crun"]);
    assert_ne!(config["runtimes"]["nvidia"]["path"], before["runtimes"]["nvidia"]["path"]);
    assert_eq!(call(&tree, "gpuhook"), "it is $crun\nstate\na b\n");
    assert_eq!(call(&tree, "nvidia"), "nvidia\nstate\na b\n");
}

#[test]
fn the_launcher_stores_the_global_flags_and_survives_the_loss_of_the_binary() {
    let (tree, before) = with_runtimes();
    let flags = ["--example", "strix-halo", "--state-dir", "it's $HOME"];
    tree.command().current_dir(tree.path("")).args(flags).args(["install", "docker", "--root", "."]).ok();
    tree.runtime(BINARY);
    let (state, real) = (tree.name("it's $HOME"), before["runtimes"]["nvidia"]["path"].as_str().unwrap());
    let expected = [BINARY, "--example", "strix-halo", "--state-dir", &state, "runtime", "--runtime", real, "--"];
    assert_eq!(call(&tree, "nvidia"), expected.join("\n") + "\nstate\na b\n");

    fs::remove_file(tree.path(BINARY)).unwrap();
    assert_eq!(call(&tree, "nvidia"), "nvidia\nstate\na b\n");
}

#[test]
fn uninstall_keeps_what_the_user_has_changed_since() {
    let (tree, mut expected) = with_runtimes();
    tree.ok("install docker");
    tree.replace(DAEMON_JSON, "{", "{\n  \"mtu\": 1400,");
    let edited = tree.files();
    tree.ok("install docker");
    assert_eq!(tree.files(), edited);

    tree.replace(DAEMON_JSON, "\"default-runtime\": \"gpuhook\"", "\"default-runtime\": \"nvidia\"");
    tree.ok("uninstall docker");
    expected["default-runtime"] = json!("nvidia");
    assert_eq!(tree.read(DAEMON_JSON), format!("{expected:#}\n").replacen('{', "{\n  \"mtu\": 1400,", 1));
}

#[test]
fn an_nvidia_entry_that_arrives_later_is_chained_by_the_next_install() {
    let tree = Tree::new();
    tree.ok("install docker");
    let (mut config, nvidia) = (tree.parse(DAEMON_JSON), json!({"path": tree.runtime("nvidia")}));
    config["runtimes"]["nvidia"] = nvidia.clone();
    tree.write(DAEMON_JSON, config.to_string());
    tree.ok("install docker");
    assert_ne!(tree.parse(DAEMON_JSON)["runtimes"]["nvidia"], nvidia);
    tree.ok("uninstall docker");
    assert_eq!(tree.parse(DAEMON_JSON), json!({"runtimes": {"nvidia": nvidia}}));
}

#[test]
fn the_name_stays_for_as_long_as_a_container_has_it() {
    let unit = "[Service]\nExecStart=\nExecStart=/usr/bin/dockerd \\\n  --data-root=/srv/unit\n";
    for data_root in ["var/lib/docker", "var/lib/docker/100000.100000", "srv/json", "srv/unit"] {
        let (tree, _) = with_runtimes();
        tree.replace(DAEMON_JSON, "{", "{\n  \"data-root\": \"/srv/json\",");
        tree.write("etc/systemd/system/docker.service.d/root.conf", unit);
        let (original, container) = (tree.read(DAEMON_JSON), format!("{data_root}/containers/c0ffee/hostconfig.json"));
        tree.ok("install docker");
        tree.write(&container, r#"{"Runtime": "gpuhook"}"#);
        assert_has(&tree.ok("uninstall docker"), "1 container created with it (c0ffee)");
        assert_eq!(tree.parse(DAEMON_JSON)["default-runtime"], "crun");
        assert!(!tree.path(BINARY).exists());
        assert_eq!(call(&tree, "gpuhook"), "it is $crun\nstate\na b\n");

        tree.ok("install docker");
        assert_eq!(tree.parse(DAEMON_JSON)["default-runtime"], "gpuhook");
        tree.ok("uninstall docker");
        tree.write(&container, r#"{"Runtime": "runc"}"#);
        tree.ok("uninstall docker");
        assert_eq!(tree.read(DAEMON_JSON), original);
    }
}

#[test]
fn a_runtime_flag_of_the_service_is_refused_since_dockerd_would_not_start() {
    let tree = Tree::with("etc/default/docker", "#OLD=--add-runtime x=y\nDOCKER_OPTS=\"--default-runtime=crun\"\n");
    assert_has(&tree.gpuhook("install docker").exits(2).stderr, "started with --default-runtime");
    assert!(!tree.path(DAEMON_JSON).exists());
}

#[test]
fn a_default_that_is_a_shim_is_left_as_it_is() {
    let shim = r#"{"default-runtime": "kata", "runtimes": {"kata": {"runtimeType": "io.containerd.kata.v2"}}}"#;
    let tree = Tree::with(DAEMON_JSON, shim);
    assert_has(&tree.gpuhook("install docker").exits(2).stderr, "kata has none");
    tree.replace(DAEMON_JSON, r#""kata": {"#, r#""nvidia": {"path": "n"}, "kata": {"#);
    assert_has(&tree.ok("install docker"), "only nvidia");
    assert_eq!(tree.parse(DAEMON_JSON)["default-runtime"], "kata");
}

#[test]
fn an_empty_file_a_byte_order_mark_and_a_null_are_taken() {
    for original in ["", "\n", "\u{feff}{\r\n}\r\n", r#"{"runtimes": null}"#] {
        let tree = Tree::with(DAEMON_JSON, original);
        tree.ok("install docker");
        assert_eq!(tree.parse(DAEMON_JSON)["default-runtime"], "gpuhook");
        tree.ok("uninstall docker");
        assert_eq!(tree.read(DAEMON_JSON), original);
    }
}
