use serde_json::json;

use super::examples::{Given, Tester};
use super::{Author, FACTS, FactSource, Live, Subject, catalog, truth, verdict};
use crate::base::{Bytes, Fact};
use crate::config::rule::RuleFile;
use crate::facts::container::limits::Limits;
use crate::model::{Edit, Vendor};
use crate::rules::testing::{Case, SITE, amd, nvidia, tpu};
use crate::rules::{Listing, Support, Verdict, known_issues, limited_devices, verdicts};

fn of_site_rule(case: Case, rule: &str) -> Verdict {
    let mut case = case.config(&format!("[[rule]]\nname = \"r\"\n{rule}"));
    case.spec.annotations.insert("tier".into(), "gold".into());
    let mut facts = case.facts();
    facts.devices.drivers.push((Vendor::Nvidia, "570.86.15".into()));
    let facts = facts.given(Limits { memory: Fact::Known(Bytes::gib(8)), ..Limits::default() });
    verdict(&case.config.rules[0], &Live::new(&facts, Subject::Container), Author::Site, false)
}

fn mixed() -> Case {
    Case::new([nvidia(0, 89), nvidia(1, 89), nvidia(2, 90)]).command("vllm serve").env("TEAM=ml-a")
}

/// Of a container with two sm_89 and one sm_90, whose image has no name.
fn truth_of(when: &str) -> Option<bool> {
    let case = mixed().package("flashinfer_python", "0.7.8.post1").package("vllm", "0.11.0rc2");
    let verdict = of_site_rule(case, &format!("when = {{ {when} }}\nenv = {{ A = \"1\" }}"));
    (!verdict.is_undecided).then(|| verdict.edits())
}

#[test]
fn each_condition_holds_and_fails_at_its_edge() {
    for (holds, fails) in [
        ("vendor = 'NVIDIA'", "vendor = ['amd', 'google']"),
        ("arch = ['sm_89'], min_devices = 2", "min_devices = 3, arch = ['sm_89']"),
        ("arch = '8.9'", "arch = 8.6"),
        ("arch = ['sm90']", "arch = 'Blackwell'"),
        ("arch = 'sm_9*', max_devices = 1", "max_devices = 2"),
        ("compute_capability = '>8.9', devices = 1", "min_compute_capability = 10"),
        ("model = 'example 90'", "model = 'H200'"),
        ("", "category = 'apu'"),
        ("mesh = false", "mesh = [true, 'unknown']"),
        ("min_driver = '570.86'", "min_driver = '570.124'"),
        ("max_driver = 570", "max_driver = '565'"),
        ("driver = '>=570,<575'", "driver = '>570'"),
        ("min_memory = '8g', max_memory = '8 GiB'", "min_memory = '9g'"),
        ("min_cpus = 64", "max_cpus = 64"),
        ("memory = true, cpus = false", "memory = '<8g'"),
        ("launcher = ['sglang', 'vllm']", "launcher = 'python'"),
        ("env = { TEAM = 'ml-*', DEBUG = false }", "env = { TEAM = 'ML-*' }"),
        ("env = ['DEBUG', 'TEAM']", "env = 'DEBUG'"),
        ("program = 'vllm', program_lines = 'vllm ser*'", "program_lines = 'serve'"),
        ("args = 'ser*', command = 'vllm *'", "args = 'vllm serve'"),
        ("packages = { FlashInfer-Python = true, ray = false }", "packages = { flashinfer-python = true, ray = true }"),
        ("packages = { flashinfer-python = '>=0.7.8, <0.10' }", "packages = { flashinfer-python = '>0.7' }"),
        ("packages = { flashinfer-python = '==0.7.*' }", "packages = { ray = '<99' }"),
        ("packages.vllm = '>=0.11'", "packages.vllm = '>=0.11.0rc3'"),
        ("packages.vllm = '>0.11.0.dev9, <0.11.0rc3'", "packages.flashinfer-python = '<0.7.8.post1'"),
        ("annotations = { tier = true }", "annotations = { tier = ['silver'] }"),
        ("not.arch = 'sm_80'", "not.arch = 'sm_90'"),
        ("not = { arch = 'sm_90', min_devices = 2 }", "not = [{ arch = 'sm_80' }, { arch = 'sm_90' }]"),
        ("any = [{ arch = 'sm_90' }, { vendor = 'amd' }], devices = 1", "arch = 'sm_89', any = [{ arch = 'sm_90' }]"),
    ] {
        assert_eq!((truth_of(holds), truth_of(fails)), (Some(true), Some(false)), "{holds} / {fails}");
    }
}

#[test]
fn the_launcher_is_the_written_one_and_the_one_that_runs_in_the_end() {
    for (command, launcher, holds) in [
        ("tini -- sh -c vllm", "shell", true),
        ("nice vllm serve", "other", true),
        ("nice vllm serve", "vllm", true),
        ("tini -- env A=1 vllm serve", "other", false),
    ] {
        let verdict = of_site_rule(mixed().command(command), &format!("when.launcher = '{launcher}'\nenv.A2 = '1'"));
        assert_eq!(verdict.edits(), holds, "{command}: {launcher}");
    }
}

#[test]
fn unknown_passes_through_any_and_not() {
    for (when, expected) in [
        ("image = '*'", None),
        ("not.image = '*'", None),
        ("not.not.image = '*'", None),
        ("image = '*', launcher = 'ray'", Some(false)),
        ("not = { image = '*', launcher = 'ray' }", Some(true)),
        ("any = [{ image = '*' }, { launcher = 'ray' }]", None),
        ("any = [{ image = '*' }, { launcher = 'vllm' }]", Some(true)),
        ("kernel = '>=6'", None),
        ("kernel = ['>=6', 'unknown']", Some(true)),
    ] {
        assert_eq!(truth_of(when), expected, "{when}");
    }
}

#[test]
fn a_reason_never_shows_what_a_site_condition_asks_for() {
    for when in
        ["env.TEAM = 'secret'", "not.env.TEAM = ['ml-*', 'secret']", "any = [{ env.A = 'secret' }]", "image = 'secret'"]
    {
        let reason = of_site_rule(mixed(), &format!("when = {{ {when} }}\nenv.TOKEN = 'secret'")).reason;
        assert!(
            reason.contains("its condition on") && !reason.contains("secret") && !reason.contains("ml-a"),
            "{reason}"
        );
    }
    let reason = of_site_rule(mixed(), "when.arch = 'sm_80'\nnote = 'x'").reason;
    assert_eq!(reason, "its condition on arch does not hold: arch is sm_89 and sm_90");
}

#[test]
fn braces_take_facts_and_leave_other_text() {
    let rule =
        "when.arch = 'sm_90'\nwarning = '{arch} x{devices} {env.TEAM} {memory} {kernel} {kernel|any} {ours} {{x'";
    let case = mixed().env("TEAM=a\u{1b}b");
    assert_eq!(of_site_rule(case, rule).warnings, ["sm_90 x1 a\\u{1b}b 8 GiB (unknown) any {ours} {{x"]);
}

#[test]
fn arguments_go_only_to_a_command_that_the_rule_means() {
    let added = |line, when: &str| {
        let verdict = of_site_rule(mixed().command(line), &format!("{when}\nargs = ['--max-len', -1, '--eager']"));
        verdict.edits.iter().filter_map(Edit::argument).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(added("vllm serve m", ""), "--max-len -1 --eager");
    assert_eq!(added("vllm serve m --max_len=4", ""), "--eager");
    assert_eq!(added("llama-server", "when.program = 'llama-*'"), "--max-len -1 --eager");
    for line in ["sleep infinity", "sh -c vllm~serve~m", "vllm serve --help"] {
        assert_eq!(added(line, ""), "", "{line}");
    }
}

#[test]
fn a_limit_is_for_the_devices_that_its_conditions_choose() {
    let limited = |when: &str| {
        let case =
            mixed().env("CUDA_VISIBLE_DEVICES=").config(&format!("[[rule]]\nname = 'r'\nvram_limit = '1g'\n{when}"));
        limited_devices(&case.config.rules[0], &case.facts()).and_then(|devices| Fact::Known(devices.len()))
    };
    assert_eq!(limited("when.any = [{ arch = 'sm_89' }, { arch = 'sm_80' }]"), Fact::Known(2));
    assert_eq!(limited("when.launcher = 'ray'"), Fact::Absent);
    assert!(limited("when.image = 'x'").why_unknown().is_some());
}

/// Each fact as a message shows it.
fn shown(case: &Case, text: &str) -> String {
    truth::fill(text, FACTS, &Live::new(&case.facts(), Subject::Container), &[0])
}

#[test]
fn reads_the_images_releases() {
    let case = Case::new([amd(0, "gfx1100")])
        .command("python x.py")
        .package("torch", "2.9.1")
        .file(
            &format!("{SITE}/torch/version.py"),
            "__version__ = '2.9.1'\nhip: Optional[str] = '7.2.53211'\ncuda = None",
        )
        .file(&format!("{SITE}/torch/lib/libaotriton_v2.so.0.11.1"), "")
        .file("/opt/rocm/.info/version", "7.2.1-43\n")
        .file("/usr/local/cuda-12.8/bin/nvcc", "")
        .file("/usr/local/cuda", "-> cuda-12.8")
        .file("/usr/lib/os-release", "NAME=\"Ubuntu\"\nVERSION_ID=\"24.04\"\nID=ubuntu\n")
        .file("/var/lib/dpkg/status", "Package: libva2\nStatus: install ok installed\nVersion: 1:2.20.0-2\n")
        .file("/etc/apt/sources.list.d/l4t.list", "deb https://example.org/jetson/common r36.4 main\n")
        .file("/usr/bin/ollama", [vec![0; (1 << 20) - 3], b"OLLAMA_IGPU".into()].concat());
    let releases = "{rocm} {cuda} {os} {os_version} {system_packages.libva2} {system_packages.x} {image_l4t} {python}";
    assert_eq!(shown(&case, releases), "7.2.1 12.8 ubuntu 24.04 2.20.0-2 absent 36.4 3.12");
    let facts = case.facts();
    let has = |pattern| facts.image.has_match(pattern) == Fact::Known(true);
    assert!(has("{site}/torch/lib/libaotriton_v2.so.0.11.*") && has("/opt/*/.info") && has("/usr/local/cuda/bin"));
    assert!(!has("{site}/torch/lib/libaotriton_v2.so.0.12*") && !has("/opt/*/bin"));
    assert_eq!(shown(&case, "{program_text.ollama:OLLAMA_IGPU} {program_text.ollama:OTHER}"), "true false");

    let alpine =
        Case::new([amd(0, "gfx1100")]).file("/lib/apk/db/installed", "P:musl\nV:1.2.5-r0\n\nP:mesa\nV:24.0.9-r1\n");
    assert_eq!(shown(&alpine, "{system_packages.mesa} {rocm} {cuda}"), "24.0.9-r1 absent absent");
    assert_eq!(shown(&alpine.file("/lib/apk/db/installed", "").file("/opt/rocm/x", ""), "{rocm}"), "(unknown)");
}

#[test]
fn some_of_a_hosts_tpu_chips_get_bounds() {
    let case = Case::new([tpu(0, "v5e"), tpu(1, "v5e")]);
    let bounds = |on_host| {
        let mut facts = case.facts();
        facts.devices.host_tpu_chips = on_host;
        verdicts(&facts, Listing::Acting)
            .into_iter()
            .find(|(name, _)| *name == "tpu-bounds")
            .map(|(_, it)| it.env()[0].1.clone())
    };
    assert_eq!([bounds(8), bounds(2)], [Some("0,1".into()), None]);
}

#[test]
fn reads_the_containers_facts_from_its_spec() {
    let hook = json!({"prestart": [{"path": "/usr/bin/nvidia-container-runtime-hook"}]});
    let linux = json!({"cgroupsPath": "system.slice:docker:1", "namespaces": [{"type": "ipc"}], "seccomp": {"defaultAction": "SCMP_ACT_ERRNO"},
                       "resources": {"devices": [{"allow": false, "access": "rwm"}]}});
    let case = mixed().with(json!({"hooks": hook, "linux": linux, "root": {"path": "/x", "readonly": true}}));
    let flags =
        "{host_network} {host_ipc} {privileged} {read_only} {seccomp} {nvidia_hook} {nvidia_nodes_allowed} {pod}";
    assert_eq!(shown(&case, flags), "true false false true true true false false");
    assert_eq!(shown(&case, "{engine} {driver_capabilities.compute} {driver_capabilities.video}"), "docker true false");
}

#[test]
fn the_compiled_catalog_does_what_its_files_say() {
    let (mut examples, entries) = (0, catalog::files().flat_map(|file| file.rules).filter(|rule| rule.acts()));
    for entry in entries {
        let compiled = catalog::compiled().iter().find(|rule| rule.acts && rule.name() == entry.name).unwrap();
        for example in entry.failing.iter().filter(|example| example.has_facts()) {
            let facts = Given::new(example);
            let said = |rule| verdict(rule, &facts, Author::Catalog, true);
            assert!(catalog::Sieve::new(&facts).passes(compiled), "{}", example.place);
            assert_eq!(said(&compiled.unpack().unwrap()), said(&entry), "{}", example.place);
            examples += 1;
        }
    }
    assert!(examples > 20);
}

#[test]
fn a_start_has_verdicts_only_for_the_entries_that_hold() {
    let listed = |case: Case, listing| {
        let names: Vec<_> = verdicts(&case.facts(), listing).into_iter().map(|(name, _)| name.to_owned()).collect();
        ["vllm-port", "tpu-bounds"].map(|name| names.contains(&name.into()))
    };
    let linked = || mixed().env("VLLM_PORT=tcp://192.0.2.1:80");
    assert_eq!(listed(linked(), Listing::Acting), [true, false]);
    assert_eq!(listed(linked(), Listing::All), [true, true]);
    assert_eq!(listed(linked().config("disable = 'vllm-port'"), Listing::Acting), [false, false]);
    assert_eq!(listed(mixed().env("GPUHOOK_DISABLE=tpu-bounds"), Listing::Acting), [true, true]);
}

#[test]
fn nothing_is_read_ahead_that_the_rules_would_not_ask_of_a_usual_image() {
    let case = Case::new([nvidia(0, 90)]).command("python app.py").env("NVIDIA_DRIVER_CAPABILITIES=all");
    let case = case.torch("12.8", "sm_90").package("vllm", "0.9.0").package("triton", "3.3.0").file("/usr/bin/gcc", "");
    let mut facts = case.facts();
    facts.devices.drivers.push((Vendor::Nvidia, "570.86.15".into()));
    verdicts(&facts, Listing::Acting);
    facts.image.read_ahead(&facts.devices);
    // Delivery asks these.
    assert_eq!(facts.image.open_questions(), ["mount_points null", "preload_file null", "loader null"]);
}

#[test]
fn a_built_in_rule_does_not_act_on_a_variable_that_a_script_changes() {
    let case = mixed()
        .env("VLLM_PORT=tcp://192.0.2.1:80")
        .command("sh /start.sh")
        .file("/bin/sh", "")
        .package("vllm", "0.9.0");
    let warns = |case: Case| {
        verdicts(&case.facts(), Listing::Acting)
            .iter()
            .any(|(name, it)| *name == "vllm-port" && !it.warnings.is_empty())
    };
    assert!(warns(mixed().env("VLLM_PORT=tcp://192.0.2.1:80")));
    assert!(!warns(case.file("/start.sh", "export VLLM_PORT=8000\nvllm serve m")));
}

#[test]
fn the_facts_confirm_or_contradict_a_known_issue() {
    let support = |case: Case, subject| {
        let issue = known_issues(&case.config).into_iter().find(|issue| issue.name() == "vllm-device-uuid").unwrap();
        issue.assess(&case.facts(), subject).support
    };
    let case = |version| mixed().env("CUDA_VISIBLE_DEVICES=GPU-0").package("vllm", version);
    assert_eq!(support(case("0.20.1"), Subject::Container), Support::Confirmed);
    assert_eq!(support(case("0.24.0"), Subject::Container), Support::Contradicted);
    assert_eq!(support(case("0.24.0"), Subject::Host), Support::Undecided);
}

#[test]
fn a_built_in_entry_fails_its_test_without_its_evidence() {
    const ENTRY: &str = "[[rule]]\nname = 'r'\nreason = 'Bad on {arch}.'\nfix = 'Mend it.'\nwarning = true\n\
        when = { arch = 'sm_8*', driver = '<570' }\nsymptoms = 'error \\d+'\nsources = 'https://example.org'\n\
        failing = { arch = 'sm_89', driver = '565', log = 'error 7' }\nhealthy = { driver = '570' }\n";
    let failures = |text: &str| {
        let (file, mut tester) = (RuleFile::parse("x.toml", text, FACTS, &[]), Tester::default());
        assert_eq!(file.mistakes, [""; 0]);
        tester.test(&file.rules[0], Author::Catalog, &["vram"]);
        tester.failures.join("\n")
    };
    assert_eq!(failures(ENTRY), "");
    for (right, wrong, said) in [
        ("sources =", "# ", "x.toml:2: r: it needs `sources`"),
        ("failing =", "# ", "needs a `failing` example"),
        ("healthy =", "# ", "needs a `healthy` twin"),
        ("driver = '570'", "driver = '569'", "x.toml:10: r: the conditions hold for the healthy twin"),
        ("driver = '570'", "driver = 'unknown'", "could not tell"),
        ("driver = '570'", "driver = '570', log = 'error 0'", "a symptom matches the healthy twin"),
        ("'565'", "'575'", "x.toml:9: r: in the failing example, driver = \"<570\" does not hold: driver is 575"),
        ("error 7", "fine", "no symptom matches"),
        ("\\d+", "(", "not a regular expression"),
        ("{arch}", "{arhc}", "{arhc} names no fact"),
        ("name = 'r'", "name = 'vram'", "its name is taken"),
    ] {
        let failures = failures(&ENTRY.replace(right, wrong));
        assert!(failures.contains(said), "{wrong}: {failures}");
    }
}

#[test]
fn every_fact_can_be_read_on_an_empty_host() {
    let case = mixed();
    let facts = case.facts();
    let source = Live::new(&facts, Subject::Container);
    let unknown = FACTS.iter().filter(|fact| fact.show(&source.value(fact, "cuda", 0)).is_none());
    let unknown: Vec<_> = unknown.map(|fact| fact.name).collect();
    // What cannot be read must not look absent.
    for name in ["kernel", "cmdline", "cpu", "cgroup", "host_os", "packages", "libraries", "files", "cuda", "os"] {
        assert!(unknown.contains(&name), "{name} is not among {unknown:?}");
    }
}
