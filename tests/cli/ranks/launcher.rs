//! Starts several ranks: by `mpirun` on the CPU where the build has MPI, and otherwise with torchrun's variables.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::harness::*;

/// Longer than any test takes, so reaching it is a hang.
const PATIENCE: Duration = Duration::from_secs(300);

/// The test device, or the GPU in a build that has no other engine.
pub fn device() -> String {
    let only_nccl = cfg!(all(feature = "cuda", not(feature = "mpi")));
    Some(test_device()).filter(|device| device != "cpu" || !only_nccl).unwrap_or("cuda:0".into())
}

/// Waits until `ready` has a value.
#[track_caller]
pub fn eventually<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match ready() {
            Some(value) => return value,
            None => assert!(start.elapsed() < PATIENCE, "it hangs"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub struct Ranks<'a> {
    sandbox: &'a Sandbox,
    processes: Vec<Child>,
}

pub struct Ending {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl<'a> Ranks<'a> {
    /// Runs `line` on one rank for each of `flags`, which are added to it.
    pub fn start(sandbox: &'a Sandbox, line: &str, flags: &[&str]) -> Self {
        let command = |flags| sandbox.command(&format!("{line} {flags} --device {}", device()));
        Self::launch(sandbox, flags.iter().map(command).collect(), true)
    }

    pub fn launch(sandbox: &'a Sandbox, commands: Vec<Command>, may_use_mpi: bool) -> Self {
        let (size, by_mpirun) = (commands.len(), may_use_mpi && cfg!(feature = "mpi") && device() == "cpu");
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut mpirun = Command::new("mpirun");
        mpirun.args("--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1".split(' '));
        // Two that start at once race to make the same folder there.
        mpirun.env("TMPDIR", sandbox.path(""));
        let mut alone = Vec::new();
        for (rank, command) in commands.iter().enumerate() {
            // With a host id each, NCCL lets ranks share a GPU.
            let script = format!(
                "echo $$ > {rank}.pid; NCCL_HOSTID={rank} NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec \"$0\" \"$@\""
            );
            let mut shell = Command::new("sh");
            shell.args(["-c", &script, "env"]);
            // As words, since `mpirun` gives every rank one environment.
            for (name, value) in command.get_envs() {
                shell.arg([name, value.unwrap()].join("=".as_ref()));
            }
            shell.arg(command.get_program()).args(command.get_args());
            mpirun.args((rank > 0).then_some(":")).args(["-n", "1", "sh"]).args(shell.get_args());
            let variables = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", size), ("LOCAL_WORLD_SIZE", size)];
            shell.envs(variables.map(|(name, value)| (name, value.to_string())));
            shell.env("SCONCE_PORT", port.to_string());
            alone.push(shell);
        }
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| {
            sandbox.write(name, "");
            File::options().append(true).open(sandbox.path(name)).unwrap()
        });
        let spawn = |mut command: Command| {
            command
                .current_dir(sandbox.path(""))
                .stdout(stdout.try_clone().unwrap())
                .stderr(stderr.try_clone().unwrap());
            command.spawn().expect("with the feature `mpi`, the tests need Open MPI's mpirun")
        };
        Self { sandbox, processes: if by_mpirun { vec![mpirun] } else { alone }.into_iter().map(spawn).collect() }
    }

    #[cfg(any(feature = "mpi", feature = "cuda"))]
    pub fn signal(&self, rank: usize, signal: i32) {
        let id = fs::read_to_string(self.sandbox.path(&format!("{rank}.pid"))).unwrap().trim().parse().unwrap();
        // SAFETY: this only sends a signal, to a process that this test started.
        assert_eq!(unsafe { libc::kill(id, signal) }, 0);
    }

    /// Waits for `mpirun` or rank 0. After a success, the other ranks must succeed too.
    pub fn wait(mut self) -> Ending {
        let mut codes = self.processes.iter_mut().map(|process| eventually(|| process.try_wait().unwrap()).code());
        let code = codes.find(|code| *code != Some(0)).unwrap_or(Some(0));
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| fs::read_to_string(self.sandbox.path(name)).unwrap());
        Ending { code, stdout, stderr }
    }
}

impl Drop for Ranks<'_> {
    fn drop(&mut self) {
        for process in &mut self.processes {
            process.kill().ok();
            process.wait().ok();
        }
    }
}

impl Ending {
    /// Requires the exit code, and that stderr has each of `words`.
    #[track_caller]
    pub fn says(self, code: i32, words: &[&str]) -> Self {
        assert!(self.code == Some(code), "the exit code is {:?}:\n{}{}", self.code, self.stdout, self.stderr);
        assert!(words.iter().all(|word| self.stderr.contains(word)), "it did not say {words:?}:\n{}", self.stderr);
        self
    }

    /// The one JSON object that all ranks together printed.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}
