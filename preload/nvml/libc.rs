//! What the library imports. Each name is in glibc 2.17's `libc.so.6` and in musl.

use core::ffi::{c_char, c_int, c_long, c_ulong, c_void};

pub const O_CLOEXEC: c_int = 0o2_000_000;
#[cfg(target_arch = "x86_64")]
const SYS_GETTID: c_long = 186;
#[cfg(target_arch = "aarch64")]
const SYS_GETTID: c_long = 178;

#[repr(C)]
pub struct Dirent {
    _head: [u8; 19],
    pub name: c_char,
}

/// The start of `struct dl_phdr_info`.
#[repr(C)]
pub struct PhdrInfo {
    pub base: usize,
    pub name: *const c_char,
    pub headers: *const ProgramHeader,
    pub count: u16,
}

#[repr(C)]
pub struct ProgramHeader {
    pub kind: u32,
    _flags: u32,
    _offset: usize,
    pub address: usize,
    _rest: [usize; 4],
}

unsafe extern "C" {
    pub safe fn abort() -> !;
    pub safe fn calloc(count: usize, size: usize) -> *mut c_void;
    pub fn close(descriptor: c_int) -> c_int;
    pub fn closedir(folder: *mut c_void) -> c_int;
    pub fn dirfd(folder: *mut c_void) -> c_int;
    pub fn dl_iterate_phdr(visit: extern "C" fn(&PhdrInfo, usize, *mut c_void) -> c_int, data: *mut c_void) -> c_int;
    pub fn free(block: *mut c_void);
    pub safe fn getauxval(kind: c_ulong) -> usize;
    pub safe fn getpid() -> u32;
    pub fn ioctl(descriptor: c_int, request: c_ulong, ...) -> c_int;
    pub fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    pub fn opendir(path: *const c_char) -> *mut c_void;
    pub fn readdir(folder: *mut c_void) -> *const Dirent;
    pub fn readlinkat(folder: c_int, name: *const c_char, target: *mut u8, size: usize) -> isize;
    pub fn snprintf(text: *mut c_char, size: usize, format: *const c_char, ...) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
    pub fn write(descriptor: c_int, text: *const u8, size: usize) -> isize;
}

/// glibc has had a function for it only since 2.30.
pub fn gettid() -> u32 {
    // SAFETY: the call takes no arguments and cannot fail.
    unsafe { syscall(SYS_GETTID) as u32 }
}
