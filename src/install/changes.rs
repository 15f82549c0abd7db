//! Changes to files, gathered before any is made, so that they can be shown, or made all or none.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail};
use nix::unistd::{getegid, geteuid};
use rustix::fs::XattrFlags;
use sha2::{Digest, Sha256};

use super::config_file::ConfigFile;
use super::root::Root;
use crate::base::{BadInput, atomic};

/// The limit on every file but gpuhook's own binary.
const LARGEST_FILE: u64 = 1 << 20;

/// What a file is for. Each role needs those before it, so files appear in this order and go in
/// the reverse: an engine never finds a registration that names a missing program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Binary,
    Launcher,
    Backup,
    Manifest,
    /// A file that an engine or systemd reads.
    Engine,
}

pub struct Change {
    /// On this machine.
    pub path: PathBuf,
    pub role: Role,
    pub before: Option<Content>,
    pub after: Option<Content>,
}

/// A view of the root in which the pending changes have been made.
pub struct Changes {
    pub root: Root,
    pending: BTreeMap<PathBuf, (Role, Option<Content>)>,
    /// Each is removed afterwards if it is empty.
    pub created_folders: BTreeSet<PathBuf>,
}

impl Changes {
    pub fn new(root: Root) -> Self {
        Self { root, pending: BTreeMap::new(), created_folders: BTreeSet::new() }
    }

    pub fn set(&mut self, path: &Path, role: Role, content: Option<Content>) {
        self.pending.insert(path.into(), (role, content));
    }

    pub fn read(&self, path: &Path) -> anyhow::Result<Option<Content>> {
        match self.pending.get(path) {
            Some((_, content)) => Ok(content.clone()),
            None => self.on_disk(path),
        }
    }

    pub fn on_disk(&self, path: &Path) -> anyhow::Result<Option<Content>> {
        Content::read(&self.root.locate_entry(path), LARGEST_FILE)
    }

    /// Parses the configuration file that `path` leads to, if there is one.
    pub fn config_file(&self, path: &Path) -> anyhow::Result<Option<ConfigFile>> {
        let shown = self.root.join(path);
        match self.read(&self.root.follow(path))? {
            Some(Content::File { bytes, .. }) => ConfigFile::parse(&shown, &bytes).map(Some),
            None if !self.root.locate_entry(path).is_symlink() => Ok(None),
            _ => {
                let (link, target) = (shown.display(), self.root.locate(path).display().to_string());
                bail!(BadInput(format!("{link} is a symlink that leads to no file ({target}); mend or remove it")))
            }
        }
    }

    /// The folders above the files that are to be written.
    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        let written = self.pending.iter().filter(|(_, (_, content))| content.is_some());
        written.flat_map(|(path, _)| path.ancestors().skip(1))
    }

    /// The changes that alter something, in a safe order.
    pub fn list(&self) -> anyhow::Result<Vec<Change>> {
        let mut changes = Vec::new();
        for (path, (role, after)) in &self.pending {
            let path = self.root.locate_entry(path);
            let before = Content::read(&path, if *role == Role::Binary { u64::MAX } else { LARGEST_FILE })?;
            if before != *after {
                changes.push(Change { path, role: *role, before, after: after.clone() });
            }
        }
        changes.sort_by_key(|change| match change.after {
            Some(_) => (0, change.role as i8),
            None => (1, -(change.role as i8)),
        });
        Ok(changes)
    }

    /// Makes `changes`. After a failure, those already made are taken back.
    pub fn commit(&self, changes: &[Change]) -> anyhow::Result<()> {
        let mut result = Ok(());
        for (done, change) in changes.iter().enumerate() {
            result = store(&change.path, change.after.as_ref(), &self.label_source(change))
                .with_context(|| format!("cannot write {}", change.path.display()));
            if result.is_err() {
                for change in changes[..done].iter().rev() {
                    if let Err(error) = store(&change.path, change.before.as_ref(), &self.label_source(change)) {
                        log::error!("cannot put {} back as it was: {error}", change.path.display());
                    }
                }
                break;
            }
        }
        for folder in self.created_folders.iter().rev() {
            // Fails, as it should, for a folder that is in use.
            let _ = fs::remove_dir(self.root.locate_entry(folder));
        }
        result
    }

    /// Whose SELinux label a file gets. In `/usr/local/lib` a program would be labelled as a library, which a
    /// confined engine may not run, and then no container would start.
    fn label_source(&self, change: &Change) -> PathBuf {
        match change.role {
            Role::Binary | Role::Launcher => self.root.locate("/usr/bin"),
            _ => change.path.clone(),
        }
    }
}

/// One file or symlink, read whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    File { bytes: Vec<u8>, mode: u32, owner: (u32, u32) },
    Symlink(PathBuf),
}

impl Content {
    pub fn new(bytes: impl Into<Vec<u8>>, mode: u32) -> Self {
        Self::File { bytes: bytes.into(), mode, owner: (geteuid().as_raw(), getegid().as_raw()) }
    }

    /// `bytes`, with the mode and owner of the file that they replace.
    pub fn replacing(old: Option<&Self>, bytes: impl Into<Vec<u8>>) -> Self {
        match old {
            Some(&Self::File { mode, owner, .. }) => Self::File { bytes: bytes.into(), mode, owner },
            _ => Self::new(bytes, 0o644),
        }
    }

    /// A file's bytes, or a symlink's target.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::File { bytes, .. } => bytes,
            Self::Symlink(target) => target.as_os_str().as_encoded_bytes(),
        }
    }

    pub fn sha256(&self) -> String {
        Sha256::digest(self.bytes()).iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Reads the entry at `path`, which may hold at most `limit` bytes.
    pub fn read(path: &Path, limit: u64) -> anyhow::Result<Option<Self>> {
        let failed = || format!("cannot read {}", path.display());
        let refused = |why: String| Err(BadInput(format!("{} {why}; it was left alone", path.display())).into());
        let metadata = match fs::symlink_metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.with_context(failed)?,
        };
        if metadata.is_symlink() {
            return Ok(Some(Self::Symlink(fs::read_link(path).with_context(failed)?)));
        } else if !metadata.is_file() {
            return refused("is not a regular file".into());
        } else if metadata.len() > limit {
            return refused(format!("is larger than the limit of {} MiB", limit >> 20));
        }
        let mut bytes = Vec::with_capacity(metadata.len() as usize);
        File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)).with_context(failed)?;
        Ok(Some(Self::File { bytes, mode: metadata.mode() & 0o7777, owner: (metadata.uid(), metadata.gid()) }))
    }
}

/// Makes `path` hold `content` atomically, or removes it, and waits until that is on the disk.
fn store(path: &Path, content: Option<&Content>, label_source: &Path) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut names = tempfile::Builder::new();
    names.prefix(atomic::TEMPORARY_PREFIX);
    content.map_or(Ok(()), |_| atomic::create_folders(folder))?;
    match content {
        None => fs::remove_file(path)?,
        Some(Content::Symlink(target)) => names.make_in(folder, |name| symlink(target, name))?.persist(path)?,
        Some(Content::File { bytes, mode, owner }) => {
            let mut file = names.tempfile_in(folder)?;
            file.write_all(bytes)?;
            fchown(&file, Some(owner.0), Some(owner.1))?;
            // These decide who may use a file.
            for (name, source) in [("security.selinux", label_source), ("system.posix_acl_access", path)] {
                let mut value = [0; 4096];
                if let Ok(length) = rustix::fs::lgetxattr(source, name, &mut value[..]) {
                    // Where policy forbids this, the folder's default applies, as it does for any editor.
                    let _ = rustix::fs::fsetxattr(&file, name, &value[..length], XattrFlags::empty());
                }
            }
            file.as_file().set_permissions(Permissions::from_mode(*mode))?;
            file.as_file().sync_all()?;
            // Closed before it is renamed: a program that is open for writing cannot be executed.
            file.into_temp_path().persist(path)?;
        }
    }
    File::open(folder)?.sync_all()
}
