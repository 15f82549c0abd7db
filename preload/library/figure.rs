//! A number of bytes that is read anew at each call.

use core::mem::MaybeUninit;

use crate::settings::Fields;
use crate::{sys, text};

#[derive(Clone, Copy)]
pub struct Figure(pub Fields<'static>);

impl Figure {
    pub fn is_fixed(mut self) -> bool {
        self.0.next() == Some(b"fixed")
    }

    /// The file is opened each time: a descriptor kept open is one that the program may close and reuse.
    pub fn read(mut self) -> Option<u64> {
        let kind = self.0.next()?;
        if kind == b"fixed" {
            return text::number(self.0.next()?, 10);
        }
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let content = sys::read(self.0.path()?, &mut buffer)?;
        let after = |label: &[u8]| text::number(text::words(content).skip_while(|&word| word != label).nth(1)?, 10);
        match kind {
            b"number" => text::number(content.trim_ascii(), 10),
            b"meminfo" => after(b"MemAvailable:")?.checked_mul(1024),
            b"dmem" => after(self.0.next()?),
            _ => None,
        }
    }
}
