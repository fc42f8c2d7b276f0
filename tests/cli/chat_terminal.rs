//! `chat` on a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::harness::*;

struct Terminal {
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
    child: Child,
}

impl Terminal {
    /// Under `--json`, stdout is a pipe.
    fn run(sandbox: &Sandbox, line: &str) -> Self {
        let [mut master, mut slave] = [0; 2];
        // SAFETY: the pointers are to live numbers, and each new descriptor gets one owner.
        let [keyboard, terminal] = unsafe {
            assert_eq!(libc::openpty(&raw mut master, &raw mut slave, null_mut(), null(), null()), 0);
            [master, slave].map(|descriptor| File::from_raw_fd(descriptor))
        };
        let end = || Stdio::from(terminal.try_clone().unwrap());
        let mut command = sandbox.command(line);
        command.env("TERM", "xterm").env_remove("NO_COLOR").stdin(end()).stderr(end());
        command.stdout(if line.contains("--json") { Stdio::piped() } else { end() });
        // SAFETY: these calls may be made between fork and exec. They make the terminal the process's own.
        unsafe {
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            })
        };
        let screen = Arc::<Mutex<Vec<u8>>>::default();
        let (mut output, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self { keyboard, screen, child: command.spawn().unwrap() }
    }

    #[track_caller]
    fn wait_for(&self, text: &str) {
        let start = Instant::now();
        let screen = || String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned();
        while !screen().contains(text) {
            assert!(start.elapsed() < Duration::from_secs(120), "{text:?} never showed in {:?}", screen());
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn type_in(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Requires success, and that the terminal edits and echoes again.
    fn finish(self) -> Vec<u8> {
        let output = self.child.wait_with_output().unwrap();
        // SAFETY: `termios` is plain numbers, and the descriptor is open.
        let modes = unsafe {
            let mut settings: libc::termios = std::mem::zeroed();
            libc::tcgetattr(self.keyboard.as_raw_fd(), &raw mut settings);
            settings.c_lflag
        };
        assert!(output.status.success() && modes & libc::ICANON != 0 && modes & libc::ECHO != 0);
        output.stdout
    }
}

#[test]
fn lines_are_edited_recalled_and_pasted_whole_even_during_a_reply() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::run(&sandbox, "chat @qwen3/tied --max-tokens 2 --json");
    terminal.wait_for("> ");
    let long = "the light ".repeat(550) + "end";
    let left = "\x1b[D";
    terminal.type_in(&format!("lmp{left}{left}a\r\x1b[A!\r\x1b[200~one\rtwo\r\r\tfour\x1b[201~\r/help\r{long}\r\x04"));
    terminal.wait_for("Forget the conversation");
    let result: Value = serde_json::from_slice(&terminal.finish()).unwrap();
    let said: Vec<_> = result["messages"].as_array().unwrap().iter().step_by(2).map(|turn| &turn["content"]).collect();
    assert_eq!((long.len(), said.len()), (5503, 4));
    assert_eq!(said, ["lamp", "lamp!", "one\ntwo\n\n\tfour", &long]);
}

#[test]
fn reasoning_is_dimmed_and_old_turns_go_with_a_note() {
    let sandbox = Sandbox::new();
    for entry in std::fs::read_dir(fixture("qwen3/yarn")).unwrap().map(Result::unwrap) {
        sandbox.write(&format!("model/{}", entry.file_name().display()), std::fs::read(entry.path()).unwrap());
    }
    let template = std::fs::read_to_string(sandbox.path("model/chat_template.jinja")).unwrap();
    sandbox.write("model/chat_template.jinja", template + "<think>");
    let mut terminal = Terminal::run(&sandbox, "chat model --max-tokens 8");
    terminal.wait_for("> ");
    terminal.type_in(&format!("{}\r", "1".repeat(200)).repeat(3));
    terminal.wait_for("\x1b[2m");
    terminal.wait_for("the oldest 2 turns are forgotten");
    terminal.type_in(&format!("{}\r", "1".repeat(600)));
    terminal.wait_for("context of 512");
    terminal.type_in("/exit\r");
    terminal.finish();
}
