//! Machine code on disk, and the threads that make it, by the simulator's counts.

use std::fs;
use std::path::Path;
use std::process::Command;

use rexla_runtime::CodeCache;

use crate::child::{Scratch, count, set, spawn, spawn_under, split, subject, workload};

/// Checks the workload on a new device, and gives the number of texts that the driver compiled.
fn compilations(folder: &Path) -> u64 {
    let (subject, before) = (subject(Some(folder)).unwrap(), count("jit_compilations"));
    workload().check(&[subject]).unwrap();
    count("jit_compilations") - before
}

#[test]
fn another_process_compiles_only_for_another_card_or_driver() {
    let child = |folder: &str| println!("compiled: {}", compilations(Path::new(folder)) > 0);
    split(child, || {
        let scratch = Scratch::new();
        let folder = scratch.0.join("cache");
        // The last two differ in the card alone.
        for profile in ["h800", "h100", "a100", "p100"] {
            for expected in ["compiled: true", "compiled: false"] {
                let printed = spawn(folder.to_str().unwrap(), &[("REXLA_SIM_PROFILE", profile)]);
                assert!(printed.contains(expected), "{profile}: {printed}");
            }
        }
    });
}

#[test]
fn a_damaged_or_refused_entry_costs_one_compilation() {
    let child = |_: &str| {
        let scratch = Scratch::new();
        let folder = scratch.0.join("cache");
        assert!(compilations(&folder) > 1);
        let entry = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        let bytes = fs::read(&entry).unwrap();
        fs::write(&entry, &bytes[..bytes.len() / 2]).unwrap();
        assert_eq!([(); 2].map(|()| compilations(&folder)), [1, 0]);

        // The first load is that of the device's own check.
        set("REXLA_SIM_FAIL", "cuModuleLoadDataEx:2:200");
        assert_eq!([(); 2].map(|()| compilations(&folder)), [1, 0]);
    };
    split(child, || drop(spawn("", &[])));
}

#[test]
fn a_file_holds_a_program_wherever_its_code_was_found() {
    let child = |_: &str| {
        let scratch = Scratch::new();
        let (folder, module) = (scratch.0.join("cache"), workload().module);
        let file = |name| CodeCache::File(scratch.0.join(name));
        let first = subject(Some(&folder)).unwrap().client;
        first.compile_with(&module, &file("compiled")).unwrap();
        first.compile_with(&module, &file("in memory")).unwrap();
        subject(Some(&folder)).unwrap().client.compile_with(&module, &file("on disk")).unwrap();

        for name in ["compiled", "in memory", "on disk"] {
            let shipped = subject(None).unwrap();
            set("REXLA_SIM_JIT_ERROR", "223");
            assert!(shipped.client.compile_with(&module, &CodeCache::Off).is_err());
            shipped.client.compile_with(&module, &file(name)).unwrap();
            workload().check(&[shipped]).unwrap();
            set("REXLA_SIM_JIT_ERROR", "");
        }
    };
    split(child, || drop(spawn("", &[])));
}

#[test]
fn a_full_or_read_only_disk_costs_only_compilations() {
    let child = |mount: &str| {
        let folder = Path::new(mount);
        let all = compilations(folder);
        let kept = fs::read_dir(folder).unwrap().count() as u64;
        assert!(kept < all);
        assert_eq!(compilations(folder), all - kept);
        let file = folder.join("file");
        let cache = CodeCache::File(file.clone());
        subject(None).unwrap().client.compile_with(&workload().module, &cache).unwrap();
        assert_eq!(fs::read_dir(folder).unwrap().count() as u64, kept);
    };
    split(child, || {
        let scratch = Scratch::new();
        let mount = scratch.0.to_str().unwrap();
        for options in ["mode=700,size=4k", "mode=700,ro"] {
            // A small file system that only the child sees.
            let script = format!(r#"mount -t tmpfs -o {options} tmpfs "$0" && exec "$@""#);
            let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", &script, mount];
            let trial = Command::new(wrapper[0]).args(&wrapper[1..]).arg("true").output();
            if !trial.is_ok_and(|output| output.status.success()) {
                crate::harness::skip("a machine that allows a private mount");
            }
            spawn_under(&wrapper, mount, &[]);
        }
    });
}

#[test]
fn the_oldest_driver_compiles_in_parallel_on_large_stacks() {
    let child = |_: &str| {
        let at_once = std::thread::available_parallelism().map_or(1, usize::from).min(2);
        let subject = subject(None).unwrap();
        set("REXLA_SIM_JIT_OVERLAP", &at_once.to_string());
        workload().check(&[subject]).unwrap();
        assert!(count("jit_peak") >= at_once as u64);
        assert!(count("jit_smallest_stack") >= 32 << 20);
    };
    split(child, || drop(spawn("", &[("REXLA_SIM_PROFILE", "v100")])));
}
