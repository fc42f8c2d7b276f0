use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::console::Console;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(sconce completions bash)
  sconce completions fish > ~/.config/fish/completions/sconce.fish")]
pub struct Args {
    /// The shell to write for
    shell: Shell,
}

pub fn run(args: &Args, console: &Console) -> u8 {
    // The generator panics if its writer fails, as a closed pipe would.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "sconce", &mut script);
    let script = String::from_utf8_lossy(&script);
    console.result(json!({ "script": script }), &script);
    0
}
