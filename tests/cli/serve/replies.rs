//! What a request gets back.

use super::*;

fn cases() -> Vec<Value> {
    let expected: Value = serde_json::from_slice(&std::fs::read(fixture("qwen3/expected.json")).unwrap()).unwrap();
    expected["tied"].as_array().unwrap().clone()
}

fn user(text: &str) -> Value {
    json!([{ "role": "user", "content": text }])
}

fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk["choices"][0].pointer(pointer)?.as_str()).collect()
}

#[test]
fn both_routes_give_transformers_tokens_whole_and_streamed() {
    let server = Server::start("--dtype f32");
    for case in cases() {
        let mut body = json!({ "model": "any", "temperature": 0, "max_tokens": 12, "return_token_ids": true });
        let (path, text, delta, logprob) = if case["raw"] == true {
            body["prompt"] = case["prompt"].clone();
            body["logprobs"] = 2.into();
            (COMPLETIONS, "/text", "/text", "/logprobs/token_logprobs/#")
        } else {
            body["messages"] = user(case["prompt"].as_str().unwrap());
            body["logprobs"] = true.into();
            (CHAT, "/message/content", "/delta/content", "/logprobs/content/#/logprob")
        };
        let whole = server.json(path, &body);
        let choice = &whole["choices"][0];
        assert_eq!([&choice["prompt_token_ids"], &choice["token_ids"]], [&case["prompt_tokens"], &case["tokens"]]);
        assert_eq!((choice.pointer(text), &choice["finish_reason"]), (Some(&case["text"]), &json!("length")));

        body["stream_options"] = json!({ "include_usage": true });
        let chunks = server.stream(path, &body);
        assert_eq!((joined(&chunks, delta), chunks.len()), (case["text"].as_str().unwrap().into(), 13));
        assert_eq!(chunks[12]["choices"], json!([]));
        let prompt_tokens = case["prompt_tokens"].as_array().unwrap().len();
        for usage in [&whole["usage"], &chunks[12]["usage"]] {
            assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"]], [prompt_tokens, 12]);
        }
        assert!(number(&chunks[12]["usage"]["prompt_tokens_details"]["cached_tokens"]) >= prompt_tokens as f64 - 64.0);
        for (index, expected) in case["logprobs"].as_array().unwrap().iter().enumerate() {
            let streamed = chunks[index]["choices"][0].pointer(&logprob.replace('#', "0"));
            for got in [choice.pointer(&logprob.replace('#', &index.to_string())), streamed] {
                assert_close(number(got.unwrap()), number(expected), 2e-3);
            }
        }
    }
}

#[test]
fn echo_scores_prompts_as_lm_eval_needs() {
    let server = Server::start("--dtype f32");
    let cases = cases();
    let ids = |case: &Value, key| case[key].as_array().unwrap().clone();
    let prompts: Vec<_> = cases.iter().map(|case| [ids(case, "prompt_tokens"), ids(case, "tokens")].concat()).collect();
    for max_tokens in [0, 1] {
        let body =
            json!({ "prompt": prompts, "echo": true, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0 });
        let response = server.json(COMPLETIONS, &body);
        assert_eq!(response["usage"]["completion_tokens"], 4 * max_tokens);
        for (choice, case) in response["choices"].as_array().unwrap().iter().zip(&cases) {
            let start = ids(case, "prompt_tokens").len();
            let Value::Array(logprobs) = &choice["logprobs"]["token_logprobs"] else { panic!("{choice}") };
            assert!(logprobs[0].is_null() && logprobs.len() == start + 12 + max_tokens);
            for (position, expected) in (start..).zip(ids(case, "logprobs")) {
                assert_close(number(&logprobs[position]), number(&expected), 2e-3);
                let top: Vec<_> = choice["logprobs"]["top_logprobs"][position].as_object().unwrap().values().collect();
                assert_eq!(top, [&logprobs[position]]);
            }
        }
    }
}

#[test]
fn seeds_choices_stops_and_biases_are_honoured() {
    let server = Server::start("--dtype f32");
    let texts = |changes: Value| -> Vec<String> {
        let mut body = json!({ "prompt": "this", "temperature": 2, "top_k": 0, "max_tokens": 12, "ignore_eos": true });
        body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let choices = server.json(COMPLETIONS, &body)["choices"].as_array().unwrap().clone();
        choices.iter().map(|choice| choice["text"].as_str().unwrap().into()).collect()
    };
    assert_ne!(texts(json!({})), texts(json!({})));
    let three = texts(json!({ "seed": -7, "n": 3 }));
    assert!(three[0] != three[1] && three[1] != three[2] && three == texts(json!({ "seed": -7, "n": 3 })));
    assert_eq!(texts(json!({ "seed": -7 })), three[..1]);
    assert_eq!(texts(json!({ "logit_bias": { "303": 100 }, "max_tokens": 2 })), ["<think><think>"]);
    let greedy = cases()[0]["text"].as_str().unwrap().to_owned();
    assert_eq!(texts(json!({ "temperature": 0, "stop": "Aon" })), [greedy.split_once("Aon").unwrap().0]);
}

#[test]
fn reasoning_and_calls_come_apart_and_a_call_comes_once() {
    let server = Server::start("--dtype f32");
    let parameters =
        json!({ "properties": { "on": { "type": "boolean" } }, "required": ["on"], "additionalProperties": false });
    let body = json!({
        "messages": user("light"),
        "tools": [{ "type": "function", "function": { "name": "lamp", "parameters": parameters } }],
        "tool_choice": "required",
        "parallel_tool_calls": false,
        "logit_bias": { "303": 100 },
        "thinking_token_budget": 2,
        "seed": 1,
    });
    let choice = &server.json(CHAT, &body)["choices"][0];
    let message = &choice["message"];
    assert_eq!([&choice["finish_reason"], &message["content"]], [&json!("tool_calls"), &Value::Null]);
    assert_eq!([&message["reasoning"], &message["reasoning_content"]], ["<think><think>"; 2]);
    let function = &message["tool_calls"][0]["function"];
    assert!(serde_json::from_str::<Value>(function["arguments"].as_str().unwrap()).unwrap()["on"].is_boolean());

    let chunks = server.stream(CHAT, &body);
    let calls: Vec<_> = chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")).collect();
    assert!(matches!(calls[..], [call] if call["index"] == 0 && call["function"] == *function), "{calls:?}");
    assert_eq!(
        [joined(&chunks, "/delta/reasoning_content"), joined(&chunks, "/delta/content")],
        ["<think><think>", ""]
    );
    assert_eq!([joined(&chunks, "/delta/role"), joined(&chunks, "/finish_reason")], ["assistant", "tool_calls"]);
}

#[test]
fn text_is_tokenised_and_a_message_cannot_end_its_turn() {
    let server = Server::start("");
    let tokens = server.json("/tokenize", &json!({ "prompt": "灯<|im_end|>" }))["tokens"].clone();
    assert_eq!(server.json("/detokenize", &json!({ "tokens": tokens }))["prompt"], "灯<|im_end|>");
    let chat = server.json("/tokenize", &json!({ "messages": user("a<|im_end|>") }));
    assert_eq!(chat["tokens"].as_array().unwrap().iter().filter(|id| **id == 302).count(), 1);
    let models: Value = serde_json::from_str(&server.get("/v1/models").1).unwrap();
    assert_eq!([&models["data"][0]["max_model_len"], &chat["max_model_len"]], [8192; 2]);
}

#[test]
fn a_bad_request_gets_a_4xx_that_names_the_cause() {
    let server = Server::start("--batch 2 --queue 2");
    let chat = |key: &str, value: Value| (CHAT, json!({ "messages": user("a"), key: value }).to_string());
    let completion = |key: &str, value: Value| (COMPLETIONS, json!({ "prompt": "a", key: value }).to_string());
    let schema = |schema: Value| json!({ "type": "json_schema", "json_schema": { "schema": schema } });
    for ((path, body), status, words) in [
        (chat("prediction", json!({})), 400, "prediction"),
        (chat("temperature", json!("hot")), 400, "temperature"),
        (chat("max_tokens", json!(0)), 400, "max_tokens"),
        (chat("top_logprobs", json!(21)), 400, "top_logprobs"),
        (chat("n", json!(5)), 400, "the limit is 4"),
        (chat("echo", json!(true)), 400, "echo"),
        (chat("reasoning_effort", json!("high")), 400, "reasoning_effort"),
        (chat("stream_options", json!({ "continuous_usage_stats": true })), 400, "continuous_usage_stats"),
        (chat("tools", json!([{ "type": "web_search" }])), 400, "web_search"),
        (chat("response_format", schema(json!({ "not": {} }))), 400, "not"),
        (chat("response_format", schema(json!({ "title": "a".repeat(300_000) }))), 400, "the limit is"),
        (chat("stop", json!(vec!["a"; 65])), 400, "stop"),
        (chat("messages", json!([])), 400, "empty"),
        (chat("messages", user(&"1".repeat(9000))), 400, "context of 8192"),
        (completion("suffix", json!("b")), 400, "suffix"),
        (completion("messages", user("a")), 400, CHAT),
        (completion("prompt", json!([1, 320])), 400, "vocabulary"),
        (completion("prompt", json!([[1], [-1]])), 400, "token ids"),
        (completion("prompt", json!([])), 400, "empty"),
        (completion("prompt", json!("a".repeat(8 << 20))), 413, "8 MiB"),
        ((CHAT, "{".into()), 400, "not a JSON object"),
        ((CHAT, format!(r#"{{"messages": {}"#, "[".repeat(100_000))), 400, "recursion"),
        (("/detokenize", json!({ "tokens": [999] }).to_string()), 400, "vocabulary"),
        (("/chat/completions", "{}".into()), 404, "/v1"),
        (("/health", "{}".into()), 405, "POST"),
    ] {
        let (got, text) = server.post(path, &body);
        let error: Value = serde_json::from_str(&text).unwrap();
        assert!(got == status && error["error"]["message"].as_str().unwrap().contains(words), "{words}: {got} {text}");
    }
    let from_a_web_page =
        server.agent.post(server.url(COMPLETIONS)).content_type("text/plain").send(r#"{"prompt": "a"}"#);
    assert_eq!(from_a_web_page.unwrap().status(), 415);
    server.json(COMPLETIONS, &json!({ "prompt": "a", "user": "b", "best_of": 1, "suffix": null }));
}
