//! Runs the work that enters the container's namespaces apart from the rest of the hook, which
//! must still see the host when it writes its record.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, anyhow, bail};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, UnshareFlags};

use super::inside::Inside;

/// Calls `work` where it may mount, still seeing the host's files, with a root, a working
/// directory and a umask of its own.
pub fn run(inside: &Inside, work: impl FnOnce() -> anyhow::Result<()> + Send) -> anyhow::Result<()> {
    if rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN) {
        return in_thread(|| unshare(UnshareFlags::FS).and_then(|()| work()));
    }
    // An ordinary user's runc or crun. Only the container's user namespace gives the right to
    // mount, and only a process with one thread may join one.
    in_child(|| {
        rustix::thread::move_into_link_name_space(inside.open("ns/user")?.as_fd(), Some(LinkNameSpaceType::User))
            .context("the hook may not mount, and cannot join the container's user namespace")?;
        unshare(UnshareFlags::NEWNS)?;
        work()
    })
}

fn unshare(flags: UnshareFlags) -> anyhow::Result<()> {
    // SAFETY: only `UnshareFlags::FILES`, which no caller passes, could invalidate descriptors.
    unsafe { rustix::thread::unshare_unsafe(flags) }.context("cannot unshare")
}

fn in_thread(work: impl FnOnce() -> anyhow::Result<()> + Send) -> anyhow::Result<()> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work).context("cannot start a thread")?;
        thread.join().map_err(|_| anyhow!("mounting panicked"))?
    })
}

fn in_child(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    let (mut reader, mut writer) = io::pipe()?;
    // SAFETY: the hook's other threads only wait, holding no lock that the child takes but the
    // allocator's, which the C library releases in a child. The child never returns from here.
    let forked = unsafe { fork() }.map_err(io::Error::from);
    let ForkResult::Parent { child } = forked.context("cannot start a process")? else {
        // The runtime waits for the hook's output to close, so the child must not hold it.
        let _ = (rustix::stdio::dup2_stdout(&writer), rustix::stdio::dup2_stderr(&writer));
        let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("mounting panicked")));
        let failed = result.map_err(|error| write!(writer, "{error:#}")).is_err();
        // SAFETY: ends the child without running the parent's destructors.
        unsafe { libc::_exit(failed.into()) }
    };
    drop(writer);
    let mut cause = String::new();
    reader.read_to_string(&mut cause)?;
    match waitpid(child, None).map_err(io::Error::from)? {
        WaitStatus::Exited(_, 0) => Ok(()),
        WaitStatus::Exited(..) => bail!(cause),
        _ => bail!("the process that mounts was killed"),
    }
}
