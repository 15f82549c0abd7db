//! Which loader starts a container's first program, and so whether it reads `/etc/ld.so.preload`.

use object::Endianness;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, ProgramHeader};

use serde::{Deserialize, Serialize};

use crate::facts::reader::View;
use crate::facts::{Facts, Reading};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loader {
    Glibc,
    Musl,
    Static,
    Unknown,
}

impl Loader {
    /// What to call a program that ignores `/etc/ld.so.preload`.
    pub fn without_preload_file(self) -> Option<&'static str> {
        match self {
            Self::Musl => Some("musl"),
            Self::Static => Some("static"),
            Self::Glibc | Self::Unknown => None,
        }
    }
}

impl Reading for Loader {
    fn read(facts: &Facts) -> Self {
        facts.image.loader()
    }
}

impl View<'_> {
    pub fn loader(&self) -> Loader {
        // Behind an init that the engine adds, the library takes the init's child for the command.
        let args = match &self.spec.process.args[..] {
            [init, dashes, command @ ..] if dashes == "--" && self.spec.mount_at(init).is_some() => command,
            args => args,
        };
        args.first().and_then(|program| of_elf(&self.binary_of(program)?.1)).unwrap_or(Loader::Unknown)
    }
}

fn of_elf(start: &[u8]) -> Option<Loader> {
    let header = FileHeader64::<Endianness>::parse(start).ok()?;
    let endian = header.endian().ok()?;
    for segment in header.program_headers(endian, start).ok()? {
        if let Some(path) = segment.interpreter(endian, start).ok()? {
            return Some(if memchr::memmem::find(path, b"musl").is_some() { Loader::Musl } else { Loader::Glibc });
        }
    }
    Some(Loader::Static)
}

/// Whether the container's programs are probably musl's. A static command says nothing of the others.
pub fn runs_musl(facts: &Facts) -> bool {
    let musl = || format!("/lib/ld-musl-{}.so.1", std::env::consts::ARCH);
    match facts.get() {
        Loader::Musl => true,
        Loader::Glibc => false,
        Loader::Static | Loader::Unknown => facts.image.has_file(&musl()),
    }
}
