use std::path::PathBuf;

use sconce::{Error, Result};
use sconce_formats::text::{expand_home, read_text};

use super::generate::Model;
use crate::common::Common;
use crate::console::{Console, moving, with_runtime};

#[derive(clap::Args)]
#[command(
    allow_missing_positional = true,
    after_help = "Example:\n  sconce perplexity Qwen/Qwen3-4B book.txt --quant nf4"
)]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// The text to score
    text_file: PathBuf,
    /// Tokens in each window. Windows do not overlap, and each one's first token is not scored
    #[arg(long, default_value_t = 512, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    window: u32,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let (path, window) = (expand_home(&args.text_file), args.window as usize);
    let text = read_text(&path)?;
    let files = args.model.open(common, console)?;
    return_freed_memory();
    let tokens = files.tokenizer().encode(&text).map_err(|error| error.within(path.display()))?;
    drop(text);
    return_freed_memory();
    if tokens.len() < 2 {
        return Err(Error::reading(&path, "it is empty or a single token, so there is nothing to score"));
    }
    files.config().check_tokens(0, &tokens[..window.min(tokens.len())]).map_err(|error| error.within("--window"))?;
    let model = args.model.load(&files, common, console)?;
    let bar = console.bar(tokens.len() as u64, "[{bar:30}] {pos}/{len} tokens  {eta} left");
    let score = model.perplexity(&tokens, window, moving(&bar))?;
    console.result(
        with_runtime(score, model.network().runtime()),
        format_args!("perplexity {:.4} over {} tokens, in windows of {window}", score.perplexity, score.scored),
    );
    Ok(0)
}

/// Reading the text and the tokenizer leaves over 100 MB in holes that are too small for the ids and the logits.
fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this only gives back pages that are free.
    unsafe {
        libc::malloc_trim(0);
    }
}
