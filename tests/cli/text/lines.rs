//! The keys of a line in a file of prompts.

use super::*;

#[test]
fn conversations_get_transformers_tokens() {
    let sandbox = with_template(reference("template").as_str().unwrap());
    let cases = reference("lines");
    write_lines(&sandbox, &column(&cases, "line"));
    assert_eq!(column(&sandbox.json(LINES)["outputs"], "prompt_tokens"), column(&cases, "ids"));
}

#[test]
fn a_lines_settings_do_what_the_flags_do() {
    let sandbox = Sandbox::new();
    let cases = [
        (json!({"temperature": 0, "max_tokens": 5.0}), "--temperature 0 --max-tokens 5"),
        (json!({"seed": 7, "max_completion_tokens": 9, "n": 1, "top_p": null}), "--seed 7 --max-tokens 9"),
        (json!({"seed": 1, "temperature": 3, "top_k": -1}), "--seed 1 --temperature 3 --top-k 0 --max-tokens 12"),
        (json!({"seed": 1, "temperature": 3, "top_p": 0.3}), "--seed 1 --temperature 3 --top-p 0.3 --max-tokens 12"),
        (json!({"seed": 1, "temperature": 3, "min_p": 0.8}), "--seed 1 --temperature 3 --min-p 0.8 --max-tokens 12"),
        (json!({"temperature": 0, "repetition_penalty": 9}), "--temperature 0 --repetition-penalty 9 --max-tokens 12"),
        (json!({"temperature": 0, "presence_penalty": -2}), "--temperature 0 --presence-penalty -2 --max-tokens 12"),
        (json!({"temperature": 0, "frequency_penalty": -2}), "--temperature 0 --frequency-penalty -2 --max-tokens 12"),
    ];
    let mut lines: Vec<Value> = cases.iter().map(|(line, _)| line.clone()).collect();
    lines.iter_mut().for_each(|line| line["prompt"] = json!("light"));
    write_lines(&sandbox, &lines);
    let together = sandbox.json("generate @qwen3/tied --dtype f32 --prompts prompts.jsonl --max-tokens 12");
    for (tokens, (_, flags)) in column(&together["outputs"], "tokens").iter().zip(cases) {
        let alone = sandbox.json(&format!("generate @qwen3/tied --dtype f32 --prompt light {flags}"));
        assert_eq!(*tokens, alone["outputs"][0]["tokens"], "{flags}");
    }
}

#[test]
fn a_stop_string_is_the_lines_own_and_labels_come_back() {
    let sandbox = Sandbox::new();
    let case = &read_json("qwen3/expected.json")["tied"][0];
    let first = json!({"prompt": case["prompt"], "stop": "Aon", "id": "a", "metadata": {"answer": 4}});
    write_lines(&sandbox, &[first, json!({"prompt": case["prompt"], "id": 2})]);
    let raw = if case["raw"] == true { "--raw" } else { "" };
    let line =
        format!("generate @qwen3/tied --dtype f32 --prompts prompts.jsonl --temperature 0 --max-tokens 12 {raw}");
    let outputs = &sandbox.json(&line)["outputs"];
    let whole = case["text"].as_str().unwrap();
    assert_eq!(column(outputs, "text"), [whole.split_once("Aon").unwrap().0, whole]);
    assert_eq!(column(outputs, "id"), [json!("a"), json!(2)]);
    assert_eq!(outputs[0]["metadata"], json!({"answer": 4}));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let sandbox = with_model();
    let picture = json!([{"type": "image_url", "image_url": {"url": "a.png"}}]);
    let call = json!({"role": "assistant", "content": "", "tool_calls": [{"name": "lamp"}]});
    for (line, words) in [
        (json!({"prompt": "a", "temprature": 0}), "temprature"),
        (json!({"prompt": "a", "best_of": 2, "suffix": "b"}), r#""best_of", "suffix""#),
        (json!({"prompt": "a", "n": 2}), "--out"),
        (json!({"prompt": "a", "logit_bias": {"999": 5}}), "logit_bias"),
        (json!({"prompt": "a", "top_p": 2}), "top_p"),
        (json!({"prompt": "a", "max_tokens": 2.5}), "max_tokens"),
        (json!({"prompt": "a", "max_tokens": 2, "max_new_tokens": 3}), "max_new_tokens"),
        (json!({"prompt": "a", "stop": ["<|im_start|>user"]}), "special token"),
        (json!({"prompt": "a", "chat_template_kwargs": {"thinking": false}}), r#"no variable "thinking""#),
        (json!({"prompt": "a", "chat_template_kwargs": {"enable_thinking": "no"}}), "enable_thinking"),
        (json!({"prompt": "a", "chat_template_kwargs": {"messages": []}}), r#"variable "messages""#),
        (json!({"prompt": "a", "enable_thinking": true, "chat_template_kwargs": {"enable_thinking": false}}), "once"),
        (json!({"prompt": "a", "documents": [{"text": "b"}]}), "documents"),
        (json!({"messages": [{"role": "user", "content": picture}]}), "image_url"),
        (json!({"messages": [{"role": "user", "content": "a", "images": ["a.png"]}]}), "images"),
        (json!({"messages": [user("a"), call, user("b")]}), "tool_calls"),
    ] {
        write_lines(&sandbox, &[json!({"prompt": "a"}), line]);
        sandbox.says(LINES, 2, &["line 2", words]);
    }
}
