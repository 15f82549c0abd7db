//! Finds the real runtime, never gpuhook itself, and replaces this process with it.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use anyhow::bail;
use libc::c_char;

/// The runtimes that gpuhook has handed this call to. One that calls gpuhook back, as NVIDIA's
/// runtime or a script may, is not given it again.
pub const TRIED: &str = "GPUHOOK_RUNTIMES_TRIED";
const DEFAULTS: [&str; 2] = ["runc", "crun"];
/// Searched after `PATH`, which an engine may leave empty.
const FOLDERS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// All that `execve` needs, made beforehand so that a signal handler can call it.
pub struct Runtime {
    path: CString,
    args: Strings,
    env: Strings,
}

impl Runtime {
    pub fn find(named: Option<&OsStr>, args: &[OsString]) -> anyhow::Result<Self> {
        let tried = std::env::var_os(TRIED).unwrap_or_default();
        let own = own_path().and_then(|path| rustix::fs::stat(path).ok()).map(|own| (own.st_dev, own.st_ino));
        let leads_back = |(path, identity): &(PathBuf, _)| {
            Some(*identity) == own || std::env::split_paths(&tried).any(|old| old == *path)
        };
        let mut chosen = named.into_iter().flat_map(programs).peekable();
        if let Some(name) = named.filter(|_| chosen.peek().is_none()) {
            bail!("cannot find the runtime {}; install it, or give its path with --runtime", name.display());
        }
        let defaults = DEFAULTS.into_iter().map(OsStr::new).flat_map(programs);
        let Some((path, _)) = chosen.chain(defaults).find(|program| !leads_back(program)) else {
            bail!(
                "cannot find runc or crun, other than by way of gpuhook itself; give the real one's path with --runtime"
            );
        };

        let mut marker = OsString::from(TRIED);
        marker.extend([OsStr::new("="), &tried, OsStr::new(if tried.is_empty() { "" } else { ":" }), path.as_os_str()]);
        let env = std::env::vars_os().filter(|(name, _)| name != TRIED).map(|(mut entry, value)| {
            entry.extend([OsStr::new("="), &value]);
            entry
        });
        Ok(Self {
            args: Strings::new([path.clone().into_os_string()].into_iter().chain(args.iter().cloned())),
            env: Strings::new(env.chain([marker])),
            path: CString::new(path.into_os_string().into_vec())?,
        })
    }

    pub fn path(&self) -> &Path {
        OsStr::from_bytes(self.path.as_bytes()).as_ref()
    }

    pub fn name(&self) -> Option<String> {
        Some(self.path().file_name()?.to_string_lossy().into_owned())
    }

    /// Not `Command::exec`, which resets `SIGPIPE` and allocates.
    pub fn exec(&self) -> io::Error {
        // SAFETY: the path is terminated, and both lists hold terminated strings and end in a null.
        unsafe { libc::execve(self.path.as_ptr(), self.args.pointers.as_ptr(), self.env.pointers.as_ptr()) };
        io::Error::last_os_error()
    }

    pub fn exec_or_exit(&self) {
        self.exec();
        // SAFETY: ends the process at once, which is safe in a signal handler.
        unsafe { libc::_exit(1) }
    }
}

/// What this program was started by. The C library has it at hand, where rustix would ask the kernel.
fn own_path() -> Option<&'static CStr> {
    // SAFETY: the entry is null, or a terminated string that lasts as long as the process.
    unsafe { NonNull::new(libc::getauxval(libc::AT_EXECFN) as *mut c_char).map(|path| CStr::from_ptr(path.as_ptr())) }
}

/// The executable files that `name` can mean, each with its device and inode.
fn programs(name: &OsStr) -> impl Iterator<Item = (PathBuf, (u64, u64))> {
    let candidates: Vec<PathBuf> = if name.as_bytes().contains(&b'/') {
        vec![name.into()]
    } else {
        let path = std::env::var_os("PATH").unwrap_or_default();
        // A relative folder would be looked for in the bundle.
        let folders =
            std::env::split_paths(&path).chain(std::env::split_paths(FOLDERS)).filter(|folder| folder.is_absolute());
        folders.map(|folder| folder.join(name)).collect()
    };
    candidates.into_iter().filter_map(|path| {
        let found = path.metadata().ok().filter(|found| found.is_file() && found.mode() & 0o111 != 0)?;
        Some((path, (found.dev(), found.ino())))
    })
}

/// A list of strings as C takes it.
struct Strings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

// SAFETY: the pointers are into `_owned`, and neither is ever changed.
unsafe impl Sync for Strings {}

impl Strings {
    fn new(strings: impl Iterator<Item = OsString>) -> Self {
        // Arguments and variables came from the kernel, so none holds a NUL.
        let owned: Vec<CString> = strings.filter_map(|string| CString::new(string.into_vec()).ok()).collect();
        Self { pointers: owned.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect(), _owned: owned }
    }
}
