//! Promises 2 to 5 of docs/promises.md, as properties of `hook precreate` over seeded random specs.

use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::precreate;
use crate::support::{Run, Scratch, specs};

const LISTS: [&str; 2] = ["LD_PRELOAD", "PYTHONPATH"];
const OUTPUTS: [&str; 2] = ["GPUHOOK_APPLIED", "GPUHOOK_PLAN"];
const NAMES: [&str; 12] = [
    "LD_PRELOAD",
    "PYTHONPATH",
    "GPUHOOK_APPLIED",
    "GPUHOOK_PLAN",
    "GPUHOOK_VRAM",
    "GPUHOOK_DISABLE",
    "OMP_NUM_THREADS",
    "FLASHINFER_USE_CUDA_NORM",
    "GPUHOOK_DISABLE_CUSTOM_ALL_REDUCE",
    "CUDA_VISIBLE_DEVICES",
    "PYTORCH_ROCM_ARCH",
    "PATH",
];
/// A path of the host that only the container's variables and annotations name.
const BAIT: &str = "/var/tmp/gpuhook-bait";
const COMMANDS: [&[&str]; 5] = [
    &["python", "train.py"],
    &["vllm", "serve", "m"],
    &["vllm", "serve", "--no-disable-custom-all-reduce"],
    &["python3", "-m", "sglang.launch_server", "--tp", "2"],
    &["sh", "-c", "exec \"$0\""],
];
/// JSON that a round trip through a parser would alter.
const ODDITIES: [&str; 6] = ["1.10", "1e400", "18446744073709551616", r#""\u00e9\/""#, r#"{"z":1,"a":[-0]}"#, "null"];

#[derive(Clone, Debug)]
struct Case {
    example: &'static str,
    minors: Vec<u32>,
    text: String,
}

fn value() -> impl Strategy<Value = String> {
    prop_oneof![3 => select(vec!["", "0", "1", "8g", "/own.so", "/a:/b", "1,0", BAIT]).prop_map(String::from), 1 => "\\PC{0,12}"]
}

fn case(has_gpu: bool) -> impl Strategy<Value = Case> {
    let example = select(vec!["b200-nvlink", "rtx4090-pcie", "strix-halo", "gb10"]);
    let env = vec((select(NAMES.to_vec()), value()), 0..6);
    let annotations = vec((select(vec!["gpuhook/vram", "gpuhook/disable", "note"]), value()), 0..3);
    let shape = (select(COMMANDS.to_vec()), select(ODDITIES.to_vec()), any::<(bool, bool, bool)>());
    (example, env, annotations, vec(1..8u32, 0..3), shape).prop_map(move |(example, env, annotations, more, shape)| {
        let (command, oddity, (pretty, limited, stray)) = shape;
        let minors: Vec<u32> = [0].into_iter().chain(more).collect();
        let mut spec = match example {
            _ if !has_gpu => specs::plain(),
            "strix-halo" => specs::with_amd(),
            _ => specs::with_nvidia(minors.clone()),
        };
        spec["process"]["args"] = json!(command);
        spec["process"]["env"] =
            env.iter().map(|(name, value)| format!("{name}={value}")).chain(stray.then(|| "NO_VALUE".into())).collect();
        spec["process"]["future"] = json!("ODDITY");
        spec["annotations"] = annotations.into_iter().collect();
        spec["linux"]["resources"] =
            if limited { json!({"cpu": {"quota": 150_000}, "memory": {"limit": 8u64 << 30}}) } else { json!(null) };
        let text = if pretty { format!("{spec:#}\n") } else { spec.to_string() };
        Case { example, minors, text: text.replace("\"ODDITY\"", oddity) }
    })
}

impl Case {
    /// The spec before and after, parsed, and the text after.
    fn run(&self, scratch: &Scratch) -> (Value, Value, String) {
        let ran = precreate(scratch, self.example, &self.text).exits(0);
        assert!(!ran.stderr.contains("error"), "{}", ran.stderr);
        let parse = |text: &str| serde_json::from_str(&text.replace("1e400", "0")).unwrap();
        (parse(&self.text), parse(&ran.stdout), ran.stdout)
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

proptest! {
    #![proptest_config(Config { cases: 150, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_user_wins(case in case(true)) {
        let (before, after, _) = case.run(&Scratch::new());
        for (name, own) in NAMES.into_iter().filter_map(|name| Some((name, specs::variable(&before, name)?))) {
            let now = specs::variable(&after, name).unwrap();
            if LISTS.contains(&name) && now != own {
                let added = now.strip_prefix(own).unwrap();
                let added = if own.is_empty() || own.ends_with(':') { added } else { added.strip_prefix(':').unwrap() };
                prop_assert!(added.split(':').all(|entry| entry.starts_with("/dev/.gpuhook/")), "{name}={now}");
            } else if !OUTPUTS.contains(&name) {
                prop_assert_eq!(now, own);
            }
        }
        if after != before {
            prop_assert_eq!(specs::variable(&after, "GPUHOOK_PLAN"), Some("/dev/.gpuhook/plan.json"));
        }
        let (own, now) = (list(&before["process"]["args"]), list(&after["process"]["args"]));
        prop_assert!(now.starts_with(own));
        prop_assert!(now.iter().filter(|arg| arg.to_string().contains("custom-all-reduce")).count() <= 1);
    }

    #[test]
    fn no_accelerator_no_change(case in case(false)) {
        let scratch = Scratch::new();
        let ran = precreate(&scratch, case.example, &case.text).exits(0);
        prop_assert_eq!((ran.stdout, ran.stderr), (case.text, String::new()));
        prop_assert!(!scratch.path("state").exists());
    }

    #[test]
    fn nothing_else_changes(case in case(true)) {
        let scratch = Scratch::new();
        let (before, mut after, text) = case.run(&scratch);
        prop_assert_eq!(&precreate(&scratch, case.example, &text).stdout, &text);
        let future = case.text.split_once("\"future\"").unwrap().1.split_once("\"mounts\"").unwrap().0;
        prop_assert!(text.contains(future));
        prop_assert!(list(&after["mounts"]).starts_with(list(&before["mounts"])));
        for (own, now) in list(&before["process"]["env"]).iter().zip(list(&after["process"]["env"])) {
            let name = own.as_str().unwrap().split('=').next().unwrap();
            prop_assert!(own == now || LISTS.contains(&name) || OUTPUTS.contains(&name));
        }
        for edited in ["/process/env", "/process/args", "/mounts"] {
            *after.pointer_mut(edited).unwrap() = before.pointer(edited).unwrap().clone();
        }
        prop_assert_eq!(after.to_string(), before.to_string());
    }

    #[test]
    fn the_container_is_data(case in case(true)) {
        let scratch = Scratch::new();
        let (before, after, _) = case.run(&scratch);
        for mount in &list(&after["mounts"])[list(&before["mounts"]).len()..] {
            let source = Path::new(mount["source"].as_str().unwrap());
            prop_assert!(source.canonicalize().unwrap().starts_with(scratch.path("state")));
            prop_assert!(["ro", "nosuid", "nodev"].iter().all(|&option| list(&mount["options"]).contains(&json!(option))));
            if source.is_file() && mount["destination"] == "/dev/.gpuhook/plan.json" && case.example != "strix-halo" {
                let plan: Value = serde_json::from_slice(&std::fs::read(source).unwrap()).unwrap();
                prop_assert!(list(&plan["devices"]).iter().all(|gpu| case.minors.iter().any(|&minor| gpu["minor"] == minor)));
            }
        }
        prop_assert_eq!(&after["linux"], &before["linux"]);

        let (mut strace, calls) = (std::process::Command::new("strace"), scratch.path("calls"));
        strace.args(["-f", "-e", "trace=%file", "-o"]).arg(&calls).arg(crate::support::GPUHOOK).args(scratch.flags());
        strace.args(["--example", case.example, "hook", "precreate"]).feed(&case.text).exits(0);
        let calls = std::fs::read_to_string(calls).unwrap();
        prop_assert!(calls.contains("config.toml") && !calls.contains(BAIT) && !calls.contains("own.so"));
    }
}
