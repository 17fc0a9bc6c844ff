//! The simulator's settings, read from the environment once for each process.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::monitor::{Monitor, rules};
use crate::profile::{PROFILES, Profile};

#[derive(Clone, Debug)]
pub struct Config {
    pub profile: Profile,
    /// How many cards are visible.
    pub devices: usize,
    pub memory: u64,
    /// What `cuInit` returns, when it is not 0.
    pub init_error: u32,
    /// Device attributes that differ from the profile's.
    pub attributes: Vec<(i32, u32)>,
    pub dump: Option<PathBuf>,
    pub control: Option<PathBuf>,
    pub jit_disabled: bool,
    /// Whether allocations past the card's memory spill to the host's, as under WSL2.
    pub overcommits: bool,
    /// Whether the cards can reach each other's memory.
    pub has_peers: bool,
    /// How long the driver's exit handlers take.
    pub exit_time: Duration,
    pub monitor: Arc<Monitor>,
}

impl Config {
    /// Reads the settings through `variable`. The error names the one that is wrong.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Config, String> {
        let setting = |name: &str| variable(name).filter(|value| !value.is_empty());
        let name = setting("REXLA_SIM_PROFILE").unwrap_or_default();
        let mut profile = *Profile::named(&name).ok_or_else(|| {
            let names: Vec<_> = PROFILES.iter().map(|profile| profile.name).collect();
            format!("REXLA_SIM_PROFILE is {name:?}, not one of {}", names.join(", "))
        })?;
        if let Some([major, minor]) = dotted(setting, "REXLA_SIM_CAPABILITY")? {
            profile.sm = 10 * major + minor;
        }
        if let Some([major, minor]) = dotted(setting, "REXLA_SIM_CUDA")? {
            profile.set_cuda(major, minor);
        }
        let monitor = Arc::<Monitor>::default();
        for &name in rules::SETTINGS {
            monitor.lock().rules.set(name, &setting(name).unwrap_or_default())?;
        }
        let installed = number::<u8>(setting, "REXLA_SIM_DEVICES")?.unwrap_or(1).into();
        Ok(Config {
            profile,
            devices: variable("CUDA_VISIBLE_DEVICES")
                .map_or(installed, |list| visible(&list, installed)),
            memory: number(setting, "REXLA_SIM_MEMORY")?.unwrap_or(profile.memory),
            init_error: number(setting, "REXLA_SIM_INIT_ERROR")?.unwrap_or(0),
            attributes: attributes(&setting("REXLA_SIM_ATTRIBUTES").unwrap_or_default())?,
            dump: setting("REXLA_SIM_DUMP").map(PathBuf::from),
            control: setting("REXLA_SIM_CONTROL").map(PathBuf::from),
            jit_disabled: setting("CUDA_DISABLE_PTX_JIT").as_deref() == Some("1"),
            overcommits: setting("REXLA_SIM_OVERCOMMIT").as_deref() == Some("1"),
            has_peers: setting("REXLA_SIM_PEERS").as_deref() == Some("1"),
            exit_time: Duration::from_millis(number(setting, "REXLA_SIM_EXIT_MS")?.unwrap_or(0)),
            monitor,
        })
    }

    /// A `CUdevice_attribute`, if the driver knows it.
    pub fn attribute(&self, attribute: i32, ordinal: u32) -> Option<u32> {
        let changed = self.attributes.iter().find(|pair| pair.0 == attribute);
        changed.map(|pair| pair.1).or(self.profile.attribute(attribute, ordinal))
    }

    /// The bytes of each card that no other process holds.
    pub fn available(&self) -> u64 {
        self.memory.saturating_sub(self.monitor.lock().rules.taken)
    }
}

fn number<T: FromStr>(
    setting: impl Fn(&str) -> Option<String>,
    name: &str,
) -> Result<Option<T>, String> {
    setting(name).map(|text| rules::number(name, &text)).transpose()
}

fn dotted(
    setting: impl Fn(&str) -> Option<String>,
    name: &str,
) -> Result<Option<[u32; 2]>, String> {
    let parse = |text: String| {
        let (major, minor) =
            text.split_once('.').ok_or_else(|| format!("{name} is {text:?}, not MAJOR.MINOR"))?;
        Ok([rules::number::<u8>(name, major)?, rules::number(name, minor)?].map(u32::from))
    };
    setting(name).map(parse).transpose()
}

fn attributes(list: &str) -> Result<Vec<(i32, u32)>, String> {
    const NAME: &str = "REXLA_SIM_ATTRIBUTES";
    let parse = |item: &str| {
        let (attribute, value) =
            item.split_once('=').ok_or_else(|| format!("{NAME} has {item:?}, not NUMBER=VALUE"))?;
        Ok((rules::number(NAME, attribute)?, rules::number(NAME, value)?))
    };
    list.split_terminator(',').map(parse).collect()
}

/// The driver honours the list up to its first entry that names no card.
fn visible(list: &str, installed: usize) -> usize {
    list.split(',')
        .take_while(|entry| entry.trim().parse().is_ok_and(|ordinal: usize| ordinal < installed))
        .count()
        .min(installed)
}
