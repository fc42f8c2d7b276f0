//! A table of settings, read key by key, with errors that name the file and the key.

use std::fmt::Display;

use sconce_runtime::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::vision::Resolution;
use crate::vision::framing::Size;

/// A key that is `null` counts as missing, as it does in transformers.
pub(super) struct Settings {
    values: Map<String, Value>,
    pub(super) place: String,
}

impl Settings {
    pub(super) fn new(values: Value, place: String) -> Result<Self> {
        match tidy(values) {
            Value::Object(values) => Ok(Self { values, place }),
            _ => Err(Error::input(format!("{place} must be a table of settings, in braces"))),
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// "file: `key` is value, and `problem`".
    pub(super) fn describe(&self, key: &str, problem: impl Display) -> String {
        let value = self.values.get(key).map_or("left out".into(), Value::to_string);
        format!("{}: `{key}` is {value}, and {problem}", self.place)
    }

    pub(super) fn refuse(&self, key: &str, problem: impl Display) -> Error {
        Error::input(self.describe(key, problem))
    }

    pub(super) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = self.values.get(key).map(T::deserialize).transpose();
        read.map_err(|cause| Error::input(format!("{}: `{key}`: {cause}", self.place)))
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    pub(super) fn only(&self, key: &str, supported: Value) -> Result<()> {
        match self.values.get(key) {
            Some(value) if *value != supported => Err(self.refuse(key, format!("only {supported} is implemented"))),
            _ => Ok(()),
        }
    }

    /// A size in any of transformers' spellings. A lone number is a square, or else the shortest edge.
    pub(super) fn size(&self, key: &str, lone_is_square: bool) -> Result<Option<Size>> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        let table = match (value, value.as_array().map(Vec::as_slice)) {
            (Value::Number(side), _) if lone_is_square => json!({ "height": side, "width": side }),
            (Value::Number(side), _) => json!({ "shortest_edge": side }),
            (_, Some([height, width])) => json!({ "height": height, "width": width }),
            _ => value.clone(),
        };
        let expected =
            "must be a whole number, [height, width], or a table of `height` and `width` or of `shortest_edge`";
        Size::deserialize(table).map(Some).map_err(|_| self.refuse(key, expected))
    }

    /// The side of a size that must be square.
    pub(super) fn side(&self, key: &str, default: usize) -> Result<usize> {
        match self.size(key, true)? {
            None => Ok(default),
            Some(Size::Exact { height, width }) if height == width => Ok(height),
            Some(_) => Err(self.refuse(key, "only squares are implemented")),
        }
    }

    /// A size that has a height and a width.
    pub(super) fn resolution(&self, key: &str, default: Resolution) -> Result<Resolution> {
        match self.size(key, true)? {
            None => Ok(default),
            Some(Size::Exact { height, width }) => Ok(Resolution { height, width }),
            Some(Size::KeepingShape { .. }) => Err(self.refuse(key, "must have a height and a width")),
        }
    }

    /// A number for each of `count` channels, or one for all.
    pub(super) fn channels(&self, key: &str, count: usize) -> Result<Option<Vec<f32>>> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let numbers: Option<Vec<f32>> = list.iter().map(|item| item.as_f64().map(|number| number as f32)).collect();
        match numbers {
            Some(numbers) if numbers.len() == count => Ok(Some(numbers)),
            Some(numbers) if numbers.len() == 1 => Ok(Some(numbers.repeat(count))),
            _ => Err(self.refuse(key, format!("must be one number, or one for each of the model's {count} channels"))),
        }
    }
}

/// Drops the keys that are `null`, and reads `224.0` as `224`.
fn tidy(value: Value) -> Value {
    match value {
        Value::Object(table) => {
            table.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key, tidy(value))).collect()
        }
        Value::Array(list) => list.into_iter().map(tidy).collect(),
        _ => match value.as_f64() {
            Some(number) if number == f64::from(number as u32) => Value::from(number as u32),
            _ => value,
        },
    }
}
