//! Protobuf by field number, so that the tests share no message definition with the service.

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

#[derive(Clone, Default)]
pub struct Fields(pub Vec<u8>);

impl Fields {
    pub fn number(mut self, tag: u32, value: u64) -> Self {
        encode_key(tag, WireType::Varint, &mut self.0);
        encode_varint(value, &mut self.0);
        self
    }

    /// A string, bytes or a message.
    pub fn with(mut self, tag: u32, value: impl AsRef<[u8]>) -> Self {
        encode_key(tag, WireType::LengthDelimited, &mut self.0);
        encode_varint(value.as_ref().len() as u64, &mut self.0);
        self.0.extend(value.as_ref());
        self
    }

    pub fn each(self, tag: u32, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |fields, value| fields.with(tag, value))
    }

    /// The last number under `tag`, or 0.
    pub fn get_number(&self, tag: u32) -> u64 {
        self.read(tag).pop().map_or(0, |(number, _)| number)
    }

    pub fn get_all(&self, tag: u32) -> Vec<Self> {
        self.read(tag).into_iter().map(|(_, bytes)| bytes).collect()
    }

    pub fn get(&self, tag: u32) -> Self {
        self.get_all(tag).pop().unwrap_or_default()
    }

    pub fn text(&self) -> String {
        String::from_utf8(self.0.clone()).unwrap()
    }

    fn read(&self, wanted: u32) -> Vec<(u64, Self)> {
        let (mut rest, mut found) = (&self.0[..], Vec::new());
        while !rest.is_empty() {
            let (tag, kind) = decode_key(&mut rest).unwrap();
            let number = decode_varint(&mut rest).unwrap();
            let bytes = rest.split_off(..if kind == WireType::Varint { 0 } else { number as usize }).unwrap();
            if tag == wanted {
                found.push((number, Self(bytes.into())));
            }
        }
        found
    }
}

impl AsRef<[u8]> for Fields {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn fields() -> Fields {
    Fields::default()
}
