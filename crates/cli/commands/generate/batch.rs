//! `generate --prompts IN --out OUT`: each line is answered or fails by itself, and is written as soon as it has.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use indicatif::ProgressBar;
use sconce::generate::{
    Client, EngineOptions, Handle, Output, Prepared, Request, RequestDefaults, Token, request_lines,
};
use sconce::runtime::supervised::{self, Message};
use sconce::{Error, ErrorKind, Result};
use sconce_formats::text::read_text;
use serde_json::{Map, Value, json};

use super::results::Results;
use super::{Args, output_fields, prepare};
use crate::commands::outputs::refuse_to_replace;
use crate::common::Common;
use crate::console::{Console, with_runtime};
use crate::{interrupt, journal};

/// How often a run that has no token to write looks whether it has been asked to stop.
const POLL: Duration = Duration::from_millis(100);
/// Later errors are only in the file.
const ERRORS_SHOWN: usize = 10;

/// A line whose replies are in the engine.
struct Pending<'a> {
    text: &'a str,
    request: Request,
    prepared: Prepared,
    outputs: Vec<Output>,
    _handles: Vec<Handle>,
}

/// A line's number, one of its replies, and that reply's next token.
type Event = (usize, usize, Result<Token>);

struct Batch<'a> {
    args: &'a Args,
    console: &'a Console,
    defaults: RequestDefaults,
    results: Results,
    bar: ProgressBar,
    pending: HashMap<usize, Pending<'a>>,
    answered: usize,
    failed: usize,
}

pub fn run(args: &Args, [input, out]: [&Path; 2], common: &Common, console: &Console) -> Result<u8> {
    let text = read_text(input)?;
    let lines = request_lines(input, &text)?;
    refuse_to_replace(out, &[input.into()])?;
    let files = args.model.open(common, console)?;
    let defaults = args.defaults(&files, common, console)?;
    let mut options = EngineOptions::default();
    options.batch = defaults.settings.batch;
    options.cache_tokens = args.cache_tokens;
    options.validate()?;
    let results = Results::open(out, &lines, args.resume || journal::is_restart())?;
    let model = args.model.load(&files, common, console)?;

    let earlier = results.answered.len();
    let unanswered: Vec<_> =
        lines.iter().enumerate().filter(|(_, (line, _))| !results.answered.contains(line)).collect();
    let bar = console.bar(lines.len() as u64, "[{bar:30}] {pos}/{len} lines, {eta} left").with_position(earlier as u64);
    bar.reset_eta();
    let mut batch = Batch { args, console, defaults, results, bar, pending: HashMap::new(), answered: 0, failed: 0 };
    let stop = interrupt::catch(|| ())?;
    let (engine, client) = model.engine(&options)?;
    std::thread::scope(|scope| {
        let engine = scope.spawn(|| engine.run());
        let outcome = batch.answer(client, &unanswered, 2 * options.batch, &stop);
        batch.pending.clear();
        engine.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(outcome)
    })
    .map_err(|error| {
        error.advise(format!("{} has the finished lines, and --resume goes on from there", out.display()))
    })?;

    let Batch { answered, failed, .. } = batch;
    let figures = json!({ "out": out, "lines": lines.len(), "answered": earlier + answered, "failed": failed });
    let summary = format!("{} of {} lines are answered in {}", earlier + answered, lines.len(), out.display());
    let failures =
        if failed > 0 { format!(", and {failed} failed. --resume tries those again") } else { String::new() };
    console.result(with_runtime(figures, model.network().runtime()), summary + &failures);
    Ok((failed > 0).into())
}

impl<'a> Batch<'a> {
    /// Keeps `window` of the `lines` in the engine. Each has its place among the requests, and its number in the file.
    fn answer(
        &mut self,
        client: Client,
        lines: &[(usize, &(usize, &'a str))],
        window: usize,
        stop: &AtomicBool,
    ) -> Result<()> {
        let (sender, events): (Sender<Event>, Receiver<Event>) = mpsc::channel();
        let mut lines = lines.iter().peekable();
        while lines.peek().is_some() || !self.pending.is_empty() {
            if stop.load(Ordering::Relaxed) {
                return Err(Error::failed("interrupted"));
            }
            if let Some(&(index, &(line, text))) = lines.next_if(|_| self.pending.len() < window) {
                match self.submit(&client, index, line, text, &sender) {
                    Ok(pending) => drop(self.pending.insert(line, pending)),
                    Err(error) => self.fail(line, text, &error)?,
                }
            } else if let Ok(event) = events.recv_timeout(POLL) {
                self.take(event)?;
            }
        }
        Ok(())
    }

    fn submit(
        &self,
        client: &Client,
        index: usize,
        line: usize,
        text: &'a str,
        events: &Sender<Event>,
    ) -> Result<Pending<'a>> {
        let request = Request::from_json(Request::fields_of(text)?)?;
        let prepared = prepare(&request, client.files(), &self.defaults, self.console)?;
        let stream = prepared.stream(index);
        let submit = |choice: usize| {
            let events = events.clone();
            let on_token = move |token| drop(events.send((line, choice, token)));
            client.submit_with(stream, prepared.prompt.clone(), &prepared.settings_of(choice), on_token)
        };
        let handles = (0..request.n).map(submit).collect::<Result<_>>()?;
        let outputs = vec![Output::new(prepared.prompt.clone()); request.n];
        Ok(Pending { text, request, prepared, outputs, _handles: handles })
    }

    fn take(&mut self, (line, choice, token): Event) -> Result<()> {
        let Some(pending) = self.pending.get_mut(&line) else { return Ok(()) };
        match token {
            Ok(token) => pending.outputs[choice].push(&token),
            Err(error) if is_the_lines_own(&error) => {
                let text = pending.text;
                self.pending.remove(&line);
                return self.fail(line, text, &error);
            }
            Err(error) => return Err(error),
        }
        if pending.outputs.iter().any(|output| output.finish_reason.is_none()) {
            return Ok(());
        }
        let Some(Pending { text, request, prepared, outputs, .. }) = self.pending.remove(&line) else { return Ok(()) };
        outputs.iter().for_each(|output| self.args.sampling.note_if_cut(output, &request.overrides, self.console));
        let mut each = outputs.iter().map(|output| output_fields(output, &prepared));
        let mut fields = match request.n {
            1 => each.next().unwrap_or_default(),
            _ => Map::from_iter([("outputs".into(), each.map(Value::Object).collect())]),
        };
        fields.extend(request.metadata.map(|metadata| ("metadata".into(), metadata)));
        self.results.add(line, text, request.id, fields)?;
        self.answered += 1;
        self.bar.inc(1);
        supervised::send(&Message::Progress);
        Ok(())
    }

    fn fail(&mut self, line: usize, text: &str, error: &Error) -> Result<()> {
        let mut given = Request::fields_of(text).unwrap_or_default();
        let mut fields = Map::from_iter([("error".into(), error.to_string().into())]);
        fields.extend(given.remove_entry("metadata"));
        self.results.add(line, text, given.remove("id"), fields)?;
        self.failed += 1;
        self.bar.inc(1);
        if self.failed <= ERRORS_SHOWN {
            self.console.status(format_args!("error: line {line}: {error}"));
        }
        Ok(())
    }
}

/// Any other error is the engine's, and the line is left for the next run.
fn is_the_lines_own(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Input | ErrorKind::NonFinite | ErrorKind::LaunchLimit | ErrorKind::OutOfMemory)
}
