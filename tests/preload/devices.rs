//! Which device a correction belongs to.

use crate::library::{APU, CARD, Library, bytes, cap, correction};
use crate::support::hip::Gpu;

fn card(pci: &str, uuid: &[u8; 16]) -> Gpu {
    Gpu { uuid: *uuid, ..Gpu::new(pci, 60.0, 64.0) }
}

#[test]
fn threads_and_their_forked_children_each_see_their_own_device() {
    let library = Library::new();
    library.set(&(library.carve_out(&[]) + &cap("amd", "0000:04:00.0", 8.0)));
    library.hip(&[Gpu::strix_halo(APU), Gpu::new(CARD, 15.0, 16.0), Gpu::new("0000:04:00.0", 15.0, 16.0)]);
    let figures = ["95.8 of 96.0", "15.0 of 16.0", "8.0 of 8.0"];
    let expected: Vec<_> = [figures[0]; 10].into_iter().chain(figures.into_iter().cycle().take(16)).collect();
    assert_eq!(library.calls("threads"), expected.join("; "));
}

#[test]
fn asking_about_another_device_decides_on_its_figures_and_keeps_the_current_one() {
    let library = Library::new();
    library.set(&library.carve_out(&[])).hip(&[Gpu::new(CARD, 15.0, 16.0), Gpu::new(APU, 97.0, 95.0)]);
    assert_eq!(library.calls("total 1 memory"), "total 96.0; 15.0 of 16.0");
}

#[test]
fn another_address_domain_or_vendor_is_left_alone() {
    let library = Library::new();
    library.hip(&[Gpu::new(CARD, 15.0, 16.0)]);
    for settings in [cap("amd", APU, 8.0), cap("amd", "0001:03:00.0", 8.0), cap("nvidia", CARD, 8.0)] {
        assert_eq!(library.set(&settings).calls("memory total 0"), "15.0 of 16.0; total 16.0", "{settings}");
    }
}

#[test]
fn a_correction_without_an_address_applies_to_a_lone_device_only() {
    let library = Library::new();
    library.set(&correction("amd", &["cap", &bytes(8.0)]));
    assert_eq!(library.hip(&[Gpu::new(CARD, 15.0, 16.0)]).calls("memory"), "8.0 of 8.0");
    assert_eq!(library.hip(&[Gpu::new(CARD, 15.0, 16.0), Gpu::strix_halo(APU)]).calls("memory"), "15.0 of 16.0");
}

#[test]
fn the_uuid_tells_apart_devices_at_one_address() {
    let library = Library::new();
    let capped = |uuid, cap| correction("amd", &["pci", CARD, "uuid", uuid, "cap", &bytes(cap)]);
    library.set(&(capped("GPU-00000000000000bb", 4.0) + &capped("GPU-00000000000000aa", 8.0)));
    library.hip(&[card(CARD, b"00000000000000aa"), card(CARD, b"00000000000000bb")]);
    assert_eq!(library.calls("total 0 total 1"), "total 8.0; total 4.0");
}

#[test]
fn partitions_that_look_alike_count_their_own_allocations() {
    let library = Library::new();
    let uuid = b"00000000000000aa";
    for (planned, seen) in [(CARD, CARD), (CARD, "0000:03:00.1"), ("0000:03:00.1", CARD)] {
        library.set(&(cap("amd", CARD, 8.0) + &cap("amd", planned, 8.0))).hip(&[card(CARD, uuid), card(seen, uuid)]);
        let figures = library.calls("memory device 1 allocate 9 memory allocate 2 memory device 0 memory");
        assert_eq!(figures, "8.0 of 8.0; 8.0 of 8.0; 6.0 of 8.0; 8.0 of 8.0", "{planned} seen as {seen}");
    }
}
