//! Edits JSON as text, so that indentation, order and numbers stay as they were written.

use jsonc_parser::cst::{CstInputValue, CstRootNode};
use serde_json::{Map, Value};

pub fn parse(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| error.to_string())
}

pub fn set(text: &str, parents: &[String], key: &str, value: Option<&Value>) -> Option<String> {
    let text = if text.trim().is_empty() { "{}\n" } else { text };
    let root = CstRootNode::parse(text, &Default::default()).ok()?;
    let mut object = root.object_value()?;
    for parent in parents {
        let is_null = object.get(parent).and_then(|property| property.value()?.as_null_keyword()).is_some();
        object = if is_null { object.object_value_or_set(parent) } else { object.object_value_or_create(parent)? };
    }
    match (object.get(key), value) {
        (Some(property), Some(value)) => property.set_value(input(value)),
        (Some(property), None) => property.remove(),
        (None, Some(value)) => drop(object.append(key, input(value))),
        (None, None) => {}
    }
    Some(root.to_string())
}

fn input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => CstInputValue::Bool(*flag),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(input).collect()),
        Value::Object(map) => CstInputValue::Object(map.iter().map(|(key, item)| (key.clone(), input(item))).collect()),
    }
}
