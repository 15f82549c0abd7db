//! The man pages and completions that go into the packages. `tests/packages` tests the packages.

#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::process::Command;

use support::{Run, Scratch};

fn generated() -> Scratch {
    let scratch = Scratch::new();
    scratch.gpuhook().arg("generate").arg(scratch.path("out")).ok();
    scratch
}

#[test]
fn every_listed_command_has_a_man_page_and_no_hidden_one() {
    let scratch = generated();
    let help = scratch.gpuhook().arg("--help").ok().stdout;
    let listed = help.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    let commands: Vec<_> = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()).collect();
    assert!(commands.contains(&"targets"), "{commands:?}");
    for command in commands.into_iter().filter(|command| !["", "help"].contains(command)) {
        let page = fs::read_to_string(scratch.path(&format!("out/man/gpuhook-{command}.1"))).unwrap();
        assert!(page.contains(r"\-\-state\-dir"), "{page}");
    }
    assert!(scratch.path("out/man/gpuhook.1").exists());
    assert!(!scratch.path("out/man/gpuhook-generate.1").exists());
}

#[test]
fn bash_completes_commands_and_flags() {
    let scratch = generated();
    let complete = |line: &str| {
        let script = r#". "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _gpuhook gpuhook "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
        let completions = scratch.path("out/completions/gpuhook.bash");
        Command::new("bash").args(["-c", script]).arg(completions).args(line.split(' ')).ok().stdout
    };
    assert_eq!(complete("gpuhook tar"), "targets\n");
    assert_eq!(complete("gpuhook targets --ch"), "--check\n");
    assert_eq!(complete("gpuhook inspect --exa"), "--example\n");
    assert_eq!(complete("gpuhook gen"), "\n");
    for other in ["_gpuhook", "gpuhook.fish"] {
        let script = fs::read_to_string(scratch.path("out/completions").join(other)).unwrap();
        assert!(script.contains("targets") && !script.contains("Write the man pages"), "{other}");
    }
}
