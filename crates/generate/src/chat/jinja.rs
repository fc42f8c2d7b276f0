//! MiniJinja with the settings, filters, tests and functions that transformers gives Jinja2, and with limits.

use std::fmt::Write;

use chrono::NaiveDateTime;
use chrono::format::{Fixed, Item, Numeric, StrftimeItems};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::tojson::tojson;

/// One unit pays for an instruction, or for 64 bytes that are made. Qwen3's template takes under 100 for a message.
pub(super) const FUEL: u64 = 4_000_000;
/// A call of a macro counts about six.
const MAX_RECURSION: usize = 250;
/// JSON is read to a depth of 128.
pub(super) const MAX_NESTING: usize = 160;
/// The function that follows each assignment.
pub(super) const CHECK_NESTING: &str = "__check_nesting";

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(MAX_RECURSION);
    // An error would otherwise keep a copy of the variables.
    environment.set_debug(false);
    environment.set_unknown_method_callback(python_method);
    environment.add_filter("tojson", tojson);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_iterable);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function(CHECK_NESTING, |state: &State, value: &Value| check_nesting(state, value, 0));
    Ok(environment)
}

pub(super) fn invalid(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.into())
}

fn python_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    // The engine charges for `format` only once its text is made, and a width or a repeated field can make gigabytes.
    if let Some(format) = value.as_str().filter(|_| method == "format") {
        let longest = arguments.iter().map(|argument| argument.to_string().len()).max().unwrap_or(0);
        for field in format.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0)) {
            let numbers = field.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
            state.consume_fuel(numbers.fold(longest as u64, u64::max) / 64)?;
        }
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
}

/// In Jinja2 `none` is not iterable, and strings and dictionaries are sequences too.
fn is_iterable(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
}

fn check_nesting(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    if !matches!(value.kind(), ValueKind::Iterable | ValueKind::Map | ValueKind::Seq) {
        return Ok(());
    }
    if depth > MAX_NESTING {
        return Err(invalid(format!("a value is nested over {MAX_NESTING} deep")));
    }
    for item in value.try_iter().into_iter().flatten() {
        state.consume_fuel(1)?;
        check_nesting(state, &item, depth + 1)?;
        if value.kind() == ValueKind::Map {
            check_nesting(state, &value.get_item(&item)?, depth + 1)?;
        }
    }
    Ok(())
}

/// Python's `strftime` for a time without a zone.
pub(super) fn strftime(time: NaiveDateTime, format: &str) -> Result<String, Error> {
    let as_in_python = StrftimeItems::new(format).flat_map(|item| match item {
        Item::Numeric(Numeric::Nanosecond, _) => StrftimeItems::new("%6f").next(),
        Item::Fixed(Fixed::TimezoneName | Fixed::TimezoneOffset) => None,
        item => Some(item),
    });
    let mut text = String::new();
    match write!(text, "{}", time.format_with_items(as_in_python)) {
        Ok(()) => Ok(text),
        Err(_) => Err(invalid(format!("strftime_now cannot read the format {format:?}"))),
    }
}
