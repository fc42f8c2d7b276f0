use sconce_runtime::Rng;
use serde_json::{Value, json};

use crate::testing::*;
use crate::*;

const THINK: [u32; 2] = [303, 304];

fn lamp() -> Value {
    json!({
        "type": "object",
        "properties": {
            "room": { "type": "string", "maxLength": 6 },
            "watts": { "type": "integer", "minimum": 5, "maximum": 60 },
            "colour": { "$ref": "#/$defs/colour" },
        },
        "required": ["room", "watts", "colour"],
        "additionalProperties": false,
        "$defs": { "colour": { "enum": ["warm", "灯", "</tool_call>"] } },
    })
}

#[track_caller]
fn assert_is_a_lamp(text: &str) {
    let lamp: Value = serde_json::from_str(text).unwrap_or_else(|error| panic!("{text:?}: {error}"));
    assert!(lamp.as_object().unwrap().len() == 3 && lamp["room"].as_str().unwrap().chars().count() <= 6, "{text}");
    assert!((5..=60).contains(&lamp["watts"].as_i64().unwrap()), "{text}");
    assert!(["warm", "灯", "</tool_call>"].contains(&lamp["colour"].as_str().unwrap()), "{text}");
}

fn prepare(model: &LanguageModel, request: &Value) -> sconce_runtime::Result<Prepared> {
    let mut fields = json!({ "prompt": "light", "temperature": 1.5, "top_k": 0, "top_p": 1, "max_tokens": 2000 });
    fields.as_object_mut().unwrap().extend(request.as_object().unwrap().clone());
    let request = Request::from_json(serde_json::from_value(fields).unwrap())?;
    model.files().prepare(&request, &RequestDefaults::new(model.files().settings()))
}

/// Twelve replies of a model with random weights, which wants anything but what is asked.
fn replies(model: &LanguageModel, request: &Value) -> Vec<(Output, Parts)> {
    let prepared = prepare(model, request).unwrap();
    let generation = model.generate_prepared(&vec![prepared.clone(); 12], &prepared.settings).unwrap();
    let parse = |output: Output| (output.clone(), prepared.parser.clone().push(&output.text, output.finish_reason));
    generation.finish().unwrap().into_iter().map(parse).collect()
}

fn tools(strict: bool) -> Value {
    let function = |name: &str, parameters| json!({ "name": name, "parameters": parameters, "strict": strict });
    let odd_name = "off\" | /.*/ \\";
    json!([
        { "type": "function", "function": function("lamp", lamp()) },
        { "type": "function", "function": function(odd_name, Value::Null) },
    ])
}

#[track_caller]
fn assert_calls_are_valid(parts: &Parts) {
    for call in &parts.tool_calls {
        match call.name.as_str() {
            "lamp" => assert_is_a_lamp(&call.arguments),
            name => {
                assert_eq!((name, serde_json::from_str(&call.arguments).ok()), ("off\" | /.*/ \\", Some(json!({}))))
            }
        }
    }
}

#[test]
fn an_answer_meets_its_schema_whether_or_not_the_model_reasons_first() {
    let model = load("tied", in_f32()).unwrap();
    let format = json!({ "type": "json_schema", "json_schema": { "name": "lamp", "schema": lamp() } });
    for thinks in [true, false] {
        // It is keen to reason, and to end its turn while it does.
        let bias = json!({ "303": 20, "302": 5 });
        let request = json!({ "response_format": format, "enable_thinking": thinks, "logit_bias": bias, "thinking_token_budget": 9 });
        for (output, parts) in replies(&model, &request) {
            assert_eq!((output.finish_reason, output.tokens[0] == THINK[0]), (Some(FinishReason::Stop), thinks));
            assert_is_a_lamp(&parts.answer);
        }
    }
}

#[test]
fn required_calls_are_made_and_meet_their_schemas() {
    let model = load("tied", in_f32()).unwrap();
    let named = json!({ "type": "function", "function": { "name": "lamp" } });
    for (choice, parallel, most) in [(json!("required"), true, 99), (json!("required"), false, 1), (named, true, 1)] {
        // It is slow to end its turn.
        let bias = json!({ "300": -6, "302": -6 });
        let request = json!({ "tools": tools(false), "tool_choice": choice, "parallel_tool_calls": parallel, "logit_bias": bias });
        let replies = replies(&model, &request);
        for (output, parts) in &replies {
            assert!((1..=most).contains(&parts.tool_calls.len()) && parts.answer.is_empty(), "{:?}", output.text);
            assert_calls_are_valid(parts);
        }
        assert_eq!(replies.iter().any(|(_, parts)| parts.tool_calls.len() > 1), most > 1);
    }
}

#[test]
fn a_strict_tool_leaves_text_free_until_a_call_begins() {
    let model = load("tied", in_f32()).unwrap();
    let prepared = prepare(&model, &json!({ "tools": tools(true), "logit_bias": { "302": 2 } })).unwrap();
    for seed in 0..6 {
        let settings = Settings { seed, ..prepared.settings.clone() };
        let mut generation = model.generate(vec![prepared.prompt.clone()], &settings).unwrap();
        for id in model.files().tokenizer().encode("a <tool> lamp\n<tool_call>").unwrap() {
            generation.restore(0, id, 0.0).unwrap();
        }
        let output = generation.finish().unwrap().remove(0);
        let parts = prepared.parser.clone().push(&output.text, output.finish_reason);
        assert!(parts.answer == "a <tool> lamp" && !parts.tool_calls.is_empty(), "{:?}", output.text);
        assert_calls_are_valid(&parts);
    }
}

#[test]
fn reasoning_ends_at_its_budget() {
    let model = load("tied", in_f32()).unwrap();
    for budget in [0, 5] {
        let bias = json!({ "303": 100, "304": -100 });
        let request = json!({ "logit_bias": bias, "thinking_token_budget": budget, "max_tokens": 10 });
        for (output, _) in replies(&model, &request) {
            assert_eq!(output.tokens.iter().position(|id| *id == THINK[1]), Some(1 + budget));
            let exact = model.logprobs(&[output.prompt_tokens, output.tokens].concat()).unwrap();
            assert!(
                exact.iter().rev().zip(output.logprobs.iter().rev()).all(|(a, b)| (a - f64::from(*b)).abs() <= 1e-3)
            );
        }
    }
}

#[test]
fn an_end_of_reasoning_that_is_spelled_out_does_not_free_the_answer() {
    let tokenizer = tiny_tokenizer();
    let settings = Settings { grammar: Some(Grammar::json(&tokenizer, lamp()).unwrap()), ..Settings::default() };
    let mut guide = super::Guide::new(&tokenizer, &[THINK[0]], &settings).unwrap();
    let id = |letter: char| tokenizer.encode(&letter.to_string()).unwrap()[0];
    "a</think".chars().for_each(|letter| guide.accept(id(letter)).unwrap());
    assert_eq!([guide.replacement(id('>')), guide.replacement(id('s'))], [Some(THINK[1]), None]);
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name() {
    let tokenizer = tiny_tokenizer();
    for (schema, words) in [
        (json!({ "type": "array", "uniqueItems": true }), "uniqueItems"),
        (json!({ "$ref": "other.json" }), "other.json"),
        (json!({ "type": "string", "pattern": "(" }), "regex"),
        (json!({ "type": "integer", "minimum": 2, "maximum": 1 }), "minimum"),
        (json!({ "enum": (0..60_000).collect::<Vec<_>>() }), "the limit is 262144"),
        (json!(true), "object"),
    ] {
        assert_refused(Grammar::json(&tokenizer, schema), words);
    }
    let model = load("tied", in_f32()).unwrap();
    assert_refused(prepare(&model, &json!({ "tool_choice": "required" })), "no \"tools\"");
    assert_refused(
        prepare(&model, &json!({ "tools": tools(false), "tool_choice": { "function": { "name": "x" } } })),
        "\"x\"",
    );
}

#[test]
fn no_schema_within_the_limits_overflows_a_stack() {
    let tokenizer = tiny_tokenizer();
    let link = |index: usize| (index.to_string(), json!({ "$ref": format!("#/d/{}", index + 1) }));
    let chain: serde_json::Map<_, _> =
        (0..9000).map(link).chain([("9000".into(), json!({ "type": "null" }))]).collect();
    let mut rng = Rng::new(0);
    for schema in [
        json!({ "$ref": "#/d/0", "d": chain }),
        json!({ "$ref": "#" }),
        json!({ "type": "string", "pattern": "a?".repeat(50_000) }),
        json!({ "const": "a".repeat(200_000) }),
        json!({ "type": "array", "minItems": 1_000_000 }),
    ] {
        let Ok(grammar) = Grammar::json(&tokenizer, schema) else { continue };
        let settings = Settings { grammar: Some(grammar), ..Settings::default() };
        let mut guide = super::Guide::new(&tokenizer, &[THINK[1]], &settings).unwrap();
        for _ in 0..10 {
            let Ok(Some(mask)) = guide.mask() else { break };
            let allowed: Vec<u32> = (0..320).filter(|id| mask.allows(*id)).collect();
            guide.accept(allowed[rng.below(allowed.len())]).unwrap();
        }
    }
}
