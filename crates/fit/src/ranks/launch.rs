//! What a launcher tells its processes through the environment.

use sconce_runtime::{Error, Result};

/// For ranks whose launcher says nothing that tells its job from another.
const DEFAULT_PORT: u16 = 19_501;

/// A job's port, from a number that all of its ranks know. It is below the ports that the system hands out, and thousands
/// away from that number: jobs on one machine tend to have consecutive values of `MASTER_PORT`.
fn port_from(number: usize) -> usize {
    20_000 + number % 9_000
}

struct Launcher {
    name: &'static str,
    /// It started this process if `size` and `marker` are both set.
    marker: &'static str,
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: Option<&'static str>,
    /// What tells one of its jobs from another.
    job: &'static [&'static str],
}

/// Innermost first: torchrun and `mpirun` pass on the variables of the Slurm job that they run in.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        name: "torchrun",
        marker: "WORLD_SIZE",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: Some("LOCAL_WORLD_SIZE"),
        job: &["TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        name: "mpirun",
        marker: "OMPI_COMM_WORLD_RANK",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        job: &["PMIX_NAMESPACE"],
    },
    Launcher {
        name: "the mpiexec of MPICH or Intel MPI",
        marker: "MPI_LOCALRANKID",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: Some("MPI_LOCALNRANKS"),
        job: &[],
    },
    // Not SLURM_NTASKS: a batch script has that too, and is one process.
    Launcher {
        name: "srun",
        marker: "SLURM_PROCID",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: None,
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// This process's place among several.
#[derive(Clone, Debug)]
pub(super) struct Launch {
    launcher: &'static str,
    size_variable: &'static str,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Its number on its own machine, and how many are known to run there.
    pub(super) local_rank: usize,
    pub(super) local_size: usize,
    pub(super) job: String,
    /// Where rank 0 listens, if MPI does not connect the ranks.
    pub(super) host: Option<String>,
    pub(super) port: u16,
    suits_open_mpi: bool,
}

impl Launch {
    /// `None` for a process that is alone.
    pub(super) fn from_env() -> Result<Option<Self>> {
        Ok(Self::read(variable)?.filter(|launch| !launch.is_typed_in_shell()))
    }

    /// Says why this process is alone, if its environment speaks of several.
    pub(super) fn why_alone() -> Option<String> {
        let Self { size, .. } = Self::read(variable).ok()?.filter(Self::is_typed_in_shell)?;
        Some(format!(
            "this was started from the shell of `srun --pty`, so it runs alone and not as one of {size} ranks. \
             To share the work, start it with `srun` or another launcher"
        ))
    }

    /// The shell of `srun -n4 --pty bash` is task 0 of four, and the other three never run what is typed in it.
    fn is_typed_in_shell(&self) -> bool {
        // A step that is started from that shell inherits SLURM_PTY_PORT, so the variable alone does not decide.
        if self.launcher != "srun" || self.rank > 0 || variable("SLURM_PTY_PORT").is_none() {
            return false;
        }
        let Some(task) = variable("SLURM_TASK_PID") else { return true };
        // Such a step has no terminal. And only an interactive shell gives each command a process group of its own.
        let Some(own) = Process::read("self") else { return true };
        own.has_terminal && Process::read(&task).is_none_or(|task| task.group != own.group)
    }

    /// Says what this rank is waiting for, and how to do without the others.
    pub(super) fn what_is_awaited(&self) -> String {
        let Self { launcher, rank, size, size_variable, .. } = self;
        format!(
            "waiting for the other ranks: {size_variable} says that {launcher} started {size}, and this is rank {rank}. \
             To run alone, unset {size_variable}"
        )
    }

    pub(super) fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let number = |name: &str| {
            let invalid = |text| Error::input(format!("{name} is {text:?}, and must be a whole number"));
            variable(name).map(|text| text.trim().parse::<usize>().map_err(|_| invalid(text))).transpose()
        };
        let started_us = |launcher: &&Launcher| variable(launcher.marker).and(variable(launcher.size)).is_some();
        let Some(launcher) = LAUNCHERS.iter().find(started_us) else { return Ok(None) };
        let size = number(launcher.size)?.unwrap_or(1);
        let rank = match number(launcher.rank)? {
            None | Some(0) if size == 1 => return Ok(None),
            Some(rank) if rank < size && i32::try_from(size).is_ok() => rank,
            _ => {
                let (name, found) = (launcher.rank, variable(launcher.rank).unwrap_or("not set".into()));
                return Err(Error::input(format!("{} is {size}, and {name} is {found}", launcher.size)));
            }
        };
        let is_slurm = launcher.name == "srun";
        let one_node = is_slurm && number("SLURM_STEP_NUM_NODES")? == Some(1);
        let local_size = launcher.local_size.map_or(Ok(one_node.then_some(size)), number)?.unwrap_or(1).max(1);
        let host = match local_size == size {
            true => Some("127.0.0.1".into()),
            false => variable("MASTER_ADDR").or(variable("SLURM_STEP_NODELIST").filter(|_| is_slurm).map(first_node)),
        };
        let job = launcher.job.iter().filter_map(|name| variable(name)).collect::<Vec<_>>().join(".");
        // Jobs that share a machine must not share a port.
        let identity = variable("SLURM_JOB_ID").unwrap_or_default() + &job;
        let port = match (number("SCONCE_PORT")?, number("MASTER_PORT")?) {
            (Some(port), _) => port,
            (None, Some(master)) => port_from(master),
            (None, None) if identity.is_empty() => DEFAULT_PORT.into(),
            (None, None) => port_from(crc32fast::hash(identity.as_bytes()) as usize),
        };
        let no_port = || Error::input(format!("the ranks cannot meet on port {port}: set SCONCE_PORT to 1 to 65535"));
        Ok(Some(Self {
            launcher: launcher.name,
            size_variable: launcher.size,
            rank,
            size,
            local_rank: number(launcher.local_rank)?.unwrap_or(rank),
            local_size,
            job,
            host,
            port: u16::try_from(port).ok().filter(|port| *port > 0).ok_or_else(no_port)?,
            suits_open_mpi: launcher.name == "mpirun" || (is_slurm && variable("PMIX_RANK").is_some()),
        }))
    }

    pub(super) fn has_mpi(&self) -> bool {
        cfg!(feature = "mpi") && self.suits_open_mpi
    }

    /// Why ranks on CPUs cannot train together.
    pub(super) fn needs_mpi(&self) -> Error {
        let (size, launcher) = (self.size, self.launcher);
        let build = (!cfg!(feature = "mpi")).then_some("build with `--features mpi`");
        let start = (!self.suits_open_mpi).then_some("start them with Open MPI's `mpirun`");
        let cures = build.into_iter().chain(start).collect::<Vec<_>>().join(" and ");
        Error::input(format!(
            "{launcher} started {size} ranks, and on CPUs only Open MPI can sum their gradients: {cures}"
        ))
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// What Linux says of a process's place in job control.
struct Process {
    group: String,
    has_terminal: bool,
}

impl Process {
    pub(super) fn read(id: &str) -> Option<Self> {
        let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        // After the program's name: its state, parent, group, session and terminal.
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        Some(Self { group: (*fields.get(2)?).into(), has_terminal: *fields.get(4)? != "0" })
    }
}

/// The first name in one of Slurm's lists, such as `gpu[07-09,12],login`.
fn first_node(list: String) -> String {
    let (mut name, mut letters) = (String::new(), list.chars());
    while let Some(letter) = letters.next().filter(|letter| *letter != ',') {
        if letter == '[' {
            let ranges: String = letters.by_ref().take_while(|letter| *letter != ']').collect();
            name.extend(ranges.chars().take_while(char::is_ascii_digit));
        } else {
            name.push(letter);
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ranks::testing::launch;

    const SLURM: &str = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=9007 \
                         SLURM_STEP_NODELIST=rack[2-3]-gpu[07,09],login";

    #[test]
    fn each_launcher_is_read_and_the_innermost_wins() {
        let torchrun = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29400";
        let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 SCONCE_PORT=7";
        for (variables, expected) in [
            (format!("{SLURM} SCONCE_PORT=7"), (5, 8, 1, Some("rack2-gpu07"), 7)),
            (format!("{SLURM} {torchrun}"), (3, 4, 1, Some("head"), 22_400)),
            (format!("{SLURM} {open_mpi}"), (1, 2, 1, Some("127.0.0.1"), 7)),
            ("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2".into(), (2, 4, 0, None, DEFAULT_PORT)),
        ] {
            let Launch { rank, size, local_rank, host, port, .. } = launch(&variables).unwrap().unwrap();
            assert_eq!((rank, size, local_rank, host.as_deref(), port), expected, "{variables}");
        }
    }

    #[test]
    fn jobs_that_share_a_machine_get_ports_of_their_own() {
        let port = |variables: &str| launch(variables).unwrap().unwrap().port;
        for master in [1024, 20_000, 22_500, 28_999, 29_500, 65_535] {
            let port = port(&format!("RANK=0 WORLD_SIZE=2 MASTER_PORT={master}"));
            assert!(port.abs_diff(master) >= 2000 && port < 29_000, "{master} gives {port}");
        }
        let open_mpi = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE";
        for job in [format!("{SLURM} SLURM_STEP_ID"), open_mpi.into(), "RANK=0 WORLD_SIZE=2 MASTER_PORT".into()] {
            assert_ne!(port(&format!("{job}=1")), port(&format!("{job}=2")), "{job}");
        }
    }

    #[test]
    fn a_batch_script_or_a_world_of_one_is_alone() {
        for variables in ["", "SLURM_PROCID=0 SLURM_NTASKS=8", "RANK=0 WORLD_SIZE=1", "RANK=3"] {
            assert!(launch(variables).unwrap().is_none(), "{variables}");
        }
    }

    #[test]
    fn a_variable_that_makes_no_sense_is_named() {
        for (variables, cause) in [
            ("WORLD_SIZE=2", "RANK is not set"),
            ("WORLD_SIZE=2 RANK=2", "RANK is 2"),
            ("WORLD_SIZE=two RANK=0", "WORLD_SIZE is \"two\""),
            ("WORLD_SIZE=2 RANK=0 SCONCE_PORT=65536", "SCONCE_PORT"),
        ] {
            assert!(launch(variables).unwrap_err().to_string().contains(cause), "{variables}");
        }
    }
}
