use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sconce::generate::{Message, Overrides};
use sconce::{Error, ErrorKind, Result};
use serde_json::json;
use signal_hook::consts::SIGINT;

use super::generate::{Framing, Model, Sampling, show_reply};
use crate::common::Common;
use crate::console::{Console, with_runtime};
use crate::interrupt;
use crate::journal::{self, Entry};

const KEYS: &str = "Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit ends it.";

#[derive(clap::Args)]
#[command(after_help = format!("Each line of input is one turn. {KEYS}\n\nExample:\n  sconce chat Qwen/Qwen3-4B --thinking off"))]
pub struct Args {
    #[command(flatten)]
    model: Model,
    #[command(flatten)]
    framing: Framing,
    #[command(flatten)]
    sampling: Sampling,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let files = args.model.open(common, console)?;
    let opening = args.framing.opening(&files, console)?;
    let settings = args.sampling.settings(&files, common, console)?;
    if files.template().is_none() {
        return Err(Error::input("the model has no chat template").advise("Use `sconce generate --raw`"));
    }
    let model = args.model.load(&files, common, console)?;
    let (cancel, interactive) = (Arc::<AtomicBool>::clone(&settings.cancel), std::io::stdin().is_terminal());
    interrupt::on_signal(move |signal| match signal {
        SIGINT => cancel.store(true, Ordering::Relaxed),
        _ => signal_hook::low_level::exit(1),
    })?;
    let show = |text: &str| {
        if !common.json {
            show_reply(text, console);
        }
    };
    if interactive {
        console.status(KEYS);
    }

    let mut conversation = model.conversation(opening.clone());
    let mut outputs = Vec::new();
    // After a restart, the turns so far are gone through again in silence. The last goes on where it stopped.
    let entries = journal::earlier()?;
    let mut earlier_turns = entries.chunk_by(|_, next| !matches!(next, Entry::Input(_))).peekable();
    loop {
        let (line, earlier) = match earlier_turns.next() {
            Some([Entry::Input(line), reply @ ..]) => (line.clone(), reply),
            _ => {
                if interactive {
                    show("> ");
                }
                let Some(line) = read_line()? else { break };
                journal::record(&Entry::Input(line.clone()));
                (line, &[][..])
            }
        };
        let is_past = earlier_turns.peek().is_some();
        // A file or a pipe from Windows begins with a byte-order mark.
        match line.trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/exit" => break,
            "/clear" => conversation = model.conversation(opening.clone()),
            text => {
                settings.cancel.store(matches!(earlier.last(), Some(Entry::Cancelled)), Ordering::Relaxed);
                let reply = conversation.resume_reply(Message::user(text), &tokens_of(earlier), &settings, |token| {
                    journal::record_token(token);
                    show(&token.text);
                });
                if !is_past {
                    show("\n");
                }
                match reply {
                    Ok(output) => {
                        if output.finish_reason.is_none() && !is_past {
                            journal::record(&Entry::Cancelled);
                        }
                        args.sampling.note_if_cut(&output, &Overrides::default(), console);
                        outputs.push(output);
                    }
                    Err(_) if is_past => {}
                    Err(error) if interactive && error.kind() == ErrorKind::Input => {
                        console.status(error.within("error"))
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
    if common.json {
        let value = json!({ "messages": conversation.chat().messages, "outputs": outputs });
        console.result(with_runtime(value, model.network().runtime()), "");
    }
    Ok(0)
}

/// Reads a byte at a time, so that a process that dies takes no later lines with it.
fn read_line() -> Result<Option<String>> {
    let unreadable = |cause| Error::input(format!("cannot read the input: {cause}"));
    let input = File::from(std::io::stdin().as_fd().try_clone_to_owned().map_err(unreadable)?);
    BufReader::with_capacity(1, input).lines().next().transpose().map_err(unreadable)
}

fn tokens_of(entries: &[Entry]) -> Vec<(u32, f32)> {
    let token = |entry: &Entry| if let Entry::Token { id, logprob, .. } = *entry { Some((id, logprob)) } else { None };
    entries.iter().filter_map(token).collect()
}
