mod input;
mod screen;

use std::io::IsTerminal;
use std::sync::atomic::Ordering;

use sconce::generate::{Conversation, FinishReason, Message, ModelFiles, Output, Overrides, Settings};
use sconce::{Error, ErrorKind, Result};
use serde_json::json;
use signal_hook::consts::SIGINT;

pub use self::input::HeldTerminal;
use self::input::Input;
use self::screen::Screen;
use super::generate::{Framing, Model, Sampling};
use crate::common::Common;
use crate::console::{Console, with_runtime};
use crate::interrupt;
use crate::journal::{self, Entry};

const HELP: &str = "Enter sends a message, and pasted text stays one message however many lines it has.
Up, Down and Ctrl-R bring earlier messages back. Ctrl-C stops a reply.
/clear   Forget the conversation
/exit    End the chat, as Ctrl-D does
/help    Show this";

#[derive(clap::Args)]
#[command(after_help = format!("{HELP}\n\nEach line of piped input is one turn.\n\nExample:\n  sconce chat Qwen/Qwen3-4B --thinking off"))]
pub struct Args {
    #[command(flatten)]
    model: Model,
    #[command(flatten)]
    framing: Framing,
    #[command(flatten)]
    sampling: Sampling,
}

/// One message, and what an earlier process of the job recorded of its reply.
struct Turn<'a> {
    text: &'a str,
    earlier: &'a [Entry],
    /// Whether that process went on to another turn, so that this one is only gone through again in silence.
    is_past: bool,
    is_shown: bool,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let files = args.model.open(common, console)?;
    let opening = args.framing.opening(&files, console)?;
    let settings = args.sampling.settings(&files, common, console)?;
    if files.template().is_none() {
        return Err(Error::input("the model has no chat template").advise("Use `sconce generate --raw`"));
    }
    let model = args.model.load(&files, common, console)?;
    let cancel = settings.cancel.clone();
    interrupt::on_signal(move |signal| match signal {
        SIGINT => cancel.store(true, Ordering::Relaxed),
        _ => signal_hook::low_level::exit(1),
    })?;
    let is_interactive = std::io::stdin().is_terminal();
    if is_interactive {
        console.status("/help shows the keys, and Ctrl-D ends the chat.");
    }

    let mut input = Input::open()?;
    let mut conversation = model.conversation(opening.clone());
    let mut outputs = Vec::new();
    let entries = journal::earlier()?;
    let mut earlier_turns = entries.chunk_by(|_, next| !matches!(next, Entry::Input(_))).peekable();
    loop {
        let (line, earlier) = match earlier_turns.next() {
            Some([Entry::Input(line), reply @ ..]) => (line.clone(), reply),
            _ => {
                let Some(line) = input.read(console)? else { break };
                journal::record(&Entry::Input(line.clone()));
                (line, &[][..])
            }
        };
        input.remember(&line);
        let is_past = earlier_turns.peek().is_some();
        // A file or a pipe from Windows begins with a byte-order mark.
        match line.trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/exit" => break,
            "/clear" => conversation = model.conversation(opening.clone()),
            "/help" => HELP.lines().filter(|_| !is_past).for_each(|line| console.status(line)),
            text => {
                let turn = Turn { text, earlier, is_past, is_shown: !is_past && !common.json };
                match turn.take(&mut conversation, &files, &settings, console) {
                    Ok(output) => {
                        args.sampling.note_if_cut(&output, &Overrides::default(), console);
                        outputs.push(output);
                    }
                    Err(_) if is_past => {}
                    Err(error) if is_interactive && error.kind() == ErrorKind::Input => {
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

impl Turn<'_> {
    fn take(
        &self,
        conversation: &mut Conversation,
        files: &ModelFiles,
        settings: &Settings,
        console: &Console,
    ) -> Result<Output> {
        let message = Message::user(self.text);
        let dropped = conversation.make_room(&message, settings)?;
        if dropped > 0 && !self.is_past {
            let turns = if dropped == 1 { "turn is".into() } else { format!("{dropped} turns are") };
            console.status(format_args!("note: the context is nearly full, so the oldest {turns} forgotten"));
        }
        let mut chat = conversation.chat().clone();
        chat.messages.push(message.clone());
        let earlier = journal::tokens_of(self.earlier);
        let shown: Vec<u32> = earlier.iter().map(|(id, _)| *id).collect();
        let prompt = files.encode(chat)?;
        let mut screen = self.is_shown.then(|| Screen::new(console, files.tokenizer(), &prompt, &shown));

        settings.cancel.store(matches!(self.earlier.last(), Some(Entry::Cancelled)), Ordering::Relaxed);
        let reply = conversation.resume_reply(message, &earlier, settings, |token| {
            journal::record_token(token);
            screen.iter_mut().for_each(|screen| screen.show(&token.text, None));
        });
        if let Some(screen) = &mut screen {
            screen.show("", Some(FinishReason::Stop));
            console.write("\n");
        }
        if !self.is_past && reply.as_ref().is_ok_and(|output| output.finish_reason.is_none()) {
            journal::record(&Entry::Cancelled);
        }
        reply
    }
}
