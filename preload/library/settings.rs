//! Reads the `settings` file beside the library. docs/preload.md gives its format.

use core::ffi::CStr;
use core::mem::MaybeUninit;

use crate::environment::{Policy, Variable};
use crate::{objects, sys, text};

const HEADER: &[u8] = b"gpuhook settings 1\n";
const SIZE_LIMIT: usize = 4 << 20;

/// A run of fields, each `LENGTH:BYTES` and a NUL. It ends at the first damaged one.
#[derive(Clone, Copy, Default)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    fn next_with_nul(&mut self) -> Option<&'a [u8]> {
        let (length, rest) = text::split_once(self.0, b':')?;
        let (field, rest) = rest.split_at_checked((text::number(length, 10)? as usize).checked_add(1)?)?;
        self.0 = rest;
        field.ends_with(&[0]).then_some(field)
    }

    pub fn path(&mut self) -> Option<&'a CStr> {
        CStr::from_bytes_until_nul(self.next_with_nul()?).ok()
    }

    /// Reads the fields as pairs of a key and a value, and gives the values of one key.
    pub fn all(self, key: &'static [u8]) -> impl Iterator<Item = &'a [u8]> + Clone {
        self.pairs().filter_map(move |(found, value)| (found == key).then_some(value))
    }

    pub fn get(self, key: &'static [u8]) -> Option<&'a [u8]> {
        self.all(key).next()
    }

    fn pairs(mut self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone {
        core::iter::from_fn(move || Some((self.next()?, self.next()?)))
    }

    pub fn next(&mut self) -> Option<&'a [u8]> {
        Some(self.next_with_nul()?.split_last()?.1)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Settings<'a>(Fields<'a>);

impl<'a> Settings<'a> {
    /// For the start of a process: a file of the usual size costs no mapping.
    pub fn with(work: impl FnOnce(Settings)) {
        const USUAL: usize = 4096;
        let mut buffer = [MaybeUninit::uninit(); USUAL];
        match read(&mut buffer) {
            Some(file) if file.len() < USUAL => work(Settings::parse(file)),
            Some(_) => work(Settings::load()),
            None => {}
        }
    }

    pub fn load() -> Settings<'static> {
        Settings::parse(sys::reserve(SIZE_LIMIT).and_then(read).unwrap_or_default())
    }

    fn parse(file: &'a [u8]) -> Self {
        Self(Fields(file.strip_prefix(HEADER).unwrap_or_default()))
    }

    pub fn variables(self) -> impl Iterator<Item = Variable<'a>> + Clone {
        self.0.pairs().filter_map(|(key, assignment)| {
            let policy = match key {
                b"default" => Policy::Default,
                b"append" => Policy::Append,
                b"output" => Policy::Output,
                _ => return None,
            };
            let (name, value) = text::split_once(assignment, b'=')?;
            Some(Variable { policy, name, value })
        })
    }

    pub fn warnings(self) -> Option<&'a [u8]> {
        self.0.get(b"warnings")
    }

    pub fn corrections(self) -> impl Iterator<Item = Fields<'a>> {
        self.0.all(b"correction").map(Fields)
    }
}

/// A privileged process has no settings, so that the library changes nothing in it.
fn read(buffer: &mut [MaybeUninit<u8>]) -> Option<&[u8]> {
    if sys::is_secure() {
        return None;
    }
    let library = objects::own_path()?;
    let folder = library.get(..library.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1))?;
    let mut path = [0; 1024];
    path.iter_mut().zip(folder.iter().chain(b"settings")).for_each(|(slot, &byte)| *slot = byte);
    sys::read(CStr::from_bytes_until_nul(&path).ok()?, buffer)
}
