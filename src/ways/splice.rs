//! Edits JSON text in place. Every byte outside an edit survives: unknown fields, order, numbers.

use std::ops::Range;

use serde::Serialize;
use serde_json::value::RawValue;

use crate::facts::container::spec_file::SpecText;

/// An object inside the text.
pub struct Object<'a> {
    text: &'a str,
    /// Each key with its value's text, in their order.
    members: Vec<(String, &'a str)>,
}

impl<'a> Object<'a> {
    /// `text` is all or part of a document that has been parsed.
    pub fn parse(text: &'a str) -> anyhow::Result<Self> {
        Self::of(&SpecText::new(text.as_bytes(), "a part of the spec")?)
    }

    /// The top level of a document that has been parsed, without reading it all again.
    pub fn of(document: &SpecText<'a>) -> anyhow::Result<Self> {
        let mut members = Vec::new();
        for (key, value) in document.members() {
            members.push((serde_json::from_str(key)?, value));
        }
        Ok(Self { text: document.text.trim(), members })
    }

    /// A member's text, unless it is missing or null.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.member(key).filter(|&text| text != "null")
    }

    /// Of several with one key, the last counts.
    fn member(&self, key: &str) -> Option<&'a str> {
        self.members.iter().rfind(|(name, _)| name == key).map(|&(_, text)| text)
    }

    /// The text of each element of a member that is a list.
    pub fn elements(&self, key: &str) -> serde_json::Result<Vec<&'a str>> {
        let elements: Vec<&RawValue> = self.get(key).map_or(Ok(Vec::new()), serde_json::from_str)?;
        Ok(elements.into_iter().map(RawValue::get).collect())
    }
}

/// Edits to one text. Each names its place by a slice of that text, and no two may overlap.
pub struct Splice<'a> {
    text: &'a str,
    edits: Vec<(Range<usize>, String)>,
}

impl<'a> Splice<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, edits: Vec::new() }
    }

    pub fn replace(&mut self, part: &'a str, json: String) {
        let start = part.as_ptr().addr() - self.text.as_ptr().addr();
        self.edits.push((start..start + part.len(), json));
    }

    /// Gives a member this value, adding it at the end if it is missing.
    pub fn set(&mut self, object: &Object<'a>, key: &str, json: String) {
        match object.member(key) {
            Some(old) => self.replace(old, json),
            None => self.insert(object.text, format!("{}:{json}", to_json(&key))),
        }
    }

    /// Leaves a member that is a list with only these elements.
    pub fn keep(&mut self, object: &Object<'a>, key: &str, elements: &[impl AsRef<str>]) {
        if let Some(list) = object.get(key) {
            self.replace(list, format!("[{}]", elements.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(",")));
        }
    }

    /// Takes a member out. Nothing else of that object may be edited.
    pub fn remove(&mut self, object: &Object<'a>, key: &str) {
        let others = object.members.iter().filter(|(name, _)| name != key);
        let others: Vec<String> = others.map(|(name, value)| format!("{}:{value}", to_json(name))).collect();
        self.replace(object.text, format!("{{{}}}", others.join(",")));
    }

    /// Adds elements to a member that is a list, null or missing.
    pub fn extend(&mut self, object: &Object<'a>, key: &str, elements: impl IntoIterator<Item = impl Serialize>) {
        let elements: Vec<String> = elements.into_iter().map(|element| to_json(&element)).collect();
        match object.get(key) {
            _ if elements.is_empty() => {}
            Some(list) => self.insert(list, elements.join(",")),
            None => self.set(object, key, format!("[{}]", elements.join(","))),
        }
    }

    /// Inserts after the last item of a list or an object.
    fn insert(&mut self, container: &'a str, json: String) {
        let items = container[..container.len() - 1].trim_end();
        let end = items.as_ptr().addr() - self.text.as_ptr().addr() + items.len();
        let follows = items.len() > 1 || self.edits.iter().any(|(range, _)| *range == (end..end));
        self.edits.push((end..end, if follows { format!(",{json}") } else { json }));
    }

    pub fn finish(mut self) -> String {
        self.edits.sort_by_key(|(range, _)| range.start);
        let added: usize = self.edits.iter().map(|(_, json)| json.len()).sum();
        let mut edited = String::with_capacity(self.text.len() + added);
        let mut copied = 0;
        for (range, json) in &self.edits {
            edited += &self.text[copied..range.start];
            edited += json;
            copied = range.end;
        }
        edited + &self.text[copied..]
    }
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("strings and plain structures always serialize")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extended(text: &str) -> String {
        let (object, mut splice) = (Object::parse(text).unwrap(), Splice::new(text));
        splice.extend(&object, "a", ["x"]);
        splice.extend(&object, "b", [1, 2]);
        splice.finish()
    }

    #[test]
    fn the_last_of_two_members_counts_and_both_survive() {
        let text = r#"{"a":[1],"b":0,"\u0061":[2]}"#;
        assert_eq!(Object::parse(text).unwrap().get("a"), Some("[2]"));
        let mut splice = Splice::new(text);
        splice.remove(&Object::parse(text).unwrap(), "b");
        assert_eq!(splice.finish(), r#"{"a":[1],"a":[2]}"#);
    }

    #[test]
    fn extends_lists_that_are_full_empty_null_or_missing() {
        assert_eq!(extended("{\"a\": [1.10 ], \"b\": [ ]}\n"), "{\"a\": [1.10,\"x\" ], \"b\": [1,2 ]}\n");
        assert_eq!(extended(r#"{"z":1e3,"a":null}"#), r#"{"z":1e3,"a":["x"],"b":[1,2]}"#);
        assert_eq!(extended(" { } "), r#" {"a":["x"],"b":[1,2] } "#);
    }
}
