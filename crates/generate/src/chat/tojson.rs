//! The `tojson` filter of transformers, which is Python's `json.dumps` with `ensure_ascii` off.
//!
//! Models were trained on exactly that spacing, key order and number format.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::jinja::{MAX_NESTING, invalid};

pub(super) fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    indent: Option<Value>,
    named: Kwargs,
) -> Result<String, Error> {
    let option = |name| named.get::<Option<Value>>(name);
    let indent = match indent.or(option("indent")?) {
        None => None,
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(spaces) => Some(" ".repeat(u8::try_from(spaces)?.into())),
    };
    let (comma, colon) = match option("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = ensure_ascii.or(option("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let sort_keys = option("sort_keys")?.is_some_and(|flag| flag.is_true());
    named.assert_all_used()?;
    Style { consume_fuel: &|fuel| state.consume_fuel(fuel), ensure_ascii, sort_keys, indent, comma, colon }
        .value(value, 0)
}

struct Style<'a> {
    consume_fuel: &'a dyn Fn(u64) -> Result<(), Error>,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl Style<'_> {
    /// Pays for text, as the engine does for its own filters.
    fn charge(&self, bytes: usize) -> Result<(), Error> {
        (self.consume_fuel)(1 + bytes as u64 / 64)
    }

    fn value(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let refuse = |why: String| Err(invalid(format!("tojson: {why}")));
        // What surrounds the value is paid for first, because a template chooses how long that is.
        let indent = self.indent.as_ref().map_or(0, |indent| indent.len().saturating_mul(2 * depth + 1));
        self.charge(indent + self.comma.len() + self.colon.len())?;
        let text = match value.kind() {
            _ if depth > MAX_NESTING => return refuse("the value is nested too deeply".into()),
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number if value.is_integer() => value.to_string(),
            ValueKind::Number => python_float(value.clone().try_into()?),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.value(&item, depth + 1));
                format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth))
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let name = key.as_str().map_or_else(|| self.value(key, depth + 1), |name| Ok(name.to_owned()))?;
                    self.charge(name.len())?;
                    Ok(self.string(&name) + &self.colon + &self.value(&value.get_item(key)?, depth + 1)?)
                };
                format!("{{{}}}", self.join(keys.iter().map(entry).collect::<Result<_, Error>>()?, depth))
            }
            other => return refuse(format!("a value of type {other} has no JSON form")),
        };
        self.charge(text.len())?;
        Ok(text)
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else { return items.join(&self.comma) };
        let (inner, outer) = (indent.repeat(depth + 1), indent.repeat(depth));
        format!("\n{inner}{}\n{outer}", items.join(&format!("{}\n{inner}", self.comma)))
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| if unit < 0x7F { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        quoted.encode_utf16().map(escape).collect()
    }
}

/// Rust's `Debug` has Python's digits and switches to an exponent at the same sizes, but spells it differently.
fn python_float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.replace("inf", "Infinity"),
    }
}
