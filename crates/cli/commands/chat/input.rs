//! Where a chat's turns come from: a line editor on a terminal, and otherwise lines.

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::os::fd::AsFd;

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use sconce::{Error, Result};

use crate::console::Console;

const PROMPT: &str = "> ";
/// What Linux keeps of a line that the terminal itself edits.
const COOKED_LINE_BYTES: usize = 4095;
/// Makes a terminal mark where pasted text begins and ends, and stops that.
const BRACKETED_PASTE: [&str; 2] = ["\x1b[?2004h", "\x1b[?2004l"];

pub enum Input {
    Editor(Box<DefaultEditor>),
    Lines,
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::input(format!("cannot read the input: {cause}"))
}

fn can_edit() -> bool {
    let is_dumb = std::env::var("TERM").is_ok_and(|name| ["dumb", "emacs", "cons25"].contains(&name.as_str()));
    std::io::stdin().is_terminal() && !is_dumb
}

fn mark_pastes(marks: bool) {
    if std::io::stderr().is_terminal() {
        std::io::stderr().write_all(BRACKETED_PASTE[usize::from(!marks)].as_bytes()).ok();
    }
}

impl Input {
    pub fn open() -> Result<Self> {
        if !can_edit() {
            return Ok(Self::Lines);
        }
        // The prompt is no part of a result that goes to a file.
        let behavior = if std::io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let editor = DefaultEditor::with_config(Config::builder().behavior(behavior).build()).map_err(unreadable)?;
        Ok(Self::Editor(Box::new(editor)))
    }

    /// The next turn, which has several lines if they were pasted. `None` at the end of the input.
    pub fn read(&mut self, console: &Console) -> Result<Option<String>> {
        let Self::Editor(editor) = self else { return read_line(console) };
        let line = editor.readline(PROMPT);
        // The editor has turned that off, and the next paste may come during the reply.
        mark_pastes(true);
        match line {
            Ok(line) => Ok(Some(line)),
            Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
            Err(ReadlineError::Eof) => Ok(None),
            Err(cause) => Err(unreadable(cause)),
        }
    }

    /// Lets the up arrow bring `line` back.
    pub fn remember(&mut self, line: &str) {
        if let Self::Editor(editor) = self {
            editor.add_history_entry(line).ok();
        }
    }
}

/// Reads a byte at a time, so that a process that dies takes no later lines with it.
fn read_line(console: &Console) -> Result<Option<String>> {
    let input = File::from(std::io::stdin().as_fd().try_clone_to_owned().map_err(unreadable)?);
    let is_typed = input.is_terminal();
    if is_typed {
        std::io::stderr().write_all(PROMPT.as_bytes()).ok();
    }
    let line = BufReader::with_capacity(1, input).split(b'\n').next().transpose().map_err(unreadable)?;
    if is_typed && line.as_ref().is_some_and(|line| line.len() == COOKED_LINE_BYTES) {
        console.status(format_args!("error: this terminal cuts a line at {COOKED_LINE_BYTES} bytes. Pipe the text in"));
        return Ok(Some(String::new()));
    }
    line.map(String::from_utf8).transpose().map_err(unreadable)
}

/// While it lives, what is typed or pasted during a reply waits whole and unseen for the editor.
///
/// It belongs to the supervisor, which can put the terminal right however the job ends.
pub struct HeldTerminal(libc::termios);

impl HeldTerminal {
    pub fn take() -> Option<Self> {
        // SAFETY: `termios` is plain numbers, and both calls only use the one that they are given.
        unsafe {
            let mut before: libc::termios = std::mem::zeroed();
            if !can_edit() || libc::tcgetattr(libc::STDIN_FILENO, &raw mut before) != 0 {
                return None;
            }
            let held = libc::termios { c_lflag: before.c_lflag & !(libc::ICANON | libc::ECHO), ..before };
            libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, &raw const held);
            mark_pastes(true);
            Some(Self(before))
        }
    }
}

impl Drop for HeldTerminal {
    fn drop(&mut self) {
        mark_pastes(false);
        // SAFETY: it only reads the settings that the terminal gave.
        unsafe { libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, &raw const self.0) };
    }
}
