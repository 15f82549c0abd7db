//! When the library corrects one device, and to what.

use crate::library::{APU, Library, bytes, cap, correction, fields, lines, shared};
use crate::support::hip::{self, Gpu};

fn strix_halo(more: &[&str]) -> Library {
    let library = Library::new();
    library.set(&library.carve_out(more)).hip(&[Gpu::strix_halo(APU)]);
    library
}

fn set_used(count_gib: f64) -> String {
    format!("write used {}", bytes(count_gib))
}

#[test]
fn every_entry_point_gives_the_same_figures() {
    let expected = "total 96.0; 95.8 of 96.0; 95.8 of 96.0; 95.8 of 96.0; 95.8 of 96.0";
    assert_eq!(strix_halo(&[]).calls("total 0 memory looked-up halves amdsmi 0"), expected);
}

#[test]
fn free_is_read_at_each_call_and_never_falls_below_zero() {
    let words = format!("memory {} memory {} memory", set_used(10.2), set_used(200.0));
    assert_eq!(strix_halo(&[]).calls(&words), "95.8 of 96.0; 85.8 of 96.0; 0.0 of 96.0");
}

#[test]
fn a_runtime_loaded_rtld_local_is_corrected_and_may_be_loaded_again() {
    let library = strix_halo(&[]);
    let runtime = library.scratch.path(hip::LIBRARY);
    let module = hip::program(shared(), "tests/preload/c/calls.c", &runtime, &library.scratch.path("module.so"));
    let local = library.build(hip::cc(), "local", &[]);
    assert_eq!(lines(library.command(local).arg(module).arg("memory")), "95.8 of 96.0; 95.8 of 96.0");
}

#[test]
fn errors_pass_through_with_the_results_untouched() {
    let library = strix_halo(&[]);
    assert_eq!(library.calls("total 1 total -1"), "error 101; error 101");
    let mut failing = library.command(library.scratch.path("calls"));
    failing.env("STAND_IN_STATUS", "709").args(["memory", "total", "0"]);
    assert_eq!(lines(&mut failing), "error 709, 0.0 of 0.0; error 709");
}

#[test]
fn errno_is_the_runtimes_even_when_a_figure_is_missing() {
    let library = strix_halo(&["available", &fields(&["meminfo", "/no/such/file"])]);
    assert_eq!(library.calls("errno memory"), "the runtime's errno; 29.0 of 128.0");
}

#[test]
fn the_runtimes_figures_stand_while_a_figure_is_unreadable() {
    let library = strix_halo(&[]);
    for content in ["", "garbage", "-5", "12kB", "99999999999999999999"] {
        let words = format!("write used {content} memory total 0 {} memory", set_used(1.0));
        assert_eq!(library.calls(&words), "29.0 of 128.0; total 128.0; 95.0 of 96.0", "{content:?}");
    }
}

#[test]
fn it_corrects_from_ten_percent_off_or_free_above_total_or_when_forced() {
    let library = Library::new();
    let cases = [
        (50.0, 105.5, &[][..], "total 105.5; 50.0 of 105.5"),
        (50.0, 86.5, &[], "total 86.5; 50.0 of 86.5"),
        (50.0, 105.7, &[], "total 96.0; 95.8 of 96.0"),
        (50.0, 86.3, &[], "total 96.0; 95.8 of 96.0"),
        (95.5, 95.0, &[], "total 96.0; 95.8 of 96.0"),
        (50.0, 95.0, &["forced", ""], "total 96.0; 95.8 of 96.0"),
    ];
    for (free, total, more, expected) in cases {
        library.set(&library.carve_out(more)).hip(&[Gpu::new(APU, free, total)]);
        assert_eq!(library.calls("total 0 memory"), expected, "{free} of {total}");
    }
}

#[test]
fn the_decision_holds_when_the_runtimes_figures_come_to_look_right() {
    let library = Library::new();
    library.set(&library.carve_out(&[])).hip(&[Gpu::new(APU, 97.0, 95.0)]);
    assert_eq!(library.calls("memory allocate 9 memory total 0"), "95.8 of 96.0; 95.8 of 96.0; total 96.0");
    assert_eq!(library.calls("allocate 9 memory"), "88.0 of 95.0");
}

#[test]
fn free_is_at_most_the_available_system_memory() {
    let library = Library::new();
    let meminfo = "MemTotal:  99999999 kB\nMemFree:  1 kB\nMemAvailable:   20971520 kB\nBuffers: 2 kB\n";
    library.set(&library.carve_out(&["available", &library.figure("meminfo", "meminfo", meminfo)]));
    library.hip(&[Gpu::strix_halo(APU)]);
    assert_eq!(library.calls(&format!("memory {} memory", set_used(90.0))), "20.0 of 96.0; 6.0 of 96.0");
}

#[test]
fn allocations_count_against_a_snapshots_fixed_figures() {
    let library = Library::new();
    let used = fields(&["fixed", &bytes(0.2)]);
    library.set(&correction("amd", &["pci", APU, "total", &bytes(96.0), "used", &used])).hip(&[Gpu::strix_halo(APU)]);
    assert_eq!(library.calls("memory allocate 2 memory"), "95.8 of 96.0; 93.8 of 96.0");
}

#[test]
fn a_cap_counts_from_the_first_call_of_any_kind() {
    let library = Library::new();
    library.set(&cap("amd", APU, 24.0)).hip(&[Gpu::new(APU, 60.0, 64.0)]);
    assert_eq!(library.calls("memory allocate 1 memory allocate 30 memory"), "24.0 of 24.0; 23.0 of 24.0; 0.0 of 24.0");
    assert_eq!(library.calls("total 0 allocate 5 memory amdsmi 0"), "total 24.0; 19.0 of 24.0; 19.0 of 24.0");
    assert_eq!(library.calls("allocate 50 memory allocate 1 memory"), "10.0 of 24.0; 9.0 of 24.0");
}

#[test]
fn under_a_cap_an_allocation_shows_in_full_after_a_neighbour_has_left() {
    let library = strix_halo(&["cap", &bytes(24.0)]);
    let words = [40.0, 43.0, 10.0, 12.0].map(|used| set_used(used) + " memory").join(" ");
    assert_eq!(library.calls(&words), "24.0 of 24.0; 21.0 of 24.0; 24.0 of 24.0; 22.0 of 24.0");
}

#[test]
fn a_cap_above_the_total_changes_nothing() {
    assert_eq!(strix_halo(&["cap", &bytes(100.0)]).calls("memory total 0"), "95.8 of 96.0; total 96.0");
    let library = Library::new();
    library.set(&cap("amd", APU, 65.0)).hip(&[Gpu::new(APU, 60.0, 64.0)]);
    assert_eq!(library.calls("memory total 0"), "60.0 of 64.0; total 64.0");
}

#[test]
fn dmem_counts_what_the_container_uses_in_the_devices_own_region() {
    let library = Library::new();
    let region = format!("drm/{APU}/vram");
    let content = format!("drm/0000:03:00.0/vram 5\n{region}2 6\n{region} {}\n", bytes(4.0));
    let current = library.figure("dmem", "current", &content) + &fields(&[&region]);
    library.set(&correction("amd", &["pci", APU, "cap", &bytes(24.0), "cap-used", &current]));
    library.hip(&[Gpu::new(APU, 60.0, 64.0)]);
    assert_eq!(library.calls("memory write current none allocate 1 memory"), "20.0 of 24.0; 23.0 of 24.0");
}

#[test]
fn a_management_library_gets_the_runtimes_figures_and_does_not_decide_for_it() {
    let words = format!("tool 00000000:C5:00.0 95 96 memory tool {APU} 95.8 96 tool 0000:03:00.0 1 2 amdsmi 1");
    let expected = "1: 95.8 of 96.0; 95.8 of 96.0; 1: 95.8 of 96.0; 0: 1.0 of 2.0; 0.2 of 0.2";
    assert_eq!(strix_halo(&[]).calls(&words), expected);

    // amdsmi knows only a small carve-out, where HIP's own total stands.
    let library = Library::new();
    library.set(&library.carve_out(&[])).hip(&[Gpu::new(APU, 94.0, 95.0)]);
    assert_eq!(library.calls(&format!("memory tool {APU} 0.4 0.5")), "94.0 of 95.0; 1: 95.0 of 95.0");
}

#[test]
fn a_corrected_call_allocates_nothing() {
    let library = strix_halo(&[]);
    let runtime = library.scratch.path(hip::LIBRARY);
    let program = hip::program(hip::cc(), "benches/memory_call.c", &runtime, &library.scratch.path("timed"));
    let result: serde_json::Value = serde_json::from_str(&lines(&mut library.command(program))).unwrap();
    assert_eq!((&result["allocations"], &result["total"]), (&0.into(), &hip::gib(96.0).into()));
}
