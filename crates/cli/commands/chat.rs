use std::io::IsTerminal;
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
    let show = |text: &str| (!common.json).then(|| show_reply(text, console));
    if interactive {
        console.status(KEYS);
    }

    let (mut conversation, mut outputs, mut lines) =
        (model.conversation(opening.clone()), Vec::new(), std::io::stdin().lines());
    loop {
        interactive.then(|| show("> "));
        let Some(line) = lines.next() else { break };
        let line = line.map_err(|cause| Error::input(format!("cannot read the input: {cause}")))?;
        // A file or a pipe from Windows begins with a byte-order mark.
        match line.trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/exit" => break,
            "/clear" => conversation = model.conversation(opening.clone()),
            text => {
                settings.cancel.store(false, Ordering::Relaxed);
                let reply = conversation.reply(Message::user(text), &settings, |token| _ = show(&token.text));
                show("\n");
                match reply {
                    Ok(output) => {
                        args.sampling.note_if_cut(&output, &Overrides::default(), console);
                        outputs.push(output);
                    }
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
