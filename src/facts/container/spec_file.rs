//! A spec as JSON text: read within limits, and parsed.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use rustix::io::Errno;
use serde::de::DeserializeOwned;

use crate::base::Bytes;
use crate::model::Spec;

pub const SIZE_LIMIT: Bytes = Bytes::mib(32);
const DEPTH_LIMIT: usize = 128;
/// A parsed value takes far more room than its text, so their number has a limit of its own.
const VALUE_LIMIT: usize = 1_000_000;

/// Reads to the end, or until it is past the size limit. On an error, `bytes` holds all that was read.
pub fn read(from: impl AsFd, bytes: &mut Vec<u8>) -> io::Result<()> {
    while bytes.len() as u64 <= SIZE_LIMIT.0 {
        if bytes.len() == bytes.capacity() {
            bytes.try_reserve(32 << 10)?;
        }
        match rustix::io::read(&from, rustix::buffer::spare_capacity(bytes)) {
            Ok(0) => break,
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    // The room that is left would spread what comes next over more pages.
    bytes.shrink_to_fit();
    Ok(())
}

/// Reads a file that an engine wrote. A FIFO in its place does not block.
pub fn read_file(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    file.and_then(|file| read(file, &mut bytes)).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}

/// Reads the `config.json` of a bundle.
pub fn load_bundle(bundle: &Path) -> anyhow::Result<Spec> {
    let path = bundle.join("config.json");
    let mut spec: Spec = SpecText::new(&read_file(&path)?, &path.to_string_lossy())?.parse()?;
    spec.bundle = Some(bundle.into());
    Ok(spec)
}

/// Text that is within the limits. Errors begin with `name`, and the position if there is one.
pub struct SpecText<'a> {
    pub text: &'a str,
    name: &'a str,
    /// Where the top-level object has its braces, colons and commas.
    marks: Vec<usize>,
}

impl<'a> SpecText<'a> {
    pub fn new(bytes: &'a [u8], name: &'a str) -> anyhow::Result<Self> {
        ensure!(bytes.len() as u64 <= SIZE_LIMIT.0, "{name}: the spec is larger than the limit of {SIZE_LIMIT}");
        let text = crate::base::text::decode(bytes).map_err(|cause| anyhow!("{name}: {cause}"))?;
        let mut document = Self { text, name, marks: Vec::new() };
        let start = text.len() - text.trim_start().len();
        match text.as_bytes().get(start) {
            Some(b'{') => document.marks = document.scan()?,
            Some(_) => bail!("{}: expected a JSON object, an OCI runtime spec", document.position(start)),
            None => bail!("{}: it is empty; expected an OCI runtime spec", document.position(0)),
        }
        Ok(document)
    }

    pub fn parse<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        serde_json::from_str(self.text).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            let message = error.to_string();
            let cause = message.strip_suffix(&format!(" at line {line} column {column}")).unwrap_or(&message);
            anyhow!("{}: line {line}, column {column}: {}", self.name, crate::base::text::shorten(cause, 200))
        })
    }

    /// The JSON of each top-level member's key and value. Meaningful once [`Self::parse`] has succeeded.
    pub fn members(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let mut pieces = self.marks.windows(2).map(|pair| self.text[pair[0] + 1..pair[1]].trim_ascii());
        std::iter::from_fn(move || pieces.next().zip(pieces.next()))
    }

    /// Checks the limits on depth and values, and returns the marks that it has passed on the way.
    fn scan(&self) -> anyhow::Result<Vec<usize>> {
        let bytes = self.text.as_bytes();
        let (mut marks, mut depth, mut values, mut at) = (Vec::new(), 0usize, 0usize, 0);
        while let Some(&byte) = bytes.get(at) {
            match byte {
                b'"' => at = string_end(bytes, at),
                b'{' | b'[' | b',' => {
                    (depth, values) = (depth + usize::from(byte != b','), values + 1);
                    let place = || self.position(at);
                    ensure!(depth <= DEPTH_LIMIT, "{}: nested deeper than the limit of {DEPTH_LIMIT}", place());
                    ensure!(values <= VALUE_LIMIT, "{}: more values than the limit of {VALUE_LIMIT}", place());
                    marks.extend((depth == 1).then_some(at));
                }
                b'}' | b']' => {
                    marks.extend((depth == 1).then_some(at));
                    depth = depth.saturating_sub(1);
                }
                // Only a key's, so that the limit on values bounds the marks too.
                b':' if depth == 1 && marks.len() % 2 == 1 => marks.push(at),
                _ => {}
            }
            at += 1;
        }
        Ok(marks)
    }

    fn position(&self, offset: usize) -> String {
        let before = &self.text.as_bytes()[..offset];
        let line_start = memchr::memrchr(b'\n', before).map_or(0, |newline| newline + 1);
        let line = memchr::memchr_iter(b'\n', before).count() + 1;
        format!("{}: line {line}, column {}", self.name, offset - line_start + 1)
    }
}

/// Where the string that opens at `start` closes.
fn string_end(bytes: &[u8], start: usize) -> usize {
    let mut at = start + 1;
    while let Some(&byte) = bytes.get(at) {
        match byte {
            b'"' => return at,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
    bytes.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: impl AsRef<[u8]>) -> Result<Spec, String> {
        SpecText::new(text.as_ref(), "spec").and_then(|document| document.parse()).map_err(|error| error.to_string())
    }

    #[test]
    fn reads_go_nulls_and_a_byte_order_mark() {
        let spec = parse("\u{feff}{\"mounts\": null,\r\n\"process\": {\"env\": [\"A=1\", \"A=2\"]}}").unwrap();
        assert_eq!(spec.variable("A"), Some("2"));
    }

    #[test]
    fn errors_give_the_position_and_the_cause() {
        let error = parse("{\n  \"process\": {\"env\": 7}}").unwrap_err();
        assert!(error.starts_with("spec: line 2, column 22: invalid type: integer"), "{error}");
        assert!(parse("[]").unwrap_err().contains("expected a JSON object"));
        assert!(parse(" ").unwrap_err().contains("empty"));
        assert!(parse(b"\xff\xfe{\0}\0").unwrap_err().contains("UTF-16"));
    }

    #[test]
    fn the_members_are_those_that_a_parser_finds() {
        let members = |text| SpecText::new(str::as_bytes(text), "spec").unwrap().members().collect::<Vec<_>>();
        assert_eq!(members(" { }\n"), []);
        assert_eq!(
            members("\u{feff} {\"a:,}\" :\t[1, {\"b\": 2}] ,\r\n\"\\\"\":\"\\\\\", \"c\":null}\n"),
            [(r#""a:,}""#, r#"[1, {"b": 2}]"#), (r#""\"""#, r#""\\""#), (r#""c""#, "null")]
        );
    }

    #[test]
    fn a_string_ends_at_its_quote_wherever_an_escape_lies() {
        for (before, escape) in (0..40).flat_map(|before| [r#"\""#, r"\\", "é"].map(|escape| (before, escape))) {
            let string = format!("\"{}{escape}\"", "x".repeat(before));
            for rest in ["", &"\"".repeat(20), &" ".repeat(20)] {
                assert_eq!(string_end(format!("{string}{rest}").as_bytes(), 0), string.len() - 1, "{string}{rest}");
            }
        }
    }

    #[test]
    fn brackets_in_strings_are_not_nesting() {
        let brackets = "[".repeat(200);
        assert!(parse(format!(r#"{{"a": "\"{brackets}"}}"#)).is_ok());
        assert!(parse(format!(r#"{{"a": {brackets}"#)).unwrap_err().contains("limit of 128"));
    }
}
