mod batch;
mod flags;
mod piped;
mod results;

use std::path::{Path, PathBuf};

use sconce::generate::{Generation, ModelFiles, Output, Prepared, Prompt, Request, RequestDefaults, read_requests};
use sconce::{Error, Result};
use sconce_formats::text::expand_home;
use serde_json::{Map, Value, json};

pub use self::flags::{Framing, Model, Sampling};
use self::flags::{note_idle_filters, note_idle_thinking};
use self::piped::Piped;
use crate::common::Common;
use crate::console::{Console, with_runtime};
use crate::journal::{self, Entry};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sconce generate --prompt 'Why is the sky blue?'
  sconce generate --prompt 'Summarise this.' < report.txt
  sconce generate Qwen/Qwen3-8B --quant nf4 --prompts questions.jsonl --out answers.jsonl --resume")]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// What to answer or continue. Piped text follows it, or takes its place
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file with one {"prompt": ...} or {"messages": [...]} on each line, or - for standard input
    #[arg(long, value_name = "FILE.jsonl", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// Write a line here for each of --prompts as it ends. A line that fails stops no other
    #[arg(long, value_name = "FILE.jsonl", requires = "prompts")]
    out: Option<PathBuf>,
    /// Keep the answers that --out has, and run the other lines
    #[arg(long, requires = "out")]
    resume: bool,
    /// Wait for the end of standard input, however slow it is. Beside --prompt it otherwise has a second to begin
    #[arg(long, conflicts_with = "prompts")]
    stdin: bool,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "tools", "thinking"])]
    raw: bool,
    /// The most prompts in progress at once [default: 32]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// With --out, the tokens that the KV cache holds [default: 80% of a GPU's free memory, or a quarter of the host's]
    #[arg(long, value_name = "N", requires = "out")]
    cache_tokens: Option<usize>,
    #[command(flatten)]
    framing: Framing,
    #[command(flatten)]
    sampling: Sampling,
}

impl Args {
    pub fn prompts_file(&self) -> Option<PathBuf> {
        self.prompts.as_deref().map(|path| if path == Path::new("-") { "/dev/stdin".into() } else { expand_home(path) })
    }

    /// Standard input, unless a terminal, a flag's file or a shell's loop has a better claim to it.
    fn piped(&self, console: &Console) -> Result<Option<Piped>> {
        let mut input = Piped::open()?;
        if journal::is_restart() {
            return Ok(None);
        }
        if self.stdin {
            return Ok(Some(input));
        }
        let mut files = self.prompts_file().into_iter().chain(self.framing.tools_file());
        if input.is_terminal() || files.any(|path| input.is(&path)) {
            return Ok(None);
        }
        if (self.prompt.is_some() || self.prompts.is_some()) && input.is_partly_read() {
            console.notice("standard input is a file that another program is reading, so it is left alone");
            return Ok(None);
        }
        Ok(Some(input))
    }

    /// Each request, with the number of its line if it came from a file.
    fn requests(&self, piped: Option<&mut Piped>, console: &Console) -> Result<Vec<(usize, Request)>> {
        if let Some(path) = self.prompts_file() {
            return read_requests(path);
        }
        // A lone `-` stands for the piped text, if there is any.
        let lead = self.prompt.as_deref().filter(|&prompt| prompt != "-");
        let text = match (journal::earlier_input()?, piped) {
            (Some(text), _) => text,
            (_, Some(input)) if self.stdin || self.prompt.is_none() => input.read()?,
            (_, Some(input)) => input.read_unless_idle(console)?,
            (_, None) => String::new(),
        };
        if !journal::is_restart() {
            journal::record(&Entry::Input(text.clone()));
        }
        let text = if self.raw { &text } else { text.trim_end_matches('\n') };
        let missing = || Error::input("there is no prompt").advise("Give --prompt or --prompts, or pipe text in");
        let prompt = match lead {
            _ if text.is_empty() => self.prompt.clone().ok_or_else(missing)?,
            None | Some("") => text.into(),
            Some(lead) => {
                console.notice(&format!("the {} bytes on standard input follow --prompt", text.len()));
                [lead, text].join(if self.raw { "" } else { "\n\n" })
            }
        };
        Ok(vec![(1, Request::new(prompt))])
    }

    /// Refuses to go on while text is waiting on standard input that no prompt has.
    fn refuse_unread(&self, piped: Option<&mut Piped>) -> Result<()> {
        let Some(input) = piped else { return Ok(()) };
        if input.is_terminal() || !input.has_more()? {
            return Ok(());
        }
        if self.prompts.is_none() {
            return Err(piped::came_late());
        }
        Err(Error::input("standard input has text, and --prompts would leave it unread")
            .advise("Give `--prompts -` to read the lines from it, or < /dev/null to leave it alone"))
    }

    fn defaults(&self, files: &ModelFiles, common: &Common, console: &Console) -> Result<RequestDefaults> {
        let opening = self.framing.opening(files, console)?;
        let mut defaults = RequestDefaults::new(self.sampling.settings(files, common, console)?);
        defaults.opening = opening;
        defaults.raw = self.raw;
        defaults.settings.batch = self.batch.unwrap_or(defaults.settings.batch);
        defaults.settings.validate()?;
        Ok(defaults)
    }
}

/// Checks `request`, and says which of its settings change nothing.
fn prepare(request: &Request, files: &ModelFiles, defaults: &RequestDefaults, console: &Console) -> Result<Prepared> {
    if request.echo && request.overrides.top_logprobs.is_none() {
        console.notice(r#"an output always has its prompt's ids, so "echo" changes nothing without "logprobs""#);
    }
    let prepared = files.prepare(request, defaults)?;
    if let Prompt::Chat(chat) = &request.prompt {
        note_idle_thinking(chat, "enable_thinking", files, console);
    }
    note_idle_filters(&request.overrides, &prepared.settings, console);
    Ok(prepared)
}

/// An output's JSON, with its parts if it has reasoning or tool calls.
fn output_fields(output: &Output, prepared: &Prepared) -> Map<String, Value> {
    let parts = prepared.parser.clone().push(&output.text, output.finish_reason);
    let parts = if parts.answer == output.text && parts.tool_calls.is_empty() { json!({}) } else { json!(parts) };
    [json!(output), parts]
        .into_iter()
        .filter_map(|json| serde_json::from_value::<Map<_, _>>(json).ok())
        .flatten()
        .collect()
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let mut piped = args.piped(console)?;
    if let (Some(input), Some(out)) = (args.prompts_file(), &args.out) {
        args.refuse_unread(piped.as_mut())?;
        return batch::run(args, [&input, &expand_home(out)], common, console);
    }
    let requests = args.requests(piped.as_mut(), console)?;
    let files = args.model.open(common, console)?;
    let defaults = args.defaults(&files, common, console)?;
    let mut prepared = Vec::new();
    for (line, request) in &requests {
        let checked = match request.n {
            1 => prepare(request, &files, &defaults, console),
            _ => Err(Error::input(r#""n" above 1 needs --out"#)),
        };
        prepared.push(checked.map_err(|error| match args.prompts_file() {
            Some(path) => error.within(format!("{}, line {line}", path.display())),
            None => error,
        })?);
    }
    args.refuse_unread(piped.as_mut())?;
    let model = args.model.load(&files, common, console)?;
    args.refuse_unread(piped.as_mut())?;

    let mut generation = model.generate_prepared(&prepared, &defaults.settings)?;
    for entry in journal::earlier()? {
        if let Entry::Token { prompt, id, logprob } = entry {
            generation.restore(prompt, id, logprob)?;
        }
    }
    if common.json {
        count_replies(&mut generation, console)?;
    } else {
        stream_replies(&mut generation, console)?;
    }
    let mut outputs = Vec::new();
    for ((output, prepared), (_, request)) in generation.outputs().iter().zip(&prepared).zip(&requests) {
        args.sampling.note_if_cut(output, &request.overrides, console);
        if common.json {
            outputs.push(labelled(output_fields(output, prepared), request));
        }
    }
    // A file of prompts has been answered in full, and its replies must not be lost to this.
    if args.prompts.is_none() {
        args.refuse_unread(piped.as_mut())?;
    }
    if common.json {
        console.result(with_runtime(json!({ "outputs": outputs }), model.network().runtime()), "");
    }
    Ok(0)
}

fn labelled(mut output: Map<String, Value>, request: &Request) -> Map<String, Value> {
    for (key, label) in [("id", &request.id), ("metadata", &request.metadata)] {
        output.extend(label.clone().map(|label| (key.into(), label)));
    }
    output
}

fn count_replies(generation: &mut Generation, console: &Console) -> Result<()> {
    let bar = console.bar(generation.outputs().len() as u64, "[{bar:30}] {pos}/{len} replies");
    bar.inc(generation.outputs().iter().filter(|output| output.finish_reason.is_some()).count() as u64);
    for token in generation {
        let token = token?;
        journal::record_token(&token);
        bar.inc(token.finish_reason.is_some().into());
    }
    Ok(())
}

/// The earliest unfinished reply streams, and the later ones wait for it.
fn stream_replies(generation: &mut Generation, console: &Console) -> Result<()> {
    let count = generation.outputs().len();
    // After a restart, all that could be shown of the restored tokens has been.
    let mut current = generation.outputs().iter().take_while(|output| output.finish_reason.is_some()).count();
    let mut shown = generation.outputs().get(current).map_or(0, |output| output.text.len());
    while let Some(token) = generation.next().transpose()? {
        journal::record_token(&token);
        while let Some(output) = generation.outputs().get(current) {
            console.write(&output.text[shown..]);
            shown = output.text.len();
            if output.finish_reason.is_none() {
                break;
            }
            current += 1;
            shown = 0;
            console.write(if current < count { "\n\n" } else { "\n" });
        }
    }
    Ok(())
}
