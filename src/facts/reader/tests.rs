//! A real child, which the tests stop and kill.

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use super::*;
use crate::facts::container::driver::Supply;
use crate::facts::image::testing::write;
use crate::model::spec::Pod;
use crate::model::testing::nvidia;

const LONG: Duration = Duration::from_secs(60);

fn image() -> (tempfile::TempDir, Fact<Rootfs>) {
    let folder = tempfile::tempdir().unwrap();
    ["/bin/a", "/bin/b", "/bin/c"].iter().for_each(|path| write(folder.path(), path, ""));
    let rootfs = Fact::Known(Rootfs::open(folder.path()).unwrap());
    (folder, rootfs)
}

/// As the NRI service keeps one open.
fn shared_image() -> (tempfile::TempDir, Fact<Rootfs>) {
    let (folder, rootfs) = image();
    let share = |mut rootfs: Rootfs| {
        rootfs.is_shared = true;
        rootfs
    };
    (folder, rootfs.map(share))
}

fn in_namespace(namespace: &str) -> Spec {
    Spec { pod: Some(Pod { namespace: namespace.into(), ..Pod::default() }), ..Spec::default() }
}

/// Takes a container through a start, and returns the child that has served it.
fn serve(spec: &Spec, rootfs: &Fact<Rootfs>, work: impl FnOnce(&Reader)) -> Pid {
    let reader = Reader::new(spec, Capabilities::ALL, rootfs).waiting(LONG);
    assert!(reader.has_file("/bin/a") && reader.failure().is_none());
    let child = child_of(&reader);
    work(&reader);
    reader.rest();
    child
}

/// On a busy machine a spare may not be ready in time, and a new child takes its place.
fn is_kept(mut first: impl FnMut() -> Pid, mut second: impl FnMut() -> Pid) -> bool {
    (0..20).any(|_| first() == second())
}

fn child_of(reader: &Reader) -> Pid {
    reader.child.borrow().as_ref().unwrap().pid()
}

fn stall(reader: &Reader) {
    kill(child_of(reader), Signal::SIGSTOP).unwrap();
    reader.patience.set(Duration::from_millis(50));
}

#[test]
fn the_child_has_no_descriptor_of_ours_and_can_only_read() {
    let ((_folder, rootfs), spec) = (image(), Spec::default());
    let reader = Reader::new(&spec, Capabilities::ALL, &rootfs).waiting(LONG);
    assert_eq!(reader.program("a"), Fact::Known("/bin/a".into()));
    let process = format!("/proc/{}", child_of(&reader));
    let status = std::fs::read_to_string(format!("{process}/status")).unwrap();
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned();
    assert_eq!(field("NoNewPrivs:"), "1");
    assert_eq!(u64::from_str_radix(&field("CapPrm:"), 16).unwrap() & !0b100, 0);
    // Only root may look at the descriptors of a process that cannot be dumped.
    if let Ok(open) = std::fs::read_dir(format!("{process}/fd")) {
        assert!(field("Uid:").starts_with("65534"), "{status}");
        // The link, the rootfs, and the file that was found last.
        assert_eq!(open.count(), 3);
    }
    drop(reader);
    assert!(!std::fs::read_to_string(format!("{process}/status")).is_ok_and(|status| status.contains("(sleeping)")));
}

#[test]
fn a_crash_costs_one_answer() {
    let ((_folder, rootfs), spec) = (image(), Spec::default());
    let reader = Reader::new(&spec, Capabilities::ALL, &rootfs).waiting(LONG);
    assert!(reader.has_file("/bin/a"));
    kill(child_of(&reader), Signal::SIGKILL).unwrap();
    assert!(reader.program("b").why_unknown().unwrap().contains("crashed"));
    assert_eq!(reader.program("c"), Fact::Known("/bin/c".into()));
    assert!(reader.program("b").why_unknown().is_some() && reader.is_in_sight());
}

#[test]
fn what_is_read_ahead_is_what_is_asked_and_a_crash_loses_only_one_of_those_answers() {
    let ((_folder, rootfs), spec) = (image(), Spec::default());
    let reader = Reader::new(&spec, Capabilities::ALL, &rootfs).waiting(LONG);
    assert!(reader.has_file("/bin/a"));
    kill(child_of(&reader), Signal::SIGSTOP).unwrap();
    reader.read_ahead(&Devices { visible: vec![nvidia(0, 90)], ..Devices::default() });
    kill(child_of(&reader), Signal::SIGKILL).unwrap();
    assert_eq!(reader.program("b"), Fact::Known("/bin/b".into()));
    assert_eq!(reader.answers.borrow().values().filter(|answer| answer.is_empty()).count(), 1);
    let asked = reader.answers.borrow().len();
    assert!(reader.builds(Vendor::Nvidia).why_unknown().is_none() && reader.conflicts().why_unknown().is_none());
    assert_eq!(reader.answers.borrow().len(), asked);
}

#[test]
fn the_time_between_two_questions_does_not_count() {
    let ((_folder, rootfs), spec) = (image(), Spec::default());
    let reader = Reader::new(&spec, Capabilities::ALL, &rootfs).waiting(LONG);
    assert!(reader.has_file("/bin/a"));
    std::thread::sleep(PATIENCE);
    assert!(reader.has_file("/bin/b"));
}

#[test]
fn what_was_read_survives_a_stall_and_the_rest_is_unknown() {
    let ((_folder, rootfs), spec) = (image(), Spec::default());
    let reader = Reader::new(&spec, Capabilities::ALL, &rootfs).waiting(LONG);
    assert!(reader.program("a").known().is_some());
    stall(&reader);
    for name in ["b", "c"] {
        assert!(reader.program(name).why_unknown().unwrap().contains("too long"));
    }
    assert!(reader.program("a").known().is_some() && !reader.is_in_sight());
}

#[test]
fn a_pod_that_stalls_loses_its_volumes_and_then_its_image_and_no_other_pod_does() {
    let (folder, rootfs) = shared_image();
    let spec = |name: &str| {
        let volume = serde_json::json!({"destination": "/data", "type": "bind", "source": folder.path().join("bin")});
        let spec = serde_json::from_value(serde_json::json!({"mounts": [volume]})).unwrap();
        Spec { pod: Some(Pod { name: name.into(), ..Pod::default() }), ..spec }
    };
    let start = |name: &str, stalls: bool| {
        let spec = spec(name);
        let reader = Reader::new(&spec, Capabilities::ALL, &rootfs).waiting(LONG);
        let seen = ["/bin/a", "/data/a"].map(|path| reader.has_file(path));
        if stalls {
            stall(&reader);
            assert!(reader.program("b").why_unknown().is_some());
        }
        reader.rest();
        seen
    };
    assert_eq!(start("slow", true), [true, true]);
    // It leaves a spare, which must learn what the next pod may not have read.
    assert_eq!(start("other", false), [true, true]);
    assert_eq!(start("slow", true), [true, false]);
    assert_eq!(start("slow", false), [false, false]);
    assert_eq!(start("other", false), [true, true]);
}

#[test]
fn a_child_is_kept_only_for_its_own_image_in_its_own_namespace() {
    let ((_one, shared), (_two, other), (_three, own)) = (shared_image(), shared_image(), image());
    let start = |namespace, rootfs| move || serve(&in_namespace(namespace), rootfs, |_| ());
    assert!(is_kept(start("a", &shared), start("a", &shared)));
    assert!(!is_kept(start("a", &shared), start("b", &shared)));
    assert!(!is_kept(start("a", &shared), start("a", &other)));
    assert!(!is_kept(start("a", &own), start("a", &own)));
}

#[test]
fn a_kept_child_remembers_nothing_of_the_last_container() {
    let (folder, rootfs) = shared_image();
    let volume = serde_json::json!({"destination": "/data", "type": "bind", "source": folder.path().join("bin")});
    let spec = serde_json::json!({"process": {"env": ["PATH=/data"]}, "mounts": [volume], "linux": {"seccomp": {}}});
    let spec = Spec { pod: in_namespace("a").pod, ..serde_json::from_value(spec).unwrap() };
    let with_volume = Spec { cdi_devices: vec!["nvidia.com/gpu=0".into()], ..spec };
    let start = |spec: &Spec, program: &str, supply: Supply| {
        serve(spec, &rootfs, |reader| {
            assert_eq!((reader.program("b"), reader.driver_supply()), (Fact::Known(program.into()), supply));
            assert_eq!(reader.has_file("/data/c"), program == "/data/b");
        })
    };
    let (one, other) =
        (|| start(&with_volume, "/data/b", Supply::Later), || start(&in_namespace("a"), "/bin/b", Supply::Nothing));
    assert!(is_kept(one, other) && is_kept(other, one));
}

#[test]
fn a_spare_that_is_dead_or_stuck_costs_the_next_container_nothing() {
    let ((_folder, rootfs), spec) = (shared_image(), in_namespace("a"));
    let killed = serve(&spec, &rootfs, |_| ());
    kill(killed, Signal::SIGKILL).unwrap();
    waitid(Id::Pid(killed), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
    let stop = |reader: &Reader| {
        kill(child_of(reader), Signal::SIGSTOP).unwrap();
        waitid(Id::Pid(child_of(reader)), WaitPidFlag::WSTOPPED).unwrap();
    };
    let stuck_at_its_end = serve(&spec, &rootfs, stop);
    let stuck_at_a_question = serve(&spec, &rootfs, |reader| {
        stop(reader);
        reader.read_ahead(&Devices::default());
    });
    let last = serve(&spec, &rootfs, |_| ());
    assert!(killed != stuck_at_its_end && stuck_at_its_end != stuck_at_a_question && stuck_at_a_question != last);
}

#[test]
fn the_child_may_run_on_every_cpu_that_its_parent_may() {
    let ((_folder, rootfs), spec) = (image(), Spec::default());
    let cpus = |process: &str| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap().to_owned()
    };
    serve(&spec, &rootfs, |reader| assert_eq!(cpus(&child_of(reader).to_string()), cpus("thread-self")));
}
