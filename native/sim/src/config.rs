//! The simulator's settings, read from the environment once for each process.

use std::path::PathBuf;
use std::str::FromStr;

use crate::profile::{PROFILES, Profile};

#[derive(Debug)]
pub struct Config {
    pub profile: &'static Profile,
    /// How many cards are visible.
    pub devices: usize,
    pub memory: u64,
    /// What `cuInit` returns, when it is not 0.
    pub init_error: u32,
    pub dump: Option<PathBuf>,
    pub jit_disabled: bool,
}

impl Config {
    /// Reads the settings through `variable`. The error names the one that is wrong.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Config, String> {
        let setting = |name: &str| variable(name).filter(|value| !value.is_empty());
        let name = setting("REXLA_SIM_PROFILE").unwrap_or_default();
        let profile = Profile::named(&name).ok_or_else(|| {
            let names: Vec<_> = PROFILES.iter().map(|profile| profile.name).collect();
            format!("REXLA_SIM_PROFILE is {name:?}, not one of {}", names.join(", "))
        })?;
        let installed = number::<u8>(setting, "REXLA_SIM_DEVICES")?.unwrap_or(1).into();
        Ok(Config {
            profile,
            devices: variable("CUDA_VISIBLE_DEVICES")
                .map_or(installed, |list| visible(&list, installed)),
            memory: number(setting, "REXLA_SIM_MEMORY")?.unwrap_or(profile.memory),
            init_error: number(setting, "REXLA_SIM_INIT_ERROR")?.unwrap_or(0),
            dump: setting("REXLA_SIM_DUMP").map(PathBuf::from),
            jit_disabled: setting("CUDA_DISABLE_PTX_JIT").as_deref() == Some("1"),
        })
    }
}

fn number<T: FromStr>(
    setting: impl Fn(&str) -> Option<String>,
    name: &str,
) -> Result<Option<T>, String> {
    let parse = |text: String| {
        text.parse().map_err(|_| format!("{name} is {text:?}, not a whole number in range"))
    };
    setting(name).map(parse).transpose()
}

/// The driver honours the list up to its first entry that names no card.
fn visible(list: &str, installed: usize) -> usize {
    list.split(',')
        .take_while(|entry| entry.trim().parse().is_ok_and(|ordinal: usize| ordinal < installed))
        .count()
        .min(installed)
}
