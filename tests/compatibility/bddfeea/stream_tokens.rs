//! Streams a reply from a worker thread, as a server or a user interface would.
//!
//! ```text
//! cargo run --release --example stream_tokens -- HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
//! ```

use std::io::Write;
use std::sync::mpsc;

use sconce::generate::{DEFAULT_MODEL, ModelFiles};
use sconce::models::source::Hub;
use sconce::{Result, Runtime};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let files = ModelFiles::open(&arguments.next().unwrap_or(DEFAULT_MODEL.into()), &Hub::from_env())?;
    let prompt = files.encode(arguments.next().unwrap_or("Why is the sky blue?".into()))?;
    let runtime = Runtime::options().on_notice(|notice| eprintln!("note: {notice}")).open()?;
    let model = files.load(&runtime, None)?;
    let generation = model.generate(vec![prompt], &files.settings())?;

    std::thread::scope(|scope| {
        let (sender, tokens) = mpsc::channel();
        // The work happens as the iterator advances, so it stops when the receiver is dropped.
        scope.spawn(move || generation.into_iter().all(|token| sender.send(token).is_ok()));
        for token in tokens {
            print!("{}", token?.text);
            std::io::stdout().flush().ok();
        }
        println!();
        Ok(())
    })
}
