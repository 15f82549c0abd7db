//! Which of the container's processes a listed PID is.
//!
//! Some drivers list host PIDs and some the caller's own, and none says which. The list has to tell.

use core::ffi::{CStr, c_char, c_int, c_ulong};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{libc, loader};

const NS_GET_TGID_FROM_PIDNS: c_ulong = 0x8004_b707;
const NS_GET_TGID_IN_PIDNS: c_ulong = 0x8004_b709;

#[derive(Clone, Copy)]
pub enum Numbering {
    Host,
    Own,
}

pub struct HostNamespace {
    descriptor: c_int,
    /// NVML keeps a device node open. Where the caller shows none, as under WSL2, nor will others.
    nodes_show_users: bool,
}

impl HostNamespace {
    /// Opens `host-pidns`, beside this library.
    pub fn open() -> Option<Self> {
        let mut path = [0; 4096];
        loader::find(|object| object.is_this_library().then(|| beside(object.path, &mut path)))?;
        // SAFETY: `path` is terminated.
        let descriptor = unsafe { libc::open(path.as_ptr(), libc::O_CLOEXEC) };
        let namespace = Self { descriptor, nodes_show_users: has_node_open(libc::getpid()) == Some(true) };
        if namespace.ask(NS_GET_TGID_IN_PIDNS, libc::getpid()).is_none() {
            warn_once();
            return None;
        }
        Some(namespace)
    }

    pub fn numbering(&self, listed: &mut dyn Iterator<Item = u32>) -> Numbering {
        static PROVEN_HOST: AtomicBool = AtomicBool::new(false);
        let (mut fits_host, mut lists_caller) = (false, false);
        for pid in listed {
            if PROVEN_HOST.load(Relaxed) {
                break;
            }
            lists_caller |= pid == libc::getpid();
            if self.host_to_own(pid).is_some_and(|own| self.may_use_gpu(own)) {
                fits_host = true;
                PROVEN_HOST.fetch_or(self.own_pid(pid, Numbering::Own).is_none(), Relaxed);
            }
        }
        if PROVEN_HOST.load(Relaxed) || (fits_host && !lists_caller) { Numbering::Host } else { Numbering::Own }
    }

    /// `None` for a process outside the container, or one that has gone.
    pub fn own_pid(&self, listed: u32, numbering: Numbering) -> Option<u32> {
        match numbering {
            Numbering::Host => self.host_to_own(listed),
            Numbering::Own => self
                .convert(listed, NS_GET_TGID_IN_PIDNS, NS_GET_TGID_FROM_PIDNS)
                .and_then(|_| self.may_use_gpu(listed).then_some(listed)),
        }
    }

    fn host_to_own(&self, pid: u32) -> Option<u32> {
        self.convert(pid, NS_GET_TGID_FROM_PIDNS, NS_GET_TGID_IN_PIDNS)
    }

    /// The kernel also takes a thread's id, but only a process's comes back unchanged.
    fn convert(&self, pid: u32, there: c_ulong, back: c_ulong) -> Option<u32> {
        self.ask(there, pid).filter(|&converted| self.ask(back, converted) == Some(pid))
    }

    fn ask(&self, request: c_ulong, pid: u32) -> Option<u32> {
        // SAFETY: the request takes a PID by value and touches no memory.
        let answer = unsafe { libc::ioctl(self.descriptor, request, c_ulong::from(pid)) };
        u32::try_from(answer).ok().filter(|&pid| pid != 0)
    }

    fn may_use_gpu(&self, pid: u32) -> bool {
        !self.nodes_show_users || has_node_open(pid) != Some(false)
    }
}

impl Drop for HostNamespace {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's own, or -1.
        unsafe { libc::close(self.descriptor) };
    }
}

fn beside(library: *const c_char, path: &mut [c_char]) {
    // SAFETY: the loader's path is terminated, and `snprintf` keeps to the size that it is given.
    unsafe {
        let folder = CStr::from_ptr(library).to_bytes().iter().rposition(|&byte| byte == b'/').map_or(0, |at| at + 1);
        libc::snprintf(path.as_mut_ptr(), path.len(), c"%.*shost-pidns".as_ptr(), folder as c_int, library);
    }
}

/// Whether a process has a `/dev/nvidia*` open. `None` if that is not the caller's to see.
fn has_node_open(pid: u32) -> Option<bool> {
    const NODE: &[u8] = b"/dev/nvidia";
    let (mut path, mut target, mut answer) = ([0; 32], [0; NODE.len()], None);
    // SAFETY: each buffer goes with its size, and the folder is used only until it is closed.
    unsafe {
        libc::snprintf(path.as_mut_ptr(), path.len(), c"/proc/%u/fd".as_ptr(), pid);
        let folder = libc::opendir(path.as_ptr());
        if folder.is_null() {
            return None;
        }
        while answer != Some(true) {
            let entry = libc::readdir(folder);
            if entry.is_null() {
                break;
            }
            let length =
                libc::readlinkat(libc::dirfd(folder), &raw const (*entry).name, target.as_mut_ptr(), NODE.len());
            if let Ok(length) = usize::try_from(length) {
                answer = Some(length == NODE.len() && target == NODE);
            }
        }
        libc::closedir(folder);
    }
    answer
}

fn warn_once() {
    const WARNING: &[u8] =
        b"gpuhook: warning: process-memory cannot translate PIDs through host-pidns; NVML's own lists stand\n";
    static WARNED: AtomicBool = AtomicBool::new(false);
    if !WARNED.swap(true, Relaxed) {
        // SAFETY: the text goes with its size.
        unsafe { libc::write(2, WARNING.as_ptr(), WARNING.len()) };
    }
}
