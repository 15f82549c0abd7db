//! Writes a registration's files, and takes them back: to the original bytes, or around what the
//! user has changed since.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::changes::{Changes, Role};
use super::content::Content;
use super::document::Document;
use super::manifest::{Backup, Edit, FileRecord};
use super::plan::{Edited, HEADER, Setting};

pub struct Files<'a> {
    pub changes: &'a mut Changes,
    /// The engine's own folder. Backups go there, since some drop-in folders are read whatever
    /// the names in them.
    pub backups: PathBuf,
    /// Files that another engine's registration needs as well.
    pub shared: Vec<PathBuf>,
    pub notes: &'a mut Vec<String>,
}

impl Files<'_> {
    pub fn write(&mut self, path: &Path, content: Content) -> anyhow::Result<FileRecord> {
        let foreign = |old: &Content| old.bytes() != content.bytes() && !self.shared.iter().any(|file| file == path);
        let backup = self.changes.read(path)?.filter(foreign).map(|old| self.back_up(path, old));
        let record = FileRecord { path: path.into(), sha256: content.sha256(), backup, edits: Vec::new() };
        self.changes.set(path, Role::Engine, Some(content));
        Ok(record)
    }

    /// `None` when the file says it all already. `earlier` is the record that has just been undone.
    pub fn edit(&mut self, file: &Edited, earlier: Option<&FileRecord>) -> anyhow::Result<Option<FileRecord>> {
        let (target, shown) = (self.changes.root.follow(&file.path), self.changes.root.join(&file.path));
        let fresh = apply(Document::parse(&shown, file.initial.as_bytes())?, &file.settings)?;
        // A drop-in whose manifest was lost is still gpuhook's to remove.
        let is_ours = |found: &Document| file.initial.starts_with(HEADER) && found.bytes() == fresh.0.bytes();
        let (old, (document, edits)) = match self.changes.document(&file.path)?.filter(|found| !is_ours(found)) {
            Some(found) => (self.changes.read(&target)?, apply(found, &file.settings)?),
            None => (None, fresh),
        };
        if edits.is_empty() {
            return Ok(None);
        }
        // Undoing and redoing may move lines in a file that the user has touched, to no purpose.
        if let (Some(earlier), Some(current)) = (earlier, self.changes.on_disk(&target)?)
            && Document::parse(&shown, current.bytes())?.value() == document.value()
        {
            self.changes.set(&target, Role::Engine, Some(current));
            if let Some(backup) = &earlier.backup {
                self.changes.set(&backup.path, Role::Backup, self.changes.on_disk(&backup.path)?);
            }
            return Ok(Some(earlier.clone()));
        }
        let content = Content::replacing(old.as_ref(), document.bytes());
        let backup = old.map(|old| self.back_up(&file.path, old));
        let record = FileRecord { path: file.path.clone(), sha256: content.sha256(), backup, edits };
        self.changes.set(&target, Role::Engine, Some(content));
        Ok(Some(record))
    }

    pub fn undo(&mut self, record: &FileRecord) -> anyhow::Result<()> {
        let is_whole = record.edits.is_empty();
        if is_whole && self.shared.contains(&record.path) {
            return Ok(());
        }
        let target = if is_whole { record.path.clone() } else { self.changes.root.follow(&record.path) };
        let mut original = None;
        if let Some(backup) = &record.backup {
            original = self.changes.read(&backup.path)?.filter(|content| content.sha256() == backup.sha256);
            if original.is_some() {
                self.changes.set(&backup.path, Role::Backup, None);
            }
        }
        let Some(current) = self.changes.read(&target)? else { return Ok(()) };
        let untouched = current.sha256() == record.sha256;
        let restored = if is_whole {
            if !untouched {
                let saved = self.beside(&record.path, "gpuhook-saved");
                let [path, copy] = [&record.path, &saved].map(|path| self.changes.root.join(path));
                self.notes.push(format!("Your changes to {} are kept in {}.", path.display(), copy.display()));
                self.changes.set(&saved, Role::Backup, Some(current));
            }
            original
        } else if untouched && original.is_some() == record.backup.is_some() {
            original.map(|original| Content::replacing(Some(&current), original.bytes()))
        } else {
            let bytes = current.bytes().strip_prefix(HEADER.as_bytes()).unwrap_or(current.bytes());
            let mut document = Document::parse(&self.changes.root.join(&record.path), bytes)?;
            record.edits.iter().rev().try_for_each(|edit| revert(&mut document, edit))?;
            Some(Content::replacing(Some(&current), document.bytes()))
        };
        self.changes.set(&target, Role::Engine, restored);
        Ok(())
    }

    fn back_up(&mut self, path: &Path, content: Content) -> Backup {
        let backup = Backup { path: self.beside(path, "gpuhook-backup"), sha256: content.sha256() };
        self.changes.set(&backup.path, Role::Backup, Some(content));
        backup
    }

    fn beside(&self, path: &Path, extension: &str) -> PathBuf {
        let relative = path.strip_prefix(&self.backups).unwrap_or(path).to_string_lossy();
        self.backups.join(format!("{}.{extension}", relative.trim_start_matches('/').replace('/', "-")))
    }
}

fn apply(mut document: Document, settings: &[Setting]) -> anyhow::Result<(Document, Vec<Edit>)> {
    let mut edits = Vec::new();
    for setting in settings {
        let (keys, before) = (setting.keys.clone(), document.get(&setting.keys).cloned());
        if before.as_ref() != Some(&setting.value) {
            let existing = (1..=keys.len()).take_while(|&depth| document.get(&keys[..depth]).is_some()).count();
            document.set(&keys, Some(&setting.value))?;
            edits.push(Edit { keys, existing, before, after: setting.value.clone(), required: setting.required });
        }
    }
    Ok((document, edits))
}

/// Takes back one edit, unless the user has changed that key since.
fn revert(document: &mut Document, edit: &Edit) -> anyhow::Result<()> {
    let size = |document: &Document, depth: usize| {
        document.get(&edit.keys[..depth]).and_then(Value::as_object).map(|table| table.len())
    };
    let needed = edit.required && size(document, edit.keys.len().saturating_sub(1)) > Some(1);
    if document.get(&edit.keys) != Some(&edit.after) || needed {
        return Ok(());
    }
    document.set(&edit.keys, edit.before.as_ref())?;
    for depth in (edit.existing + 1..edit.keys.len()).rev() {
        if size(document, depth) == Some(0) {
            document.set(&edit.keys[..depth], None)?;
        }
    }
    Ok(())
}
