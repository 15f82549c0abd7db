//! The figures of management libraries: amdsmi's for linked callers, and any for the Python plugin.

use core::ffi::{CStr, c_char, c_int, c_void};

use crate::device::Memory;
use crate::devices::{self, PciAddress, Vendor};
use crate::forward::{Caller, SUCCESS};
use crate::{sys, text};

const AMDSMI_NOT_INITIALISED: c_int = 32;
const AMDSMI_VRAM: c_int = 0;
const TOTAL: &CStr = c"amdsmi_get_gpu_memory_total";
const USAGE: &CStr = c"amdsmi_get_gpu_memory_usage";

/// Takes a management library's figures for the device at `pci_address`, and replaces them with
/// those that the runtime's entry points give. Returns 1 if it changed them, and else 0.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpuhook_memory(pci_address: *const c_char, free: *mut u64, total: *mut u64) -> c_int {
    // SAFETY: each pointer is null or valid, and the address ends in NUL.
    let (address, Some(free), Some(total)) = (unsafe { (text::from_c(pci_address), free.as_mut(), total.as_mut()) })
    else {
        return 0;
    };
    let own = Memory { free: *free, total: *total };
    let memory = devices::by_address(PciAddress::parse(address)).map_or(own, |device| device.memory_for_tool(own));
    (*free, *total) = (memory.free, memory.total);
    (memory != own).into()
}

export! {
    amdsmi_get_gpu_memory_total => total,
    amdsmi_get_gpu_memory_usage => usage,
}

unsafe extern "C" fn total(caller: Caller, gpu: *mut c_void, kind: c_int, result: *mut u64) -> c_int {
    // SAFETY: the arguments are those of the function named.
    unsafe { answer(caller, TOTAL, gpu, kind, result, |memory| memory.total) }
}

unsafe extern "C" fn usage(caller: Caller, gpu: *mut c_void, kind: c_int, result: *mut u64) -> c_int {
    // SAFETY: the arguments are those of the function named.
    unsafe { answer(caller, USAGE, gpu, kind, result, |memory| memory.total.saturating_sub(memory.free)) }
}

/// # Safety
/// `gpu`, `kind` and `result` are what `name` expects.
unsafe fn answer(
    caller: Caller,
    name: &'static CStr,
    gpu: *mut c_void,
    kind: c_int,
    result: *mut u64,
    figure: fn(Memory) -> u64,
) -> c_int {
    // SAFETY: both of amdsmi's memory calls take these arguments.
    let ask = |name, result| unsafe { real!(caller, name, gpu => *mut c_void, kind => c_int, result => *mut u64) };
    let status = ask(name, result).unwrap_or(AMDSMI_NOT_INITIALISED);
    if status != SUCCESS || kind != AMDSMI_VRAM || !devices::any(Vendor::Amd) {
        return status;
    }
    sys::keeping_errno(|| {
        let (mut address, mut total, mut used) = (0, 0, 0);
        // SAFETY: `amdsmi_bdf_t` is 64 bits, laid out as a `PciAddress`.
        let found =
            unsafe { real!(caller, c"amdsmi_get_gpu_device_bdf", gpu => *mut c_void, &raw mut address => *mut u64) };
        let device = devices::by_address(Some(PciAddress(address))).filter(|_| found == Some(SUCCESS))?;
        if ask(TOTAL, &raw mut total)? != SUCCESS || ask(USAGE, &raw mut used)? != SUCCESS {
            return None;
        }
        // SAFETY: amdsmi has just written there.
        *unsafe { result.as_mut() }? =
            figure(device.memory_for_tool(Memory { free: total.saturating_sub(used), total }));
        Some(())
    });
    SUCCESS
}
