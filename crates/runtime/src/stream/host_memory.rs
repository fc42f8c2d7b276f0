//! The memory that this process can still take before the system or a cgroup kills it.

use std::fs;
use std::path::Path;

/// Where one version of the cgroup interface keeps its figures.
struct CgroupFiles {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// Keys of `memory.stat` for the page cache, which counts as usage but is given up on demand.
    cache: [&'static str; 2],
}

const V1: CgroupFiles = CgroupFiles {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};

const V2: CgroupFiles = CgroupFiles {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// Taken as free on a system that reports nothing.
const ASSUMED_BYTES: u64 = 2 << 30;

pub(super) fn free_bytes() -> u64 {
    linux_free_bytes(Path::new("/")).or_else(half_of_physical_memory).unwrap_or(ASSUMED_BYTES)
}

fn linux_free_bytes(root: &Path) -> Option<u64> {
    let system = field(&read(&root.join("proc/meminfo")), "MemAvailable:").map(|kib| kib.saturating_mul(1024));
    let memberships = read(&root.join("proc/self/cgroup"));
    memberships.lines().filter_map(|line| cgroup_free_bytes(root, line)).chain(system).min()
}

/// The tightest limit on the group or a parent. In a container, often only the mount's top folder exists.
fn cgroup_free_bytes(root: &Path, membership: &str) -> Option<u64> {
    let (controllers, group) = membership.split_once(':')?.1.split_once(':')?;
    let files = match controllers {
        "" => V2,
        _ if controllers.split(',').any(|name| name == "memory") => V1,
        _ => return None,
    };
    let headroom = |group: &Path| {
        let folder = root.join(files.mount).join(group);
        let number = |name: &str| read(&folder.join(name)).trim().parse::<u64>().ok();
        let stat = read(&folder.join("memory.stat"));
        let cache: u64 = files.cache.iter().filter_map(|key| field(&stat, key)).sum();
        Some(number(files.limit)?.saturating_sub(number(files.usage).unwrap_or(0).saturating_sub(cache)))
    };
    Path::new(group.trim_start_matches('/')).ancestors().filter_map(headroom).min()
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn field(text: &str, key: &str) -> Option<u64> {
    let mut words = text.split_whitespace();
    words.find(|word| *word == key)?;
    words.next()?.parse().ok()
}

#[cfg(unix)]
fn half_of_physical_memory() -> Option<u64> {
    // SAFETY: `sysconf` takes any name and touches no memory of ours.
    let read = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    read(libc::_SC_PHYS_PAGES)?.checked_mul(read(libc::_SC_PAGESIZE)? / 2)
}

#[cfg(not(unix))]
fn half_of_physical_memory() -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   100 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        linux_free_bytes(root.path())
    }

    #[test]
    fn an_unlimited_cgroup_leaves_what_the_system_has() {
        assert_eq!(free_with(&[("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")]), Some(102_400));
    }

    #[test]
    fn a_parent_group_can_be_the_tightest_and_its_page_cache_is_free() {
        let free = free_with(&[
            ("proc/self/cgroup", "0::/jobs/42\n"),
            ("sys/fs/cgroup/jobs/42/memory.max", "9000\n"),
            ("sys/fs/cgroup/jobs/42/memory.current", "1000\n"),
            ("sys/fs/cgroup/jobs/memory.max", "10000\n"),
            ("sys/fs/cgroup/jobs/memory.current", "9000\n"),
            ("sys/fs/cgroup/jobs/memory.stat", "anon 6500\ninactive_file 2000\nactive_file 500\n"),
        ]);
        assert_eq!(free, Some(3500));
    }

    #[test]
    fn a_v1_container_sees_its_limit_at_the_top_of_the_mount() {
        let free = free_with(&[
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 7\ntotal_inactive_file 1000\n"),
        ]);
        assert_eq!(free, Some(6000));
    }
}
