//! How much memory this machine can really give.
//!
//! An operating system may grant any mapping and kill the process when its pages are touched. So
//! large host allocations ask here first, where physical memory, control groups and the process's
//! resource limits are the bounds.

use std::fs;
use std::path::{Path, PathBuf};

use once_cell::sync::Lazy;

use crate::{Error, MemoryInfo, Result};

/// Less than this is not worth reading files for. Guessed.
const UNCHECKED_BYTES: u64 = 1 << 20;

/// What large allocations leave of a resource limit. At the limit itself no thread can start, and a
/// failure of the heap ends the VM. Derived: the compiler's stack, and as much again for the heaps.
const HEADROOM_BYTES: u64 = 128 << 20;

/// Allocations of up to this size may take all of that but the last part. Guessed.
const SMALL_BYTES: u64 = 64 << 10;
const MIN_HEADROOM_BYTES: u64 = 16 << 20;

/// The files of one version of control groups, and the line of `memory.stat` that can be reclaimed.
struct Hierarchy {
    mount: &'static str,
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    file_cache: [&'static str; 2],
}

static HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        mount: "sys/fs/cgroup",
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        file_cache: ["inactive_file", "active_file"],
    },
    Hierarchy {
        mount: "sys/fs/cgroup/memory",
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        file_cache: ["total_inactive_file", "total_active_file"],
    },
];

struct Machine {
    root: PathBuf,
    physical: u64,
    /// The process's groups, and those above them, that had a limit at the start.
    groups: Vec<(PathBuf, &'static Hierarchy)>,
}

impl Machine {
    fn new(root: &Path, physical: u64) -> Self {
        let mut groups = Vec::new();
        for line in text(&root.join("proc/self/cgroup")).lines() {
            let mut fields = line.splitn(3, ':').skip(1);
            let (Some(controllers), Some(path)) = (fields.next(), fields.next()) else { continue };
            let named = |kind: &&Hierarchy| controllers.split(',').any(|c| c == kind.controller);
            let Some(kind) = HIERARCHIES.iter().find(named) else { continue };
            // A container may see its own group at the mount, which is the last of the ancestors.
            for group in Path::new(path.trim_start_matches('/')).ancestors() {
                let folder = root.join(kind.mount).join(group);
                if number(&folder.join(kind.limit)).is_some_and(|limit| limit < physical) {
                    groups.push((folder, kind));
                }
            }
        }
        Self { root: root.into(), physical, groups }
    }

    fn memory_info(&self) -> MemoryInfo {
        let info = text(&self.root.join("proc/meminfo"));
        let swap = field(&info, "SwapFree:").unwrap_or(0);
        let free = field(&info, "MemAvailable:").map_or(u64::MAX, |kib| (kib + swap) << 10);
        let mut info = MemoryInfo { total: self.physical, free: free.min(self.physical) };
        for (folder, kind) in &self.groups {
            let Some(limit) = number(&folder.join(kind.limit)) else { continue };
            let stat = text(&folder.join("memory.stat"));
            let cache: u64 = kind.file_cache.iter().filter_map(|name| field(&stat, name)).sum();
            let used = number(&folder.join(kind.usage)).unwrap_or(0).saturating_sub(cache);
            info.total = info.total.min(limit);
            info.free = info.free.min(limit.saturating_sub(used));
        }
        for (limit, usage) in resource_limits() {
            let status = text(&self.root.join("proc/self/status"));
            let left = limit.saturating_sub(field(&status, usage).unwrap_or(0) << 10);
            let small = left.saturating_sub(MIN_HEADROOM_BYTES).min(SMALL_BYTES);
            info.total = info.total.min(limit);
            info.free = info.free.min(left.saturating_sub(HEADROOM_BYTES).max(small));
        }
        info
    }
}

/// The limits of `ulimit -d` and `ulimit -v` that are set, each with the line of the process's status
/// that it bounds.
#[cfg(target_os = "linux")]
fn resource_limits() -> impl Iterator<Item = (u64, &'static str)> {
    let resources = [(libc::RLIMIT_DATA, "VmData:"), (libc::RLIMIT_AS, "VmSize:")];
    resources.into_iter().filter_map(|(resource, usage)| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the structure is writable.
        let is_known = unsafe { libc::getrlimit(resource, &mut limit) } == 0;
        (is_known && limit.rlim_cur != libc::RLIM_INFINITY).then_some((limit.rlim_cur, usage))
    })
}

#[cfg(not(target_os = "linux"))]
fn resource_limits() -> impl Iterator<Item = (u64, &'static str)> {
    std::iter::empty()
}

fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn number(path: &Path) -> Option<u64> {
    text(path).trim().parse().ok()
}

/// The number after `name` in a file with one such pair a line.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(unix)]
fn physical_bytes() -> u64 {
    // SAFETY: `sysconf` takes no pointer and has no side effect.
    let ask = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    let sizes = ask(libc::_SC_PHYS_PAGES).zip(ask(libc::_SC_PAGESIZE));
    sizes.map_or(u64::MAX, |(pages, bytes)| pages.saturating_mul(bytes))
}

#[cfg(windows)]
fn physical_bytes() -> u64 {
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
    let length = size_of::<MEMORYSTATUSEX>() as u32;
    let mut status = MEMORYSTATUSEX { dwLength: length, ..Default::default() };
    // SAFETY: the structure is writable and states its own length.
    if unsafe { GlobalMemoryStatusEx(&mut status) } == 0 { u64::MAX } else { status.ullTotalPhys }
}

/// The memory that this process may have, and how much of it is left now.
pub fn memory_info() -> MemoryInfo {
    static MACHINE: Lazy<Machine> = Lazy::new(|| Machine::new(Path::new("/"), physical_bytes()));
    MACHINE.memory_info()
}

/// Fails if the machine has no room for `bytes` more. For memory that is not a device's buffer.
pub fn admit(bytes: u64) -> Result<()> {
    if bytes < UNCHECKED_BYTES || bytes <= memory_info().free {
        Ok(())
    } else {
        Err(shortage(bytes))
    }
}

/// The error for `requested` bytes of such memory that could not be had.
pub fn shortage(requested: u64) -> Error {
    let MemoryInfo { total, free } = memory_info();
    let in_use = total - free;
    Error::OutOfMemory { requested, in_use, reserved: in_use, free, largest_free_block: free }
}

/// An empty vector with room for `bytes`. Unlike Rust's own allocation, a failure does not abort.
pub fn vec_with_capacity(bytes: usize) -> Result<Vec<u8>> {
    admit(bytes as u64)?;
    let mut data = Vec::new();
    data.try_reserve_exact(bytes).map_err(|_| shortage(bytes as u64))?;
    Ok(data)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: (&str, &str) = ("proc/meminfo", "MemAvailable:  6 kB\nSwapFree:  1 kB\n");

    fn room_with(name: &str, files: &[(&str, &str)]) -> (u64, u64) {
        let root = std::env::temp_dir().join(format!("rexla-{name}-{}", std::process::id()));
        for (path, contents) in files {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), contents).unwrap();
        }
        let MemoryInfo { total, free } = Machine::new(&root, 10_000).memory_info();
        let _ = fs::remove_dir_all(root);
        (total, free)
    }

    #[test]
    fn without_a_group_the_machine_is_the_bound() {
        assert_eq!(room_with("bare", &[]), (10_000, 10_000));
        assert_eq!(room_with("plain", &[MEMINFO]), (10_000, 7 << 10));
    }

    #[test]
    fn the_limit_of_a_parent_group_counts_and_its_file_cache_does_not() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "4000\n"),
            ("sys/fs/cgroup/pod/memory.current", "3500\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 3000\ninactive_file 300\nactive_file 200\n"),
        ];
        assert_eq!(room_with("unified", &files), (4000, 1000));
    }

    #[test]
    fn a_container_of_the_first_version_finds_its_group_at_the_mount() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/1\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "500\n"),
        ];
        assert_eq!(room_with("legacy", &files), (2000, 1500));
    }

    #[test]
    fn more_than_the_machine_has_is_refused_though_it_could_be_mapped() {
        let bytes = memory_info().total + 1;
        let refused = vec_with_capacity(bytes as usize);
        assert!(matches!(refused, Err(Error::OutOfMemory { requested, .. }) if requested == bytes));
        assert!(vec_with_capacity(2 << 20).unwrap().capacity() >= 2 << 20);
    }
}
