//! Standard input.

use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};

use super::*;

const GENERATE: &str = "generate @qwen3/tied --max-tokens 1";

fn asked(question: &str) -> String {
    format!("user\n{question}\nassistant\n")
}

#[test]
fn piped_text_is_the_prompt_or_follows_it() {
    let sandbox = Sandbox::new();
    for (flags, input, expected) in [
        ("--prompt Shorten", "the lamp\n", asked("Shorten\n\nthe lamp")),
        ("", "\u{feff}the\r\nlamp\r\n", asked("the\nlamp")),
        ("--prompt -", "the lamp\n", asked("the lamp")),
        ("--prompt Shorten", "", asked("Shorten")),
        ("--raw --prompt the", " lamp\n", "the lamp\n".into()),
        ("--prompts -", r#"{"prompt": "a"}"#, asked("a")),
    ] {
        let run = run_with_input(&sandbox, &format!("{GENERATE} {flags}"), input);
        assert_eq!(prompt_text(&outputs(&run)[0]), expected, "{flags}");
    }
}

#[test]
fn piped_text_that_has_no_use_is_refused() {
    let sandbox = Sandbox::new();
    write_lines(&sandbox, &[json!({"prompt": "a"})]);
    for (flags, input, words) in [
        ("--prompts prompts.jsonl", &b"more"[..], "unread"),
        ("--prompt a", b"caf\xe9", "UTF-8"),
        ("", b"", "no prompt"),
    ] {
        let run = run_with_input(&sandbox, &format!("{GENERATE} {flags}"), input);
        let said = String::from_utf8_lossy(&run.stderr);
        assert!(run.status.code() == Some(2) && said.contains(words), "{flags}: {said}");
    }
}

#[test]
fn an_idle_pipe_is_waited_for_only_on_request() {
    let sandbox = Sandbox::new();
    let start = |flags: &str| {
        let mut command = sandbox.command(&format!("{GENERATE} --json --prompt a {flags}"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        (child.stdin.take().unwrap(), child)
    };
    let (mut slow_input, patient) = start("--stdin");
    let (_idle_input, hasty) = start("");
    let run = hasty.wait_with_output().unwrap();
    assert_eq!(prompt_text(&outputs(&run)[0]), asked("a"));
    assert!(String::from_utf8_lossy(&run.stderr).contains("--stdin"));

    slow_input.write_all(b"b").unwrap();
    drop(slow_input);
    assert_eq!(prompt_text(&outputs(&patient.wait_with_output().unwrap())[0]), asked("a\n\nb"));
}

#[test]
fn text_that_comes_too_late_is_an_error() {
    let sandbox = Sandbox::new();
    // The job cannot go on until the test has written this pipe, which it does after the late text.
    assert!(std::process::Command::new("mkfifo").arg(sandbox.path("tools")).status().unwrap().success());
    let mut command = sandbox.command(&format!("{GENERATE} --prompt a --tools tools"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut tools = fs::OpenOptions::new().write(true).open(sandbox.path("tools")).unwrap();
    child.stdin.as_ref().unwrap().write_all(b"late").unwrap();
    tools.write_all(b"[]").unwrap();
    drop(tools);
    let said: Vec<String> = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap).collect();
    assert_eq!(child.wait().unwrap().code(), Some(2));
    assert!(said.concat().contains("too late"), "{said:?}");
}

#[test]
fn the_file_of_a_shells_loop_is_left_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("questions.txt", "a\nb\n");
    let mut file = fs::File::open(sandbox.path("questions.txt")).unwrap();
    file.seek(SeekFrom::Start(2)).unwrap();
    let run =
        sandbox.command(&format!("{GENERATE} --json --prompt a")).stdin(file.try_clone().unwrap()).output().unwrap();
    assert_eq!(prompt_text(&outputs(&run)[0]), asked("a"));
    assert!(String::from_utf8_lossy(&run.stderr).contains("left alone"));
    let mut rest = String::new();
    file.read_to_string(&mut rest).unwrap();
    assert_eq!(rest, "b\n");
}
