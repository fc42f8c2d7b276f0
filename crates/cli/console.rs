//! What is printed where. Results go to stdout and everything else to stderr.
//!
//! Of several ranks, the first speaks for the job. The others print only notices and errors, under their number.
//! Everything is escaped on its way out, but for JSON and generated text that go to a pipe or a file.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::{Arc, Mutex, PoisonError};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use sconce::Error;
use sconce::models::source::Download;
use sconce::runtime::supervised::{self, Message};
use serde::Serialize;
use serde_json::json;

use crate::{escape, interrupt};

#[derive(Clone)]
pub struct Console {
    json: bool,
    /// Of a rank other than the first.
    prefix: Option<String>,
    bars: MultiProgress,
    noticed: Arc<Mutex<HashSet<String>>>,
}

impl Console {
    pub fn new(json: bool, rank: Option<usize>) -> Self {
        let (prefix, bars) = (rank.filter(|rank| *rank > 0).map(|rank| format!("rank {rank}: ")), MultiProgress::new());
        if prefix.is_some() {
            bars.set_draw_target(ProgressDrawTarget::hidden());
        }
        Self { json, prefix, bars, noticed: Arc::default() }
    }

    /// A line on stderr, above any bar.
    pub fn status(&self, line: impl Display) {
        if self.prefix.is_none() {
            self.line(escape::line(&line.to_string()));
        }
    }

    /// In one write, so that ranks do not cut into each other's lines.
    fn line(&self, line: impl Display) {
        self.bars.suspend(|| std::io::stderr().write_all(format!("{line}\n").as_bytes()).ok());
    }

    /// Says something once, however often it comes up.
    pub fn notice(&self, notice: &str) {
        if self.noticed.lock().unwrap_or_else(PoisonError::into_inner).insert(notice.into()) {
            self.line(format_args!("note: {}{}", self.prefix.as_deref().unwrap_or_default(), escape::line(notice)));
        }
    }

    pub fn error(&self, error: &Error) {
        let message = escape::message(&error.to_string());
        self.line(format_args!("error: {}{message}", self.prefix.as_deref().unwrap_or_default()));
        if self.json {
            self.deliver_json(&json!({ "error": error.to_string() }));
        }
    }

    /// A command's result: `value` under `--json`, and otherwise `text`.
    pub fn result(&self, value: impl Serialize, text: impl Display) {
        supervised::send(&Message::Finished);
        self.bars.clear().ok();
        if self.json {
            self.deliver_json(&json!(value));
        } else {
            self.deliver(format_args!("{}\n", escape::lines(text.to_string().trim_end())));
        }
    }

    /// Text on stdout, at once. If its reader has gone, as `head` does, the program ends quietly.
    pub fn write(&self, text: impl Display) {
        let mut text = text.to_string();
        if std::io::stdout().is_terminal() {
            text = escape::lines(&text);
        }
        if !self.deliver(text) {
            interrupt::exit(0);
        }
    }

    /// As [`Self::write`], for a terminal.
    pub fn write_dimmed(&self, text: &str) {
        self.deliver(format_args!("\x1b[2m{}\x1b[22m", escape::lines(text)));
    }

    fn deliver_json(&self, value: &serde_json::Value) {
        let mut text = value.to_string();
        if std::io::stdout().is_terminal() {
            text = escape::json(&text);
        }
        self.deliver(text + "\n");
    }

    /// Returns whether anyone is still reading. A result that nobody reads must not change the exit code.
    fn deliver(&self, text: impl Display) -> bool {
        if self.prefix.is_some() {
            return true;
        }
        let mut stdout = std::io::stdout().lock();
        match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
            Ok(()) => true,
            Err(error) if error.kind() == ErrorKind::BrokenPipe => false,
            Err(error) => {
                self.status(format_args!("error: cannot write to stdout: {error}"));
                interrupt::exit(1)
            }
        }
    }

    /// A bar that is drawn only if stderr is a terminal, and cleared when it is dropped.
    pub fn bar(&self, len: u64, template: &str) -> ProgressBar {
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        self.bars.add(ProgressBar::new(len).with_style(style.progress_chars("=> ")))
    }

    pub fn download_bars(&self) -> impl Fn(&Download) + Send + Sync + 'static {
        let (console, bars) = (self.clone(), Mutex::new(HashMap::new()));
        move |download| {
            let mut bars = bars.lock().unwrap_or_else(PoisonError::into_inner);
            let bar = bars.entry(download.file.clone()).or_insert_with(|| {
                console.status(format_args!("fetching {}", download.file));
                console.bar(download.total, "[{bar:30}] {bytes}/{total_bytes}, {eta} left")
            });
            bar.set_length(download.total);
            bar.set_position(download.done);
            if download.done >= download.total {
                bar.finish_and_clear();
            }
        }
    }
}

/// A progress callback that moves `bar` and never stops the work.
pub fn moving(bar: &ProgressBar) -> impl Fn(usize) -> sconce::Result<()> {
    |done| {
        bar.set_position(done as u64);
        Ok(())
    }
}

/// Rows in columns, each as wide as its widest cell.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| escape::line(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(120));
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end().to_owned()
            + "\n"
    };
    rows.iter().map(line).collect()
}

/// A result's JSON with the `runtime` object that every command that computes has.
pub fn with_runtime(result: impl Serialize, runtime: &sconce::Runtime) -> serde_json::Value {
    let mut value = json!(result);
    value["runtime"] = json!(runtime.report());
    value
}
