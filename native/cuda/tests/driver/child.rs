//! Tests that change or count what the simulator does. A driver starts once and a fault is for
//! good, so each case is a process of its own: this binary again, running only the calling test.

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use libloading::Library;
use rexla_cuda::{CudaDevice, DiskCache, Driver};
use rexla_dev::data::Values;
use rexla_dev::{Case, Subject};
use rexla_runtime::Client;

use crate::harness::require_simulator;

const CASE: &str = "REXLA_TEST_CASE";

/// After this, a child is taken to hang.
const TIMEOUT: Duration = Duration::from_secs(300);

/// Runs `parent`, or in a process that [`spawn`] started, `child` on the case that it was given.
pub fn split(child: impl FnOnce(&str), parent: impl FnOnce()) {
    match std::env::var(CASE) {
        Ok(case) => {
            std::thread::spawn(|| {
                std::thread::sleep(TIMEOUT);
                eprintln!("it hangs");
                std::process::exit(1);
            });
            child(&case);
        }
        Err(_) => {
            require_simulator();
            parent();
        }
    }
}

/// Runs the calling test's child to a successful end, and gives what it printed.
pub fn spawn(case: &str, variables: &[(&str, &str)]) -> String {
    spawn_under(&[], case, variables)
}

/// [`spawn`], as the arguments of another command.
pub fn spawn_under(wrapper: &[&str], case: &str, variables: &[(&str, &str)]) -> String {
    let (binary, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    let line = [wrapper, &[binary.to_str().unwrap(), "--exact", thread.name().unwrap()]].concat();
    let mut command = Command::new(line[0]);
    command.args(&line[1..]).arg("--nocapture").stdin(Stdio::null());
    // The kernels here are not those under test, and some are made to be refused.
    command.env_remove("REXLA_SIM_DUMP").env(CASE, case).envs(variables.iter().copied());
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "{case} {variables:?}: {printed}"
    );
    printed
}

/// # Safety
/// `F` is the type of the simulator's function `name`.
unsafe fn control<F: Copy>(name: &str) -> F {
    // SAFETY: the library is never unloaded, and the caller vouches for the type.
    unsafe {
        *Box::leak(Box::new(Library::new("libcuda.so.1").unwrap())).get(name.as_bytes()).unwrap()
    }
}

pub fn set(name: &str, value: &str) {
    type Set = unsafe extern "C" fn(*const c_char, *const c_char) -> u32;
    let [name, value] = [name, value].map(|text| CString::new(text).unwrap());
    // SAFETY: the signature is the simulator's, and both texts end in NUL.
    assert_eq!(unsafe { control::<Set>("rexla_sim_set")(name.as_ptr(), value.as_ptr()) }, 0);
}

pub fn counters() -> Vec<(String, u64)> {
    type Counters = unsafe extern "C" fn(*mut u8, usize) -> usize;
    let mut text = vec![0; 1 << 16];
    // SAFETY: the signature is the simulator's, and the buffer has the size given.
    let length =
        unsafe { control::<Counters>("rexla_sim_counters")(text.as_mut_ptr(), text.len()) };
    let lines =
        str::from_utf8(&text[..length]).unwrap().lines().filter_map(|line| line.split_once(' '));
    lines.map(|(name, count)| (name.to_owned(), count.parse().unwrap())).collect()
}

/// The reports that `REXLA_SIM_TRAFFIC=keep` has kept since the call before.
#[allow(dead_code, reason = "not every binary that has this file reads them")]
pub fn traffic() -> String {
    type Traffic = unsafe extern "C" fn(*mut u8, usize) -> usize;
    // SAFETY: the signature is the simulator's, and each buffer has the size given.
    unsafe {
        let traffic = control::<Traffic>("rexla_sim_traffic");
        let mut text = vec![0; traffic([0].as_mut_ptr(), 1) + 1];
        let length = traffic(text.as_mut_ptr(), text.len());
        String::from_utf8_lossy(&text[..length]).into_owned()
    }
}

pub fn count(name: &str) -> u64 {
    counters().into_iter().find(|(found, _)| found == name).unwrap().1
}

/// A product, a reduction, a sort, and an update that must copy its operand.
pub fn workload() -> Case {
    let text = "graph main(%a: bf16[8,8], %x: f32[3,3], %row: f32[1,3], %at: s32[]) {
        %product = dot %a, %a left=[1] right=[0]
        %most = reduce_max %x axes=[1]
        %updated = update_slice %x, %row, %at, %at
        %sorted = sort %most
        return %product, %sorted, %updated
    }";
    Case::parse(text, Values::Small).unwrap()
}

/// Opens a device with its shared cache in `folder`.
pub fn subject(folder: Option<&Path>) -> Result<Subject, String> {
    let cache = folder.map(|folder| DiskCache { folder: folder.into(), max_bytes: 1 << 24 });
    let driver = Driver::load().map_err(|error| error.to_string())?;
    let device = CudaDevice::open_with(&driver, 0, cache).map_err(|error| error.to_string())?;
    Ok(Subject { name: "cuda".into(), client: Client::new(Arc::new(device)) })
}

/// A new folder, which is removed when this is dropped.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new() -> Self {
        let thread = std::thread::current();
        let name = format!("rexla-{}-{}", thread.name().unwrap(), std::process::id());
        let path = std::env::temp_dir().join(name.replace(':', "-"));
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
