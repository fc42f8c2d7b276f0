//! What stands between a tool call's tags: JSON from Qwen3, and elements from Qwen3-Coder.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::ToolCall;

/// The call that `body` spells, or `None` if any of it is something else.
pub(super) fn parse_call(body: &str, tools: &[Value]) -> Option<ToolCall> {
    let body = body.trim();
    let call = if body.starts_with('{') { parse_json(body) } else { parse_elements(body, tools) };
    call.filter(|call| !call.name.is_empty())
}

fn parse_json(body: &str) -> Option<ToolCall> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Call<'a> {
        name: String,
        /// As written, since a number may have more digits than an f64.
        #[serde(borrow, alias = "parameters")]
        arguments: Option<&'a RawValue>,
    }
    let Call { name, arguments } = serde_json::from_str(body).ok()?;
    let written = arguments.map_or("{}", RawValue::get);
    // Some models quote the object, as OpenAI's API does.
    let arguments = serde_json::from_str::<String>(written).unwrap_or_else(|_| written.into());
    let is_object = serde_json::from_str::<&RawValue>(&arguments).is_ok_and(|json| json.get().starts_with('{'));
    is_object.then_some(ToolCall { name, arguments })
}

/// `<function=NAME> <parameter=KEY> VALUE </parameter> … </function>`.
fn parse_elements(body: &str, tools: &[Value]) -> Option<ToolCall> {
    let (name, mut rest) = body.strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    let mut functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
    let properties =
        functions.find(|function| function["name"] == name).map(|function| &function["parameters"]["properties"]);
    let mut arguments = Map::new();
    while !rest.trim_start().is_empty() {
        let (key, after_key) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let (text, after_value) = after_key.split_once("</parameter>")?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        let schema = properties.map_or(&Value::Null, |properties| &properties[key]);
        if arguments.insert(key.into(), typed(text.strip_suffix('\n').unwrap_or(text), schema)).is_some() {
            return None;
        }
        rest = after_value;
    }
    Some(ToolCall { name: name.into(), arguments: Value::Object(arguments).to_string() })
}

/// Strings are written without quotes, so only the schema tells `"12"` from `12`.
fn typed(text: &str, schema: &Value) -> Value {
    let alternatives = ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    let types = alternatives.chain([schema]).map(|schema| &schema["type"]);
    let types: Vec<&Value> =
        types.flat_map(|one| one.as_array().map_or(std::slice::from_ref(one), Vec::as_slice)).collect();
    let allows = |name: &str| types.iter().any(|allowed| *allowed == name);
    match text.trim() {
        "null" | "None" if allows("null") => Value::Null,
        _ if allows("string") => text.into(),
        "True" => true.into(),
        "False" => false.into(),
        _ => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
    }
}
