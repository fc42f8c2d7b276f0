//! Holds the help and the manual to the flags that exist.

use std::path::Path;

use clap::{CommandFactory, Parser};

use crate::Cli;

fn begins_a_command(line: &str) -> bool {
    line.strip_prefix("sconce ").is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_lowercase()))
}

/// Parses each line of `text` that runs the command, and returns how many there are. A synopsis is no such line.
fn parse_commands(text: &str, place: &str) -> usize {
    let lines = text.lines().map(|line| line.trim().trim_start_matches("$ "));
    let commands = lines.filter(|line| begins_a_command(line) && !line.contains('['));
    let parse = |line: &str| {
        // A comment or a description follows two spaces.
        let words = shlex::split(line.split("  ").next().unwrap()).unwrap();
        match Cli::try_parse_from(words.iter().take_while(|word| ![">", "<", "|"].contains(&word.as_str()))) {
            Err(error) if error.use_stderr() => panic!("{place}: {line}\n{error}"),
            _ => {}
        }
    };
    commands.map(parse).count()
}

#[test]
fn every_commands_help_has_examples_that_parse() {
    Cli::command().debug_assert();
    let mut pending = vec![Cli::command()];
    while let Some(command) = pending.pop() {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(parse_commands(&help, command.get_name()) > 0, "{} has no example", command.get_name());
        pending.extend(command.get_subcommands().cloned());
    }
}

#[test]
fn every_command_in_the_manual_parses() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let commands = pages
        .chain([root.join("README.md")])
        .map(|page| parse_commands(&std::fs::read_to_string(&page).unwrap(), &page.to_string_lossy()));
    assert!(commands.sum::<usize>() > 10);
}
