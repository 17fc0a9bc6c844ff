//! The environment's settings, and `scripts/with-gpu`.

use std::fs;
use std::process::Command;

use super::{HOPPER, config, module};
use crate::driver::Driver;
use crate::driver::module::compile;
use crate::profile::PROFILES;
use crate::ptx::isa::dotted;
use crate::status::Status;

const WITH_GPU: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/with-gpu");
const H100: (&str, &str) = ("REXLA_SIM_PROFILE", "h100");

#[test]
fn initialisation_follows_the_environment() {
    let cards = |setting| {
        Driver::new(config(&[H100, ("REXLA_SIM_DEVICES", "3"), setting]).unwrap())
            .map(|driver| driver.config.devices)
    };
    assert_eq!(cards(("REXLA_SIM_INIT_ERROR", "")), Ok(3));
    assert_eq!(cards(("REXLA_SIM_INIT_ERROR", "803")), Err(Status(803)));
    assert_eq!(cards(("CUDA_VISIBLE_DEVICES", "")), Err(Status::NO_DEVICE));
    assert_eq!(cards(("CUDA_VISIBLE_DEVICES", "-1")), Err(Status::NO_DEVICE));
    assert_eq!(cards(("CUDA_VISIBLE_DEVICES", "2,0,7,1")), Ok(2));
    assert!(config(&[]).unwrap_err().contains("m2000, p100"));
    assert!(config(&[H100, ("REXLA_SIM_MEMORY", "4G")]).unwrap_err().contains("REXLA_SIM_MEMORY"));
}

#[test]
fn the_jit_can_be_disabled() {
    let config = config(&[H100, ("CUDA_DISABLE_PTX_JIT", "1")]).unwrap();
    assert_eq!(
        compile(module(HOPPER, "").as_bytes(), &config).err().map(|refusal| refusal.status.0),
        Some(223)
    );
}

#[test]
fn each_module_that_loads_is_dumped_once() {
    let folder = std::env::temp_dir().join(format!("rexla-sim-dump-{}", std::process::id()));
    let (config, text) = (
        config(&[H100, ("REXLA_SIM_DUMP", folder.to_str().unwrap())]).unwrap(),
        module(HOPPER, ""),
    );
    let loaded = [&text, &text, "nonsense"].map(|text| compile(text.as_bytes(), &config).is_ok());
    let files = fs::read_dir(folder.join("h100"))
        .unwrap()
        .map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    assert_eq!((loaded, files.collect::<Vec<_>>()), ([true, true, false], vec![text]));
    fs::remove_dir_all(folder).unwrap();
}

#[test]
fn the_script_lists_the_profiles_that_exist() {
    let lines = PROFILES.iter().map(|profile| {
        let cuda = profile.cuda / 1000 * 10 + profile.cuda % 1000 / 10;
        format!(
            "{} {} {} {}\n",
            profile.name,
            dotted(profile.sm),
            dotted(cuda),
            dotted(profile.ptx)
        )
    });
    let listed = Command::new(WITH_GPU).arg("--list").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&listed.stdout), lines.collect::<String>());
    let unknown = Command::new(WITH_GPU).args(["gtx480", "true"]).output().unwrap();
    assert_eq!(unknown.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&unknown.stderr).contains("m2000 p100"));
}

#[test]
fn the_script_uses_a_prebuilt_library() {
    let folder = std::env::temp_dir().join(format!("rexla-sim-prebuilt-{}", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    let run = || {
        let arguments = ["t4", "printenv", "REXLA_SIM_PROFILE", "LD_LIBRARY_PATH"];
        Command::new(WITH_GPU)
            .args(arguments)
            .env("REXLA_SIM_DIR", &folder)
            .env("LD_LIBRARY_PATH", "/rest")
            .output()
            .unwrap()
    };
    assert_eq!(run().status.code(), Some(2));
    fs::write(folder.join("libcuda.so.1"), "").unwrap();
    assert_eq!(String::from_utf8_lossy(&run().stdout), format!("t4\n{}:/rest\n", folder.display()));
    fs::remove_dir_all(folder).unwrap();
}
