//! Reads what a checkpoint holds beside its tensors, such as its training arguments, as JSON.

use serde_json::{Map, Value as Json};

use super::objects::find;
use super::pickle::{Node, Pickle, Value};
use crate::{Error, Result};

const MAX_BYTES: usize = 1 << 20;
/// What a value counts for, beside its text.
const VALUE_BYTES: usize = 16;
const MAX_DEPTH: usize = 32;

/// The keys of the outermost dict.
pub(in crate::weights) fn keys(mut bytes: &[u8]) -> Result<Vec<String>> {
    let pickle = Pickle::parse(&mut bytes)?;
    let entries = entries(&pickle, pickle.root).unwrap_or_default();
    let mut keys = Vec::new();
    for key in entries.iter().filter_map(|(key, _)| key.text()) {
        pickle.spend(key.len() / 8)?;
        keys.push(key.into());
    }
    Ok(keys)
}

/// The value under a key of the outermost dict.
pub(in crate::weights) fn read(mut bytes: &[u8], key: &str) -> Result<Option<Json>> {
    let pickle = Pickle::parse(&mut bytes)?;
    let entries = entries(&pickle, pickle.root).unwrap_or_default();
    let Some(value) = find(entries, key) else { return Ok(None) };
    let mut reader = Reader { pickle: &pickle, bytes_left: MAX_BYTES };
    let json = reader.json(value, 0).ok_or_else(|| {
        Error::input(format!("its {key:?} is larger than {MAX_BYTES} bytes, or nests more than {MAX_DEPTH} deep"))
            .advise("Save the checkpoint without it")
    })?;
    Ok(Some(json))
}

/// The items of any kind of dict, or the attributes of a namespace.
fn entries<'p, 'a>(pickle: &'p Pickle<'a>, value: Value) -> Option<&'p [(Value<'a>, Value<'a>)]> {
    match pickle.node(value)? {
        Node::Dict(items) => Some(items),
        Node::Call { items, .. } if items.first().is_some_and(|(key, _)| key.text().is_some()) => Some(items),
        Node::Call { callable, state, .. } => match (pickle.global(*callable)?.1, pickle.node(*state)) {
            ("Namespace" | "SimpleNamespace", Some(Node::Dict(attributes))) => Some(attributes),
            ("Namespace" | "SimpleNamespace" | "OrderedDict", _) => Some(&[]),
            _ => None,
        },
        _ => None,
    }
}

struct Reader<'p, 'a> {
    pickle: &'p Pickle<'a>,
    bytes_left: usize,
}

impl Reader<'_, '_> {
    /// `None` past a limit.
    fn json(&mut self, value: Value, depth: usize) -> Option<Json> {
        if depth > MAX_DEPTH {
            return None;
        }
        let json = match value {
            Value::None => Json::Null,
            Value::Bool(flag) => flag.into(),
            Value::Int(number) => number.into(),
            Value::Float(number) if number.is_finite() => number.into(),
            Value::Float(number) => format!("<float {number}>").into(),
            Value::Text(text) => text.into(),
            Value::Long(bytes) if bytes.len() > self.bytes_left => return None,
            Value::Latin1(bytes) | Value::Long(bytes) => String::from_utf8_lossy(bytes).into(),
            Value::Node(_) => self.container(value, depth)?,
            _ => "<object>".into(),
        };
        self.bytes_left = self.bytes_left.checked_sub(VALUE_BYTES + json.as_str().map_or(0, str::len))?;
        Some(json)
    }

    fn container(&mut self, value: Value, depth: usize) -> Option<Json> {
        let pickle = self.pickle;
        if let Some(items) = pickle.sequence(value) {
            return items.iter().map(|&item| self.json(item, depth + 1)).collect();
        }
        if let Some(entries) = entries(pickle, value) {
            let mut object = Map::new();
            for &(key, item) in entries {
                let key = match self.json(key, depth + 1)? {
                    Json::String(text) => text,
                    other => other.to_string(),
                };
                object.insert(key, self.json(item, depth + 1)?);
            }
            return Some(Json::Object(object));
        }
        let class = pickle.class(value).or(pickle.global(value));
        Some(class.map_or("<object>".into(), |(module, name)| format!("<{module}.{name}>").into()))
    }
}
