//! Small root filesystems, made from this machine's own programs and their libraries.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use super::Run;

/// In `/bin`, linked against glibc.
const PROGRAMS: [&str; 6] = ["sh", "env", "cat", "sleep", "true", "printenv"];
/// In `/bin` too, but static: they do not load the preload library.
const APPLETS: [&str; 14] =
    ["ls", "id", "grep", "head", "stat", "touch", "mkdir", "rm", "mv", "cp", "chmod", "readlink", "wc", "tr"];

const PRINT_ENVIRONMENT: &str = r"
#include <stdio.h>
extern char **environ;
int main(void) { for (char **entry = environ; *entry; entry++) puts(*entry); }
";

pub struct Rootfs {
    pub path: PathBuf,
}

impl Rootfs {
    /// A glibc rootfs at `path`, with [`PROGRAMS`], [`APPLETS`] and a static `/bin/busybox`.
    pub fn new(path: PathBuf) -> Self {
        static LIBRARIES: OnceLock<Vec<PathBuf>> = OnceLock::new();
        let rootfs = Self { path };
        for folder in ["bin", "dev", "proc", "sys", "run", "tmp"] {
            fs::create_dir_all(rootfs.join(folder)).unwrap();
        }
        fs::set_permissions(rootfs.join("tmp"), fs::Permissions::from_mode(0o1777)).unwrap();
        rootfs.write("/etc/passwd", "root:x:0:0::/:/bin/sh\nuser:x:1000:1000::/tmp:/bin/sh\n");
        rootfs.write("/etc/group", "root:x:0:\nuser:x:1000:\n");

        let programs = PROGRAMS.map(|name| Path::new("/bin").join(name));
        for file in programs.iter().chain(LIBRARIES.get_or_init(|| libraries_of(&programs))) {
            rootfs.copy(file, file);
        }
        rootfs.copy("/bin/busybox", "/bin/busybox");
        for applet in APPLETS {
            symlink("busybox", rootfs.join("bin").join(applet)).unwrap();
        }
        rootfs
    }

    /// Where a path of the container is on the host.
    pub fn join(&self, inside: impl AsRef<Path>) -> PathBuf {
        self.path.join(inside.as_ref().strip_prefix("/").unwrap_or(inside.as_ref()))
    }

    /// Writes a file, and the folders above it.
    pub fn write(&self, inside: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::write(self.make_room(inside), content).unwrap();
        self
    }

    /// Writes an executable `sh` script.
    pub fn script(&self, inside: &str, body: &str) -> &Self {
        self.write(inside, format!("#!/bin/sh\n{body}\n"));
        fs::set_permissions(self.join(inside), fs::Permissions::from_mode(0o755)).unwrap();
        self
    }

    /// Copies one file of this machine, following symlinks.
    pub fn copy(&self, source: impl AsRef<Path>, inside: impl AsRef<Path>) -> &Self {
        // In a child: a file that this process had open for writing during another test's fork
        // could not be executed (ETXTBSY).
        Command::new("cp").arg("--remove-destination").arg(source.as_ref()).arg(self.make_room(inside)).ok();
        self
    }

    /// Copies a program or a library, and the libraries that it needs to the paths they have here.
    pub fn add_program(&self, source: impl AsRef<Path>, inside: &str) -> &Self {
        for library in libraries_of(&[source.as_ref().into()]) {
            self.copy(&library, &library);
        }
        self.copy(source, inside)
    }

    /// Compiles C with `gcc`, and adds the result with its libraries.
    pub fn compile(&self, inside: &str, source: &str, flags: &[&str]) -> &Self {
        for library in libraries_of(&[self.compile_with("gcc", inside, source, flags)]) {
            self.copy(&library, &library);
        }
        self
    }

    /// Adds `/bin/musl-env`, which prints its environment and is linked dynamically against musl.
    pub fn add_musl_env(&self) -> &Self {
        self.compile_with("musl-gcc", "/bin/musl-env", PRINT_ENVIRONMENT, &[]);
        let loader = format!("/lib/ld-musl-{}.so.1", std::env::consts::ARCH);
        self.copy(&loader, &loader)
    }

    /// Adds `/bin/static-env`, which prints its environment and is linked statically.
    pub fn add_static_env(&self) -> &Self {
        self.compile_with("musl-gcc", "/bin/static-env", PRINT_ENVIRONMENT, &["-static"]);
        self
    }

    /// Packs the rootfs into a tar file beside it, for `podman import` and the like.
    pub fn tar(&self) -> PathBuf {
        let archive = self.path.with_extension("tar");
        Command::new("tar").arg("-cf").arg(&archive).arg("-C").arg(&self.path).arg(".").ok();
        archive
    }

    fn compile_with(&self, compiler: &str, inside: &str, source: &str, flags: &[&str]) -> PathBuf {
        let output = self.make_room(inside);
        Command::new(compiler)
            .args(["-x", "c", "-", "-x", "none", "-o"])
            .arg(&output)
            .args(flags)
            .feed(source)
            .exits(0);
        output
    }

    fn make_room(&self, inside: impl AsRef<Path>) -> PathBuf {
        let path = self.join(inside);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}

fn libraries_of(programs: &[PathBuf]) -> Vec<PathBuf> {
    // `ldd` fails on a static program, which needs nothing.
    let listing = Command::new("ldd").args(programs).run().stdout;
    let needed = listing.lines().filter(|line| line.starts_with('\t'));
    let mut libraries: Vec<PathBuf> =
        needed.filter_map(|line| line.split_whitespace().find(|word| word.starts_with('/'))).map(Into::into).collect();
    libraries.sort();
    libraries.dedup();
    libraries
}

/// What a file is: its type and mode, its owner, and its content or link target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub mode: u32,
    pub owner: (u32, u32),
    pub size: usize,
    digest: u64,
}

/// Everything under `folder`, by relative path, for showing that nothing changed.
pub fn inventory(folder: &Path) -> BTreeMap<String, Entry> {
    let describe = |found: walkdir::DirEntry| {
        let (path, metadata) = (found.path(), fs::symlink_metadata(found.path()).unwrap());
        let content = if metadata.is_file() {
            fs::read(path).unwrap()
        } else {
            fs::read_link(path).unwrap_or_default().into_os_string().into_encoded_bytes()
        };
        let mut hasher = std::hash::DefaultHasher::new();
        std::hash::Hasher::write(&mut hasher, &content);
        let (owner, digest) = ((metadata.uid(), metadata.gid()), std::hash::Hasher::finish(&hasher));
        let name = path.strip_prefix(folder).unwrap().to_string_lossy().into_owned();
        (name, Entry { mode: metadata.mode(), owner, size: content.len(), digest })
    };
    walkdir::WalkDir::new(folder).into_iter().map(Result::unwrap).map(describe).collect()
}
