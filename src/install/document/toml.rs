//! Edits TOML with every comment kept, even one on a key that is removed.

use serde_json::{Map, Value};
use toml_edit::{Decor, DocumentMut, Item, RawString, Table, TableLike};

pub fn parse(text: &str) -> Result<Map<String, Value>, String> {
    toml::from_str(text).map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        format!("{} at line {} column {column}", error.message(), before.matches('\n').count() + 1)
    })
}

pub fn set(text: &str, parents: &[String], key: &str, value: Option<&Value>) -> Option<String> {
    let mut document: DocumentMut = text.parse().ok()?;
    let mut closing_comments = document.trailing().as_str().unwrap_or_default().to_owned();
    let mut item = document.as_item_mut();
    for (depth, parent) in parents.iter().enumerate() {
        let above = item.as_table_like_mut()?;
        if !above.contains_key(parent) {
            let mut table = Table::new();
            table.set_implicit(depth + 1 < parents.len());
            above.insert(parent, Item::Table(table));
        }
        item = above.get_mut(parent)?;
    }
    // A new header goes last, so that no commented-out key ends up under it.
    let lacks_header = |table: &&mut Table| !parents.is_empty() && table.position().is_none() && !table.is_dotted();
    if let Some(table) = item.as_table_mut().filter(lacks_header).filter(|_| value.is_some()) {
        table.set_position(Some(isize::MAX));
        let comments = std::mem::take(&mut closing_comments);
        let gap = if comments.is_empty() || comments.ends_with('\n') { "\n" } else { "\n\n" };
        table.decor_mut().set_prefix(comments + gap);
    }
    let table = item.as_table_like_mut()?;
    match value {
        Some(value) => replace(table, key, convert(value)?),
        None => closing_comments.insert_str(0, &remove(table, key)),
    }
    document.set_trailing(closing_comments);
    Some(document.to_string())
}

fn replace(table: &mut dyn TableLike, key: &str, mut value: toml_edit::Value) {
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        }
        None => drop(table.insert(key, Item::Value(value))),
    }
}

/// Returns the comments that stood on what was removed.
fn remove(table: &mut dyn TableLike, key: &str) -> String {
    let on_key = table.key(key).map(|key| key.leaf_decor().clone());
    let on_item = match table.remove(key) {
        Some(Item::Table(table)) => Some(table.decor().clone()),
        Some(Item::Value(value)) => Some(value.decor().clone()),
        _ => None,
    };
    let decors: Vec<Decor> = on_key.into_iter().chain(on_item).collect();
    let pieces = decors.iter().flat_map(|decor| [decor.prefix(), decor.suffix()]).flatten();
    pieces
        .filter_map(RawString::as_str)
        .filter(|text| text.contains('#'))
        .map(|text| format!("{}\n", text.trim_end()))
        .collect()
}

fn convert(value: &Value) -> Option<toml_edit::Value> {
    match value {
        Value::Bool(flag) => Some((*flag).into()),
        Value::String(text) => Some(text.into()),
        Value::Array(items) => items.iter().map(convert).collect(),
        _ => None,
    }
}
