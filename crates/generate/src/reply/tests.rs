use sconce_runtime::Rng;
use serde_json::json;

use super::*;
use crate::testing::{qwen3_json, shared};
use crate::{Chat, ChatTemplate, Message, TextStream};

const CALL: &str = "<tool_call>\n{\"name\": \"lamp\", \"arguments\": {\"room\": \"hall\"}}\n</tool_call>";

fn tools() -> Vec<Value> {
    let properties =
        json!({ "room": { "type": "string" }, "watts": { "type": ["integer", "null"] }, "on": { "type": "boolean" } });
    vec![json!({ "type": "function", "function": { "name": "lamp", "parameters": { "properties": properties } } })]
}

fn parts(reasoning: &str, answer: &str, arguments: &[&str]) -> Parts {
    let call = |arguments: &&str| ToolCall { name: "lamp".into(), arguments: (*arguments).into() };
    Parts { reasoning: reasoning.into(), answer: answer.into(), tool_calls: arguments.iter().map(call).collect() }
}

fn in_pieces<'a>(parser: &ReplyParser, pieces: impl IntoIterator<Item = &'a str>) -> Parts {
    let mut parser = parser.clone();
    let mut whole = Parts::default();
    pieces.into_iter().for_each(|piece| whole.extend(parser.push(piece, None)));
    whole.extend(parser.push("", Some(FinishReason::Stop)));
    whole
}

/// Parses `text` whole, and requires the same with a cut at every place.
#[track_caller]
fn parse(parser: &ReplyParser, text: &str) -> Parts {
    let whole = parser.clone().push(text, Some(FinishReason::Stop));
    for (cut, _) in text.char_indices() {
        assert_eq!(in_pieces(parser, [&text[..cut], &text[cut..]]), whole, "{text:?} cut at {cut}");
    }
    whole
}

#[test]
fn reasoning_is_parted_from_the_answer() {
    for (phase, text, expected) in [
        (Phase::Undecided, "<think>\nso\n\nyes\n</think>\n\nYes.\n", parts("so\n\nyes", "Yes.\n", &[])),
        (Phase::Undecided, "\n<think>\n\n</think>\n\n  Yes", parts("", "  Yes", &[])),
        (Phase::Undecided, " <thin<think>a</think>", parts("", " <thin<think>a</think>", &[])),
        (Phase::Undecided, "<think>a <</think", parts("a <</think", "", &[])),
        (Phase::Undecided, " <thi", parts("", " <thi", &[])),
        (Phase::Reasoning, "a</think>b</think>", parts("a", "b</think>", &[])),
        (Phase::Answer, "<think>a</think>", parts("", "<think>a</think>", &[])),
        (Phase::Answer, CALL, parts("", CALL, &[])),
    ] {
        assert_eq!(parse(&ReplyParser::starting(phase, &[]), text), expected);
    }
}

#[test]
fn calls_are_found_and_anything_else_stays_text() {
    let parser = ReplyParser::starting(Phase::Undecided, &tools());
    let hall = r#"{"room": "hall"}"#;
    let quoting = r#"{"room": "\\\"</tool_call>", "watts": 123456789012345678901234567890}"#;
    let elements = "<tool_call>\n<function=lamp>\n<parameter=room>\n12\n\"a\n</parameter>\n<parameter=watts>\n12\n</parameter>\n\
                    <parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>";
    let broken = "<tool_call>\n{\"name\": \"lamp, \"arguments\": {}}\n</tool_call>";
    for (text, expected) in [
        (format!("Sure.\n{CALL}\n{CALL}\n"), parts("", "Sure.", &[hall, hall])),
        (format!("{CALL} done "), parts("", " done ", &[hall])),
        (CALL.replace(hall, quoting), parts("", "", &[quoting])),
        (CALL.replace(hall, &json!(hall).to_string()), parts("", "", &[hall])),
        (CALL.replace(CALL_END, ""), parts("", "", &[hall])),
        (r#"<tool_call>{"name": "lamp"}</tool_call>"#.into(), parts("", "", &["{}"])),
        (elements.into(), parts("", "", &[r#"{"room":"12\n\"a","watts":12,"on":true}"#])),
        (format!("a {broken}\n{CALL}"), parts("", &format!("a {broken}"), &[hall])),
        (CALL.replace(hall, "[1]"), parts("", &CALL.replace(hall, "[1]"), &[])),
        (CALL[..30].into(), parts("", &CALL[..30], &[])),
        (format!("<think>{CALL}</think>"), parts(CALL, "", &[hall])),
        (format!("<think>{CALL}"), parts(CALL, "", &[hall])),
        (format!("<think>{CALL}</think>{CALL}"), parts(CALL, "", &[hall])),
        (format!("<think>{CALL}</think>No."), parts(CALL, "No.", &[])),
    ] {
        assert_eq!(parse(&parser, &text), expected, "{text:?}");
    }
}

#[test]
fn any_output_parses_alike_in_any_pieces_and_loses_only_tags_and_calls() {
    let fragments: Vec<&str> =
        "<think>|</think>|<tool_call>|</tool_call>|<|</|<tool|_call>|think>|{|}|\"|\\|\n| |灯|a|\"name\"|:|,|\
                                \"arguments\"|<function=|>|</function>|<parameter=|</parameter>|\0|{\"name\": \"lamp\"}"
            .split('|')
            .chain([CALL])
            .collect();
    let mut rng = Rng::new(20);
    let mut calls = 0;
    for _ in 0..4000 {
        let text: String = (0..rng.below(14)).map(|_| fragments[rng.below(fragments.len())]).collect();
        let phase = [Phase::Undecided, Phase::Reasoning, Phase::Answer][rng.below(3)];
        let parser = ReplyParser::starting(phase, &tools());
        let whole = in_pieces(&parser, [text.as_str()]);
        let mut rest = text.as_str();
        let pieces = std::iter::from_fn(|| {
            let (piece, later) = rest.split_at(rest.ceil_char_boundary(1 + rng.below(6)));
            rest = later;
            Some(piece).filter(|piece| !piece.is_empty())
        });
        assert_eq!(in_pieces(&parser, pieces), whole, "{text:?}");
        calls += whole.tool_calls.len();
        assert!(
            whole.tool_calls.iter().all(|call| serde_json::from_str::<Value>(&call.arguments).unwrap().is_object())
        );
        if whole.tool_calls.is_empty() {
            let count = |text: &str| text.matches(['a', '灯', '{', '"']).count();
            assert_eq!(count(&whole.reasoning) + count(&whole.answer), count(&text), "{text:?}");
        }
    }
    assert!(calls > 300);
}

#[test]
fn deep_nesting_and_long_runs_are_parsed_in_one_sweep() {
    let parser = ReplyParser::starting(Phase::Undecided, &tools());
    let start = std::time::Instant::now();
    for (head, run) in
        [("<tool_call>{\"arguments\":", "["), ("<tool_call>{\"", "</tool_call>"), ("", " "), ("<think>a", "\n")]
    {
        let text = head.to_owned() + &run.repeat(100_000) + "b";
        let parsed = in_pieces(&parser, text.split_inclusive(run));
        assert!(parsed.reasoning.len() + parsed.answer.len() >= text.len() - "<think>".len());
    }
    assert!(start.elapsed().as_secs() < 20);
}

/// The template writes a reply as the model was trained to, and the parser must give back what went in.
#[test]
#[ignore = "needs the shared data"]
fn what_qwen3s_templates_write_is_read_back_token_by_token() {
    let tokenizer = Tokenizer::from_json(&qwen3_json()).unwrap();
    let file = |name: &str| std::fs::read_to_string(shared(name)).unwrap();
    let thinking: Value = serde_json::from_str(&file("Qwen3-4B-Thinking-2507/tokenizer_config.json")).unwrap();
    let words = ["lamp", " ", "\n", "🕯", "灯", "\"", "\\", "{", "}", "<", ">", "</", "tool_call", "'", "12"];
    let mut rng = Rng::new(3);
    for (source, enable_thinking, reasons) in [
        (file("templates/qwen3_hybrid.jinja"), None, true),
        (file("templates/qwen3_hybrid.jinja"), Some(false), false),
        (file("templates/qwen3_hybrid_early.jinja"), None, true),
        (file("templates/qwen3_instruct_2507.jinja"), None, false),
        (thinking["chat_template"].as_str().unwrap().into(), None, true),
    ] {
        let template = ChatTemplate::new(&source).unwrap();
        for _ in 0..60 {
            let mut phrase =
                || format!("a{}z", (0..rng.below(8)).map(|_| words[rng.below(words.len())]).collect::<String>());
            let [reasoning, answer, room] = [phrase(), phrase(), phrase() + CALL_END];
            let reasoning = if reasons { reasoning } else { String::new() };
            let answer = answer.replace(CALL_START, "");
            let count = rng.below(3);
            let turn = json!({ "role": "assistant", "content": answer, "reasoning_content": reasoning });
            let add_call = |turn: Message, _| turn.with_tool_call("lamp", json!({ "room": room }));
            let turn = (0..count).fold(Message::try_from(turn).unwrap(), add_call);

            let mut chat = Chat { tools: tools(), enable_thinking, ..Chat::new([Message::user("light")]) };
            let prompt = template.render(&chat).unwrap();
            chat.messages.push(turn);
            chat.add_generation_prompt = false;
            let rendered = template.render(&chat).unwrap();
            let reply = rendered.strip_prefix(&prompt).unwrap().strip_suffix("<|im_end|>\n").unwrap();

            let parser = ReplyParser::new(&tokenizer, &tokenizer.encode(&prompt).unwrap(), &tools());
            let mut stream = TextStream::new(&tokenizer, &[]).unwrap();
            let pieces: Vec<String> = tokenizer.encode(reply).unwrap().into_iter().map(|id| stream.push(id)).collect();
            let arguments = format!("{{\"room\": {}}}", json!(room));
            let expected = parts(&reasoning, &answer, &vec![arguments.as_str(); count]);
            assert_eq!(in_pieces(&parser, pieces.iter().map(String::as_str)), expected, "{reply:?}");
            assert_eq!(parse(&parser, reply), expected);
        }
    }
}
