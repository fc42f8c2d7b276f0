//! Files as people save them, and the command in a shell's pipeline.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::harness::*;

/// `text` as editors and shells save it.
fn as_saved(text: &str) -> [(&'static str, Vec<u8>); 6] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
    [
        ("BOM", format!("\u{feff}{text}").into()),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("CR", text.replace('\n', "\r").into()),
        ("UTF-16 LE", utf16(u16::to_le_bytes)),
        ("UTF-16 BE", utf16(u16::to_be_bytes)),
        ("BOM and CRLF", windows.into()),
    ]
}

/// Those forms and one with blank lines, for formats in which they mean nothing.
fn as_saved_or_spaced(text: &str) -> impl Iterator<Item = (&'static str, Vec<u8>)> {
    as_saved(text).into_iter().chain([("blank lines", format!("\n\n{}", text.replace('\n', "\n \t\n\n")).into())])
}

/// A sandbox that is also the home folder, with the fixtures in `~/fixtures`.
fn home() -> Sandbox {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(fixture(""), sandbox.path("fixtures")).unwrap();
    sandbox
}

#[track_caller]
fn json(mut command: Command, home: &Sandbox) -> Value {
    let output = command.arg("--json").env("HOME", home.path("")).output().unwrap();
    assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

const CONFIG: &str = "# Größe\n[model]\nfrom = 'fixtures/vision/mae'\n[data]\ntrain = 'fixtures/vision/images'\n\
    [train]\nsteps = 2\nbatch = 2\n[optimizer]\nlr = 0.0001\nclip = 1.0\n";

#[test]
fn a_config_trains_alike_however_it_was_saved_or_spelled() {
    let sandbox = home();
    let losses = |bytes: &[u8]| {
        sandbox.write("my.toml", bytes);
        json(sandbox.command("train ~/my.toml --out ~/run"), &sandbox);
        let losses = sandbox.losses("run");
        fs::remove_dir_all(sandbox.path("run")).unwrap();
        losses
    };
    let clean = losses(CONFIG.as_bytes());
    let spelled = [("0.0001", "1e-4"), ("1.0", "1"), ("'fixtures", "'~/fixtures")];
    for (form, bytes) in
        as_saved_or_spaced(CONFIG).chain(spelled.map(|(from, to)| (to, CONFIG.replace(from, to).into())))
    {
        assert_eq!(losses(&bytes), clean, "{form}");
    }
    assert_ne!(losses(CONFIG.replace("0.0001", "1e-2").as_bytes()), clean);
}

#[test]
fn a_config_that_cannot_be_understood_names_the_cause() {
    let sandbox = home();
    let latin1: Vec<u8> = CONFIG.chars().map(|letter| letter as u8).collect();
    for (bytes, cause) in [
        (latin1, "line 1 is not valid UTF-8"),
        ("[train]\n".encode_utf16().flat_map(u16::to_le_bytes).collect(), "UTF-16 without a byte-order mark"),
        (CONFIG.replace("steps = 2", "steps = 2.5").into(), "train.steps"),
        (CONFIG.replace("0.0001", "'1e-4'").into(), "optimizer.lr"),
        (CONFIG.replace("0.0001", "0,0001").into(), "line 10"),
    ] {
        sandbox.write("my.toml", bytes);
        sandbox.says("train my.toml", 2, &["my.toml", cause]);
    }
}

#[test]
fn an_rae_file_evaluates_alike_however_it_was_saved_or_spelled() {
    let sandbox = home();
    let mut yaml = fs::read_to_string(fixture("vision/rae/rae.yaml")).unwrap();
    for start in ["_path: ", "_path': '"] {
        yaml = yaml.replace(start, &format!("{start}~/fixtures/vision/rae/"));
    }
    let loss =
        |model: &str| json(sandbox.command(&format!("eval {model} ~/fixtures/vision/images")), &sandbox)["loss"].take();
    let clean = loss("@vision/rae/rae.yaml");
    for (form, bytes) in
        as_saved_or_spaced(&yaml).chain(["8e-1", "1"].map(|tau| (tau, yaml.replace("0.8", tau).into())))
    {
        sandbox.write("RAE.YAML", bytes);
        assert_eq!(loss("~/RAE.YAML"), clean, "{form}");
    }
}

#[test]
fn prompts_and_texts_give_the_same_tokens_however_they_were_saved() {
    let sandbox = home();
    let run = |line: &str, field: &str, bytes: &[u8]| {
        sandbox.write("input", bytes);
        json(sandbox.command(line), &sandbox)[field].take()
    };
    let prompts = "{\"prompt\": \"café 🕯\"}\n{\"messages\": [{\"role\": \"user\", \"content\": \"a\\nb\"}]}\n";
    let generate =
        |bytes: &[u8]| run("generate ~/fixtures/qwen3/tied --prompts ~/input --max-tokens 3", "outputs", bytes);
    let clean = generate(prompts.as_bytes());
    assert_eq!(clean.as_array().unwrap().len(), 2);
    as_saved_or_spaced(prompts).for_each(|(form, bytes)| assert_eq!(generate(&bytes), clean, "{form}"));

    let (text, score) =
        ("the café\nhas a lamp\n", |bytes: &[u8]| run("perplexity @qwen3/tied ~/input", "perplexity", bytes));
    let clean = number(&score(text.as_bytes()));
    as_saved(text).iter().for_each(|(form, bytes)| assert_eq!(score(bytes), clean, "{form}"));
}

#[test]
fn a_chat_reads_turns_that_were_piped_from_windows() {
    let sandbox = home();
    let chat = |turns: &str| {
        sandbox.write("turns", turns);
        let mut command = sandbox.command("chat @qwen3/tied --max-tokens 3");
        command.stdin(fs::File::open(sandbox.path("turns")).unwrap());
        json(command, &sandbox)["messages"].take()
    };
    let clean = chat("light\nnight\n");
    assert_eq!((clean.as_array().unwrap().len(), &chat("\u{feff}light\r\n\r\nnight\r\n")), (4, &clean));
}

#[test]
fn no_file_name_becomes_a_formula_in_the_csv() {
    let (sandbox, names) = (Sandbox::new(), ["+1.png", "-1.png", "=1+1.png", "@SUM(1).png", "a\",=1.png"]);
    for name in names {
        sandbox.write(&format!("images/{name}"), fs::read(fixture("vision/images/0.png")).unwrap());
    }
    sandbox.json("eval @vision/mae images --csv scores.csv");
    let table = fs::read_to_string(sandbox.path("scores.csv")).unwrap();
    let cells: Vec<&str> = table.lines().skip(1).map(|row| row.rsplitn(6, ',').last().unwrap()).collect();
    assert_eq!(cells, [r#""'+1.png""#, r#""'-1.png""#, r#""'=1+1.png""#, r#""'@SUM(1).png""#, r#""a"",=1.png""#]);
}

fn closed_pipe() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    let sandbox = Sandbox::new();
    let generate = "generate @qwen3/tied --prompt light --max-tokens 9";
    let as_json = format!("{generate} --json");
    for line in ["--help", "completions bash", "inspect @vision/mae", EVAL, generate, &as_json] {
        let output = sandbox.command(line).stdout(closed_pipe()).output().unwrap();
        assert_eq!((output.status.code(), String::from_utf8(output.stderr).unwrap().as_str()), (Some(0), ""), "{line}");
    }
    // Nobody reads the progress either. The run still finishes, and a failure keeps its exit code.
    let unread =
        |line: &str| sandbox.command(line).stdout(closed_pipe()).stderr(closed_pipe()).status().unwrap().code();
    assert_eq!(unread(&format!("{TRAIN} --set train.steps=2 --out run")), Some(0));
    assert_eq!((sandbox.losses("run").len(), unread("inspect missing.pt --json")), (2, Some(2)));
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = String::from_utf8(Sandbox::new().expect("completions bash", 0).stdout).unwrap();
    for (before, word, expected) in [("sconce", "rec", "reconstruct\n"), ("sconce train", "--resu", "--resume\n")] {
        let (count, previous) = (before.split(' ').count(), before.rsplit(' ').next().unwrap());
        let press_tab = format!("COMP_WORDS=({before} {word}); COMP_CWORD={count}; _sconce sconce {word} {previous}");
        let program = format!("{script}\n{press_tab}; echo \"${{COMPREPLY[@]}}\"");
        let sandbox = Sandbox::new();
        sandbox.write("complete.sh", program);
        let output = Command::new("bash").arg(sandbox.path("complete.sh")).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    }
}
