//! The variables that the library sets as a process starts.

use crate::library::{Library, fields, lines};
use crate::support::Run;

const PLAN: [&str; 6] = ["default", "A=1", "append", "LIST=/ours", "output", "OUT=new"];

#[test]
fn the_user_wins_except_over_outputs() {
    let library = Library::with(&PLAN);
    let cases: [(&[(&str, &str)], &str); 5] = [
        (&[], "1; /ours; new"),
        (&[("A", "0"), ("LIST", "/a:/b"), ("OUT", "old")], "0; /a:/b:/ours; new"),
        (&[("A", ""), ("LIST", ""), ("OUT", "")], "; /ours; new"),
        (&[("AA", "2"), ("LIST", "/ours:/a")], "1; /ours:/a; new"),
        (&[("LIST", "/ours2:")], "1; /ours2:/ours; new"),
    ];
    for (given, expected) in cases {
        let mut printenv = library.command("printenv");
        assert_eq!(lines(printenv.envs(given.iter().copied()).args(["A", "LIST", "OUT"])), expected, "{given:?}");
    }
}

#[test]
fn shells_and_interpreters_see_them_and_can_set_more() {
    let library = Library::with(&PLAN);
    let shell = "export B=2; echo $A $LIST; printenv B LIST";
    let perl = r#"$ENV{B} = 2; $| = 1; print "$ENV{A} $ENV{LIST}\n"; exec qw(printenv B LIST)"#;
    for (program, flag, script) in [("bash", "-c", shell), ("sh", "-c", shell), ("perl", "-e", perl)] {
        assert_eq!(lines(library.command(program).args([flag, script])), "1 /ours; 2; /ours", "{program}");
    }
}

#[test]
fn a_list_takes_several_entries_and_ld_preload_may_be_separated_by_spaces() {
    let library = Library::new();
    let own = format!("LD_PRELOAD={}", library.path.display());
    library.set(&fields(&["append", "LIST=/x", "append", "LIST=/y", "append", &own]));
    let (long, preload) = ("/a".repeat(9000), format!("{} libm.so.6", library.path.display()));
    let mut printenv = library.command("printenv");
    printenv.env("LIST", &long).env("LD_PRELOAD", &preload).args(["LIST", "LD_PRELOAD"]);
    assert_eq!(lines(&mut printenv), format!("{long}:/x:/y; {preload}"));
}

#[test]
fn any_value_survives_and_so_do_large_settings() {
    let value = format!("a=b\n7:default é\u{1b}{}", "x".repeat(100_000));
    let library = Library::with(&["from-the-future", "B=2", "default", &format!("A={value}"), "default", "C=3"]);
    assert_eq!(library.command("printenv").args(["A", "C"]).ok().stdout, format!("{value}\n3\n"));
    library.command("printenv").arg("B").run().exits(1);
}

#[test]
fn damaged_or_unknown_settings_never_set_part_of_a_value() {
    let library = Library::new();
    let whole = format!("gpuhook settings 1\n{}", fields(&["default", "A=12345"]));
    let others = [whole.replace("settings 1", "settings 2"), whole.replace("7:A", "18446744073709551615:A")];
    for content in (0..whole.len()).map(|length| &whole[..length]).chain(others.iter().map(String::as_str)) {
        library.scratch.write("payload/settings", content);
        let ran = library.command("printenv").arg("A").run().exits(1);
        assert_eq!(ran.stdout + &ran.stderr, "", "{content:?}");
    }
}
