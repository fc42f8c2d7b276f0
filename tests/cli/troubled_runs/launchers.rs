//! Neighbouring jobs, and environments that only look like a launcher's.

use std::net::TcpListener;
use std::process::Command;

use super::{Background, wait_for};
use crate::harness::*;

fn with_variables(mut command: Command, variables: &str) -> Command {
    command.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
    command
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Evaluates on two ranks, with the variables that `of_rank` gives each.
fn evaluate_on_two_ranks(of_rank: impl Fn(usize) -> String) {
    let sandboxes = [Sandbox::new(), Sandbox::new()];
    let [first, second] = [0, 1].map(|rank| {
        let command = sandboxes[rank].command(&format!("{EVAL} --rank-timeout 20 --json"));
        Background::start(&sandboxes[rank], with_variables(command, &of_rank(rank)))
    });
    first.ends(0, &["\"images\":4"]);
    second.ends(0, &[]);
}

#[test]
fn the_next_port_is_left_to_a_neighbouring_job() {
    let (master, _neighbour) = loop {
        let neighbour = TcpListener::bind("127.0.0.1:0").unwrap();
        let master = neighbour.local_addr().unwrap().port() - 1;
        if TcpListener::bind(("127.0.0.1", 20_000 + master % 9_000)).is_ok() {
            break (master, neighbour);
        }
    };
    evaluate_on_two_ranks(|rank| format!("RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_PORT={master}"));
}

#[test]
fn a_command_typed_in_the_shell_of_srun_runs_alone() {
    let shell = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1 SLURM_PTY_PORT=1";
    let sandbox = Sandbox::new();
    for line in [EVAL.into(), format!("{TRAIN} --set train.steps=1")] {
        let command = sandbox.command(&format!("{line} --rank-timeout 1"));
        let command = with_variables(command, &format!("{shell} SCONCE_PORT={}", free_port()));
        Background::start(&sandbox, command).ends(0, &["srun --pty", "runs alone"]);
    }
}

#[test]
fn a_step_that_is_started_from_that_shell_still_has_its_ranks() {
    let step = "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_PTY_PORT=1";
    let step = format!("{step} SLURM_TASK_PID={} SCONCE_PORT={}", std::process::id(), free_port());
    evaluate_on_two_ranks(|rank| format!("{step} SLURM_PROCID={rank} SLURM_LOCALID={rank}"));
}

#[test]
fn a_rank_says_what_it_is_waiting_for() {
    let sandbox = Sandbox::new();
    let variables = format!("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 SCONCE_PORT={}", free_port());
    let rank = Background::start(&sandbox, with_variables(sandbox.command(EVAL), &variables));
    wait_for(|| rank.output().contains("waiting for the other ranks"));
    assert!(rank.output().contains("unset WORLD_SIZE"));
}
