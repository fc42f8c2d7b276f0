//! Every command takes the common flags. This says which of them a command has no use for.

use clap::parser::ValueSource;
use clap::{ArgMatches, Args};
use sconce::runtime::placement::{DeviceId, DeviceRequest};

use crate::common::Common;
use crate::console::Console;

const DOCTOR_OF_PROGRAM: &str = "doctor -- COMMAND";

/// Whether the common flag `flag`, by its field's name, bears on `command`.
fn applies(flag: &str, command: &str, common: &Common) -> bool {
    let computes = !matches!(command, "inspect" | "convert" | "export" | "sanitize" | "completions");
    match flag {
        "json" => true,
        _ if command == DOCTOR_OF_PROGRAM => false,
        // These answer for themselves.
        "dtype" if matches!(command, "inspect" | "convert" | "export") => true,
        "strict" | "device_map" if command == "convert" => true,
        // The others download nothing, but a program under the sanitizer may.
        "offline" => command != "sanitize",
        "device" => {
            let asks_for_gpu = matches!(common.device, DeviceRequest::Exactly(DeviceId::Cuda(_)));
            !asks_for_gpu || computes || matches!(command, "inspect" | "sanitize")
        }
        "device_map" | "rank_timeout" if matches!(command, "encode" | "decode") => true,
        "device_map" if command == "linear-probe" => true,
        "seed" if command == "encode" => true,
        "device_map" => matches!(command, "train" | "eval" | "reconstruct" | "latent-stats" | "inspect"),
        "rank_timeout" => matches!(command, "train" | "eval" | "latent-stats"),
        "seed" => matches!(command, "train" | "eval" | "reconstruct" | "generate" | "chat" | "bench"),
        _ => computes,
    }
}

/// Names the flags that were given in vain.
pub fn announce(matches: &ArgMatches, common: &Common, console: &Console) {
    let command = match matches.subcommand() {
        Some(("doctor", doctor)) if doctor.contains_id("program") => DOCTOR_OF_PROGRAM,
        subcommand => subcommand.map_or("", |(name, _)| name),
    };
    let mut idle = Vec::new();
    for flag in Common::augment_args(clap::Command::new("common")).get_arguments() {
        let name = flag.get_id().as_str();
        if matches.value_source(name) == Some(ValueSource::CommandLine) && !applies(name, command, common) {
            idle.push(format!("`--{}`", flag.get_long().unwrap_or(name)));
        }
    }
    if !idle.is_empty() {
        let verb = if idle.len() == 1 { "has" } else { "have" };
        console.notice(&format!("{} {verb} no effect on `{command}`", idle.join(", ")));
    }
}
