use std::ffi::OsString;
use std::io::{Write, stderr, stdout};
use std::path::{Path, PathBuf};

use sconce::runtime::placement::{DeviceId, DeviceRequest};
use sconce::runtime::sanitize::{Report, Sanitizer, Stream, Tool, Verdict, planted_write};
use sconce::{Error, Result};
use sconce_formats::text::expand_home;
use serde_json::json;

use crate::common::Common;
use crate::console::Console;

const FINDING: u8 = 86;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("what").required(true).args(["self_test", "suite", "planted", "command"])))]
#[command(after_help = "Examples:
  sconce sanitize -- python train.py
  sconce sanitize --tool racecheck -- ./my-program
  sconce sanitize --self-test")]
pub struct Args {
    /// memcheck, racecheck, initcheck or synccheck [default: memcheck, or all four with --suite]
    #[arg(long, conflicts_with = "self_test")]
    tool: Option<Tool>,
    /// Prove that the sanitizer catches a planted bad write, and passes a good one
    #[arg(long)]
    self_test: bool,
    /// Run each of Sconce's kernels against its reference, and then again under each tool
    #[arg(long)]
    suite: bool,
    /// Gets a numbered folder of evidence for each run
    #[arg(long, default_value = "sanitize-evidence", value_name = "DIR")]
    out: PathBuf,
    /// The self-test's own process: whether it writes out of bounds
    #[arg(long, hide = true)]
    planted: Option<bool>,
    /// The program to run, and its arguments
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn exit_code(report: &Report) -> u8 {
    match report.verdict {
        Verdict::Clean => 0,
        Verdict::Findings => FINDING,
        _ => 1,
    }
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    // Never `auto`: a program that finds no GPU and carries on would read as clean.
    let ordinal = if let DeviceRequest::Exactly(DeviceId::Cuda(ordinal)) = common.device { ordinal } else { 0 };
    if let Some(bad) = args.planted {
        console.write(format_args!("{}\n", planted_write(ordinal, bad)?));
        return Ok(0);
    }
    let (keeps_stdout, out) = (!common.json && !args.command.is_empty(), expand_home(&args.out));
    let sanitizer = Sanitizer::find()?.on_output(move |stream, block| {
        // A reader that has gone away, such as `head`, must not cost the verdict.
        let _ = match stream {
            Stream::Stdout if keeps_stdout => stdout().write_all(block).and_then(|()| stdout().flush()),
            _ => stderr().write_all(block),
        };
    });
    if !args.command.is_empty() {
        let report = sanitizer.run(args.tool.unwrap_or(Tool::Memcheck), &args.command, &out)?;
        console.result(&report, &report);
        return Ok(exit_code(&report));
    }
    if !cfg!(feature = "cuda") {
        return Err(Error::input("this build has no CUDA kernels to run: build with `--features cuda`"));
    }
    let program =
        std::env::current_exe().map_err(|cause| Error::failed(format!("cannot find this program: {cause}")))?;
    let device = DeviceId::Cuda(ordinal).to_string();
    let own = |words: [&str; 3]| {
        [program.clone().into()]
            .into_iter()
            .chain(words.into_iter().chain(["--device", &device]).map(OsString::from))
            .collect::<Vec<OsString>>()
    };
    if args.self_test {
        let report = sanitizer.self_test(|bad| own(["sanitize", "--planted", &bad.to_string()]), &out)?;
        console.result(&report, &report);
        return Ok(u8::from(!report.passed));
    }
    suite(&sanitizer, args.tool, &own(["doctor", "--kernels", "--quiet"]), &out, console)
}

fn suite(sanitizer: &Sanitizer, tool: Option<Tool>, command: &[OsString], out: &Path, console: &Console) -> Result<u8> {
    let plain = std::process::Command::new(&command[0]).args(&command[1..]).stdout(stderr()).status();
    if !plain.map_err(|cause| Error::failed(format!("cannot run the kernels: {cause}")))?.success() {
        return Err(Error::failed("the kernels fail without the sanitizer"));
    }
    let tools = tool.map_or(Tool::ALL.to_vec(), |tool| vec![tool]);
    let run = |tool| {
        if tool != Tool::Racecheck {
            return sanitizer.run(tool, command, out);
        }
        // Our kernels in that entry are in others too. Filtering NVIDIA's by name makes them crash instead.
        console.notice("racecheck leaves out `gemm`, since it reports races inside cuBLASLt's own kernels on Hopper");
        sanitizer.run(tool, &[command, &["--skip".into(), "gemm".into()]].concat(), out)
    };
    let reports = tools.into_iter().map(run).collect::<Result<Vec<_>>>()?;
    console
        .result(json!({ "reports": reports }), reports.iter().map(|report| format!("{report}\n")).collect::<String>());
    Ok(reports.iter().map(exit_code).max().unwrap_or_default())
}
