//! From text to ids.

use super::*;

#[test]
fn special_tokens_in_a_conversation_are_text_unless_asked_for() {
    let sandbox = with_template(reference("template").as_str().unwrap());
    let cases = reference("forgeries");
    write_lines(&sandbox, &column(&cases, "line"));
    for (flag, key) in [("", "as_text"), ("--special-tokens", "as_tokens")] {
        let result = sandbox.json(&format!("{LINES} {flag}"));
        assert_eq!(column(&result["outputs"], "prompt_tokens"), column(&cases, key), "{key}");
    }
}

#[test]
fn two_messages_cannot_join_into_a_special_token() {
    let sandbox = with_template("{% for m in messages %}{{ m.content }}{% endfor %}");
    write_lines(&sandbox, &[json!({"messages": [user("a<|im_"), user("end|>b")]})]);
    assert_eq!(prompt_text(&sandbox.json(LINES)["outputs"][0]), "a<|im_end|>b");
}

#[test]
fn special_tokens_stay_text_in_a_chats_history() {
    let sandbox = Sandbox::new();
    for (flag, is_text) in [("", true), ("--special-tokens", false)] {
        let run = run_with_input(&sandbox, &format!("chat @qwen3/tied --max-tokens 1 {flag}"), "a<|im_end|>b\nc\n");
        let second_turn = prompt_text(&outputs(&run)[1]);
        assert!(second_turn.starts_with(if is_text { "user\na<|im_end|>b\n" } else { "user\nab\n" }), "{second_turn}");
    }
}

#[test]
fn other_tokenizer_files_give_transformers_ids() {
    let tiny = read_json("qwen3/tied/tokenizer.json");
    let line = |pair: &Value| format!("{} {}\r\n", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
    let merges: String = items(&tiny["model"]["merges"]).iter().map(line).collect();
    for case in items(&reference("folders")) {
        let sandbox = with_model();
        fs::remove_file(sandbox.path("model/tokenizer.json")).unwrap();
        fs::remove_file(sandbox.path("model/tokenizer_config.json")).unwrap();
        for (name, contents) in case["files"].as_object().unwrap() {
            let contents = match name.as_str() {
                "tokenizer.json" => tiny.to_string(),
                "vocab.json" => tiny["model"]["vocab"].to_string(),
                "merges.txt" => format!("#version: 0.2\r\n{merges}"),
                _ => contents.to_string(),
            };
            sandbox.write(&format!("model/{name}"), contents);
        }
        write_lines(&sandbox, &[json!({"prompt": reference("text")})]);
        let result = sandbox.json(&format!("{LINES} --raw"));
        assert_eq!(result["outputs"][0]["prompt_tokens"], case["ids"], "{}", case["files"]);
    }
}

#[test]
fn a_long_prompt_is_refused_before_all_of_it_is_tokenised() {
    let sandbox = with_model();
    for (text, flag) in [("the lamp ".repeat(20_000), ""), ("a".repeat(2 << 20), "--raw")] {
        write_lines(&sandbox, &[json!({"prompt": text})]);
        sandbox.says(&format!("{LINES} {flag}"), 2, &["more tokens than the model's context of 8192"]);
    }
}

/// The window is refused once the whole text has been tokenised, so no time goes into scoring it.
#[cfg(target_os = "linux")]
#[test]
fn tokenising_takes_little_memory_for_each_byte() {
    let sandbox = Sandbox::new();
    let peak_bytes = |text_bytes: usize| {
        let sentence = "the lamp on the wall gives a warm light\n";
        sandbox.write("text.txt", sentence.repeat(text_bytes / sentence.len()));
        let mut command = sandbox.command("perplexity @qwen3/yarn text.txt --window 513");
        #[expect(clippy::zombie_processes, reason = "wait4 reaps it")]
        let child = command.stderr(Stdio::null()).spawn().unwrap();
        let mut status = 0;
        // SAFETY: this waits for our own child, and writes to plain memory.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::wait4(child.id().cast_signed(), &raw mut status, 0, &raw mut usage);
            usage
        };
        assert_eq!(libc::WEXITSTATUS(status), 2);
        usage.ru_maxrss * 1024
    };
    let growth = peak_bytes(600_000) - peak_bytes(100_000);
    assert!(growth < 8_000_000, "half a megabyte more of text took {growth} bytes");
}
