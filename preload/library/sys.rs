//! System calls, made directly: they leave `errno` alone, are no cancellation points, and no other
//! preloaded library stands in their way.

use core::arch::asm;
use core::ffi::{CStr, c_int, c_ulong};
use core::mem::MaybeUninit;
use core::slice;

#[cfg(target_arch = "x86_64")]
mod number {
    pub const READ: usize = 0;
    pub const WRITE: usize = 1;
    pub const CLOSE: usize = 3;
    pub const MMAP: usize = 9;
    pub const SIGPROCMASK: usize = 14;
    pub const GETPID: usize = 39;
    pub const GETPPID: usize = 110;
    pub const GETSID: usize = 124;
    pub const SIGTIMEDWAIT: usize = 128;
    pub const PRCTL: usize = 157;
    pub const OPENAT: usize = 257;
}

#[cfg(target_arch = "aarch64")]
mod number {
    pub const OPENAT: usize = 56;
    pub const CLOSE: usize = 57;
    pub const READ: usize = 63;
    pub const WRITE: usize = 64;
    pub const SIGPROCMASK: usize = 135;
    pub const SIGTIMEDWAIT: usize = 137;
    pub const GETSID: usize = 156;
    pub const PRCTL: usize = 167;
    pub const GETPID: usize = 172;
    pub const GETPPID: usize = 173;
    pub const MMAP: usize = 222;
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("the preload library supports x86_64 and aarch64");

const EINTR: isize = 4;
const EPIPE: isize = 32;

unsafe extern "C" {
    safe fn getauxval(kind: c_ulong) -> c_ulong;
    safe fn __errno_location() -> *mut c_int;
}

/// # Safety
/// The arguments must be what the call expects. Those left out are zero.
unsafe fn call<const N: usize>(number: usize, given: [usize; N]) -> Result<usize, isize> {
    let at = |index: usize| given.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the arguments.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") at(0), in("rsi") at(1), in("rdx") at(2),
            in("r10") at(3), in("r8") at(4), in("r9") at(5), lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") at(0) => result, in("x1") at(1), in("x2") at(2),
            in("x3") at(3), in("x4") at(4), in("x5") at(5), options(nostack));
    }
    if (-4095..0).contains(&result) { Err(-result) } else { Ok(result as usize) }
}

pub fn trap() -> ! {
    // SAFETY: an undefined instruction ends the process.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ud2", options(noreturn));
        #[cfg(target_arch = "aarch64")]
        asm!("udf 0", options(noreturn));
    }
}

/// Whether the process gained privileges at `exec`.
pub fn is_secure() -> bool {
    const AT_SECURE: c_ulong = 23;
    getauxval(AT_SECURE) != 0
}

pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let errno = __errno_location();
    // SAFETY: the C library returns this thread's own variable.
    let before = unsafe { *errno };
    let result = work();
    // SAFETY: as above.
    unsafe { *errno = before };
    result
}

/// The start of a file, by a single `read`: enough for a regular file, and for a kernel's short ones.
pub fn read<'a>(path: &CStr, buffer: &'a mut [MaybeUninit<u8>]) -> Option<&'a [u8]> {
    const AT_FDCWD: isize = -100;
    const CLOEXEC_NONBLOCK_NOCTTY: usize = 0o2004400;
    // SAFETY: the path ends in NUL, and the kernel fills as much of the buffer as it reports.
    unsafe {
        let file = call(number::OPENAT, [AT_FDCWD as usize, path.as_ptr() as usize, CLOEXEC_NONBLOCK_NOCTTY]).ok()?;
        let length = call(number::READ, [file, buffer.as_mut_ptr() as usize, buffer.len()]);
        let _ = call(number::CLOSE, [file]);
        Some(slice::from_raw_parts(buffer.as_ptr().cast(), length.ok()?))
    }
}

/// Zeroed memory that is never given back. Pages cost nothing until they are touched.
pub fn reserve<T>(count: usize) -> Option<&'static mut [MaybeUninit<T>]> {
    const READ_WRITE: usize = 3;
    const PRIVATE_ANONYMOUS: usize = 0x22;
    let bytes = count.checked_mul(size_of::<T>())?.max(1);
    // SAFETY: a new mapping of that size is aligned to a page and belongs to nobody else.
    unsafe {
        let start = call(number::MMAP, [0, bytes, READ_WRITE, PRIVATE_ANONYMOUS, usize::MAX]).ok()?;
        Some(slice::from_raw_parts_mut(start as *mut _, count))
    }
}

/// Writes to stderr. Neither a closed pipe nor a background terminal raises a signal.
pub fn print(mut text: &[u8]) {
    const PIPE: u64 = 1 << (13 - 1);
    const TTOU: u64 = 1 << (22 - 1);
    const BLOCK: usize = 0;
    const SET: usize = 2;
    let (quiet, pipe, no_wait, mut before) = (PIPE | TTOU, PIPE, [0u64; 2], 0u64);
    // SAFETY: each pointer is to a local of the size that the kernel expects.
    unsafe {
        if call(number::SIGPROCMASK, [BLOCK, &raw const quiet as usize, &raw mut before as usize, 8]).is_err() {
            return;
        }
        while !text.is_empty() {
            match call(number::WRITE, [2, text.as_ptr() as usize, text.len()]) {
                Ok(written @ 1..) => text = text.get(written..).unwrap_or_default(),
                Err(EINTR) => {}
                Err(EPIPE) => {
                    let _ = call(number::SIGTIMEDWAIT, [&raw const pipe as usize, 0, &raw const no_wait as usize, 8]);
                    break;
                }
                _ => break,
            }
        }
        let _ = call(number::SIGPROCMASK, [SET, &raw const before as usize, 0, 8]);
    }
}

pub fn process_id() -> u64 {
    // SAFETY: the call takes no argument.
    unsafe { call(number::GETPID, []) }.unwrap_or(0) as u64
}

pub fn parent_id() -> u64 {
    // SAFETY: the call takes no argument.
    unsafe { call(number::GETPPID, []) }.unwrap_or(0) as u64
}

pub fn session_of(process: u64) -> Option<u64> {
    // SAFETY: the call takes no pointer.
    unsafe { call(number::GETSID, [process as usize]) }.ok().map(|session| session as u64)
}

/// Makes the process a subreaper, and tells whether it was one before.
pub fn swap_subreaper() -> bool {
    const SET: usize = 36;
    const GET: usize = 37;
    let mut before: c_int = 0;
    // SAFETY: the one pointer is to an `int`, as the kernel expects.
    unsafe {
        let _ = call(number::PRCTL, [GET, &raw mut before as usize]);
        let _ = call(number::PRCTL, [SET, 1]);
    }
    before != 0
}
