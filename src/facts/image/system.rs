//! An image's programs, users and system packages.

use std::io::Read;

use super::entry::Entry;
use super::files::{Found, unreadable};
use super::sample::Rationed;
use super::source::{Fault, Span};
use super::{Image, fact, format};
use crate::base::{Fact, Version};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Linkers put the program headers and the loader's name at the very start.
const START: u64 = 4096;
/// What the kernel reads of a program to choose its interpreter, and how many scripts it follows.
const HEAD: usize = 256;
const MOST_SCRIPTS: usize = 5;
const LARGEST_PASSWD: u64 = 1 << 20;
const LARGEST_DPKG_STATUS: u64 = 8 << 20;

impl<'a> Image<'a> {
    /// The path of a program, which is looked for on `PATH` unless `name` has a slash.
    pub fn program(&self, name: &str) -> Fact<String> {
        fact(self.find_program(name).map(|found| found.map(|program| program.path)))
    }

    pub fn has_file(&self, path: &str) -> bool {
        self.files.file(path).is_ok_and(|found| found.is_some())
    }

    /// The binary that the kernel starts for a program, which for a script is its interpreter, with its first bytes.
    pub fn binary_of(&self, program: &str) -> Option<(String, Vec<u8>)> {
        let mut name = program.to_owned();
        for _ in 0..=MOST_SCRIPTS {
            let start = self.start_of_program(&name)?;
            let Some(line) = start[..start.len().min(HEAD)].strip_prefix(b"#!") else { return Some((name, start)) };
            name = String::from_utf8_lossy(line).lines().next()?.split_whitespace().next()?.into();
        }
        None
    }

    fn start_of_program(&self, name: &str) -> Option<Vec<u8>> {
        let read = || {
            let mut start = Vec::with_capacity(START as usize);
            self.files.open(&self.find_program(name).ok()??).ok()?.take(START).read_to_end(&mut start).ok()?;
            Some(start)
        };
        self.program_starts.borrow_mut().entry(name.into()).or_insert_with(read).clone()
    }

    /// A program that is sure to be started and is for another 64-bit CPU, with the start of its file.
    pub fn foreign_program(&self) -> Fact<(String, Vec<u8>)> {
        let foreign = |program: &String| {
            let (name, mut head) = self.binary_of(program)?;
            head.truncate(HEAD);
            let machine = head.get(18..20).filter(|_| head.starts_with(b"\x7fELF\x02"))?;
            (machine != format::dynamic::MACHINE.to_le_bytes()).then_some((name, head))
        };
        let main = self.launch().main().filter(|main| main.is_certain).and_then(|main| main.path.as_ref());
        self.spec.process.args.first().into_iter().chain(main).find_map(foreign).into()
    }

    /// The name that `/etc/passwd` has for a uid.
    pub fn user_name(&self, uid: u32) -> Fact<String> {
        fact(self.files.text("/etc/passwd", LARGEST_PASSWD).map(|passwd| name_in_passwd(&passwd?, uid)))
    }

    /// Whether a folder's owner and mode let this user write in it.
    pub fn is_writable(&self, folder: &str, uid: u32, groups: &[u32]) -> Fact<bool> {
        let permits = |Entry { status, .. }: Entry| match status.uid == uid {
            true => status.mode & 0o200 != 0,
            false => status.mode & (if groups.contains(&status.gid) { 0o020 } else { 0o002 }) != 0,
        };
        fact(self.files.folder(folder).map(|found| found.map(permits)))
    }

    /// The version of an installed Debian package.
    pub fn deb_version(&self, name: &str) -> Fact<String> {
        let read = || {
            let Some(status) = self.files.file("/var/lib/dpkg/status")? else { return Ok(None) };
            let version = self.answer(&format!("deb {name}"), &status, || {
                let text = self.files.read(&status, LARGEST_DPKG_STATUS)?;
                Ok(version_in_dpkg(&String::from_utf8_lossy(&text), name).unwrap_or_default().into())
            })?;
            Ok((!version.is_empty()).then_some(version))
        };
        fact(read())
    }

    /// The CUDA version of the `ptxas` at `path`. Unknown if the file does not say.
    pub fn ptxas_version(&self, path: &str) -> Fact<Version> {
        let read = || {
            let Some(file) = self.files.file(path)? else { return Ok(None) };
            let release = self.answer("release", &file, || {
                let release = release_of(Rationed::new(&file, &self.files)?.whole());
                Ok(release.map_err(|fault| unreadable(path, fault))?.map(|found| found.to_string()).unwrap_or_default())
            })?;
            release.parse().map(Some).map_err(|_| unreadable(path, "it names no release"))
        };
        fact(read())
    }

    pub(super) fn find_program(&self, name: &str) -> Found<Entry> {
        let executable = |path: &str| Ok(self.files.file(path)?.filter(|file| file.status.mode & 0o111 != 0));
        if name.contains('/') {
            return executable(name);
        }
        self.search_path().find_map(|folder| executable(&format!("{folder}/{name}")).transpose()).transpose()
    }

    pub(super) fn search_path(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.spec.variable("PATH").unwrap_or(DEFAULT_PATH).split(':').filter(|folder| !folder.is_empty())
    }
}

pub(super) fn name_in_passwd(passwd: &str, uid: u32) -> Option<String> {
    let has_uid = |line: &&str| line.split(':').nth(2).and_then(|field| field.parse().ok()) == Some(uid);
    passwd.lines().find(has_uid)?.split(':').next().map(String::from)
}

/// A package that was removed keeps its paragraph, with another status.
pub(super) fn version_in_dpkg<'t>(status: &'t str, name: &str) -> Option<&'t str> {
    status.split("\n\n").find_map(|paragraph| {
        let field = |key: &str| paragraph.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        let is_installed = || field("Status:").is_none_or(|status| status.ends_with(" installed"));
        (field("Package:") == Some(name) && is_installed()).then(|| field("Version:"))?
    })
}

/// The number in the text that `--version` prints, which lies early among a program's constants.
pub(super) fn release_of(program: Span) -> Result<Option<Version>, Fault> {
    const MARK: &[u8] = b"release ";
    let constants = format::section(program, b".rodata")?.unwrap_or(program).head(256 << 10)?;
    let number_at = |at: usize| String::from_utf8_lossy(&constants[at..constants.len().min(at + 8)]).parse().ok();
    let mut numbers = memchr::memmem::find_iter(&constants, MARK).filter_map(|at| number_at(at + MARK.len()));
    Ok(numbers.find(|version: &Version| version.0.len() == 2))
}
