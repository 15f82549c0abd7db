//! Lets the container start when gpuhook's own work fails, panics, crashes or overruns.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use anyhow::anyhow;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::base::logging;
use crate::pipeline::Context;

/// Leaves half a second of the five that a hook may take.
const DEADLINE: libc::timeval = libc::timeval { tv_sec: 4, tv_usec: 500_000 };
const NEVER: libc::timeval = libc::timeval { tv_sec: 0, tv_usec: 0 };
/// The deadline, an allocation that fails, and crashes.
const CAUGHT: [Signal; 4] = [Signal::SIGALRM, Signal::SIGABRT, Signal::SIGSEGV, Signal::SIGBUS];
/// A closed log and a file size limit are then mere errors.
const IGNORED: [Signal; 2] = [Signal::SIGPIPE, Signal::SIGXFSZ];

/// What lets the container start unchanged. It runs in a signal handler, so it may neither
/// allocate nor lock. If it returns, the process ends with success.
type Fallback<'a> = &'a (dyn Fn() + Sync);

static FALLBACK: AtomicPtr<Fallback> = AtomicPtr::new(ptr::null_mut());
static STRICT: AtomicBool = AtomicBool::new(false);

/// Says that the operator has set `on_error = "fail"`.
pub fn set_strict(strict: bool) {
    STRICT.store(strict, Ordering::Relaxed);
}

/// Runs `work`. Its failure is logged and gives `Ok(None)`, unless the operator wants it to fail
/// the container. Afterwards every signal is handled as it was before.
pub fn run<T>(
    context: &Context,
    fallback: Fallback,
    work: impl FnOnce() -> anyhow::Result<T>,
) -> anyhow::Result<Option<T>> {
    let _armed = Armed::new(&fallback);
    // The default hook prints to stderr, which may be the container's, as `RUST_BACKTRACE` says.
    std::panic::set_hook(Box::new(|panic| log::error!("{panic}; please report this bug")));
    match catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("gpuhook panicked"))) {
        Ok(result) => Ok(Some(result)),
        Err(cause) if catch_unwind(AssertUnwindSafe(|| context.config().fail_on_error)).unwrap_or(false) => {
            Err(anyhow!("{cause:#} (on_error = \"fail\" stops the container)"))
        }
        Err(cause) => {
            log::error!("{cause:#}; the container starts unchanged");
            Ok(None)
        }
    }
}

/// The actions that were replaced.
struct Armed([Option<SigAction>; CAUGHT.len()], [Option<SigAction>; IGNORED.len()]);

impl Armed {
    /// The caller keeps `fallback` alive until the result is dropped.
    fn new(fallback: &Fallback) -> Self {
        FALLBACK.store(ptr::from_ref(fallback).cast_mut().cast(), Ordering::SeqCst);
        use_spare_stack();
        let caught = CAUGHT.map(|signal| handle(signal, SigHandler::Handler(give_up)));
        let armed = Self(caught, IGNORED.map(|signal| handle(signal, SigHandler::SigIgn)));
        set_timer(DEADLINE);
        armed
    }
}

impl Drop for Armed {
    fn drop(&mut self) {
        set_timer(NEVER);
        for (signal, action) in CAUGHT.into_iter().zip(&self.0).chain(IGNORED.into_iter().zip(&self.1)) {
            // SAFETY: each action is what the kernel gave for that signal.
            action.inspect(|action| _ = unsafe { sigaction(signal, action) });
        }
        FALLBACK.store(ptr::null_mut(), Ordering::SeqCst);
    }
}

/// Gives the handler a stack of its own, since the fault may be that the usual one has run out.
fn use_spare_stack() {
    const SIZE: usize = 64 << 10;
    static mut STACK: [u8; SIZE] = [0; SIZE];
    let stack = libc::stack_t { ss_sp: (&raw mut STACK).cast(), ss_flags: 0, ss_size: SIZE };
    // SAFETY: nothing else uses `STACK`, which lasts as long as the process, and only one thread is guarded.
    unsafe { libc::sigaltstack(&stack, ptr::null_mut()) };
}

/// Returns the action that was replaced.
fn handle(signal: Signal, handler: SigHandler) -> Option<SigAction> {
    // NODEFER: a runtime that the fallback starts must not inherit a blocked signal.
    let action =
        SigAction::new(handler, SaFlags::SA_NODEFER | SaFlags::SA_RESETHAND | SaFlags::SA_ONSTACK, SigSet::empty());
    // SAFETY: the only handler is `give_up`, which neither allocates nor locks.
    unsafe { sigaction(signal, &action) }.ok()
}

fn set_timer(it_value: libc::timeval) {
    let timer = libc::itimerval { it_interval: NEVER, it_value };
    // SAFETY: `timer` is live, and the old value is not asked for.
    unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut()) };
}

extern "C" fn give_up(signal: libc::c_int) {
    set_timer(NEVER);
    let strict = STRICT.load(Ordering::Relaxed);
    logging::from_signal_handler(&[
        if signal == libc::SIGALRM { "gave up after 4.5 s" } else { "crashed, or ran out of memory" },
        if strict { " (on_error = \"fail\" stops the container)" } else { "; the container starts unchanged" },
    ]);
    // SAFETY: the pointer is null, or `run` is still on the stack and holds what it points to.
    if let Some(fallback) = unsafe { FALLBACK.swap(ptr::null_mut(), Ordering::SeqCst).as_ref() }.filter(|_| !strict) {
        IGNORED.into_iter().for_each(|signal| _ = handle(signal, SigHandler::SigDfl));
        fallback();
    }
    // SAFETY: ends the process at once, which is safe in a signal handler.
    unsafe { libc::_exit(strict.into()) }
}
