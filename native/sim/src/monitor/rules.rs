//! The failures and checks that a test asks for. Each is a setting, with the same name and syntax in the
//! environment as at run time. An empty value takes a setting back.

use std::str::FromStr;

use crate::status::Status;

pub const SETTINGS: &[&str] = &[
    "REXLA_SIM_FAIL",
    "REXLA_SIM_LOSE",
    "REXLA_SIM_TAKEN",
    "REXLA_SIM_JIT_ERROR",
    "REXLA_SIM_JIT_OVERLAP",
    "REXLA_SIM_REFUSE",
    "REXLA_SIM_REWRITE",
    "REXLA_SIM_HANG",
    "REXLA_SIM_FAULT",
    "REXLA_SIM_REFUSE_LAUNCH",
    "REXLA_SIM_REGISTERS",
    "REXLA_SIM_SPILL",
    "REXLA_SIM_EAGER_COPIES",
    "REXLA_SIM_TRAFFIC",
    "REXLA_SIM_GLOBAL_RACES",
];

#[derive(Debug, Default)]
pub struct Rules {
    failures: Vec<Failure>,
    /// What every call that needs a context returns.
    pub lost: Option<Status>,
    /// Bytes of each card that another process holds.
    pub taken: u64,
    pub jit_error: Option<Status>,
    /// Compilations wait until this many have been in flight at once.
    pub jit_overlap: u64,
    /// The JIT refuses a module that contains one of these.
    pub refused_words: Vec<String>,
    /// The JIT refuses a target above this.
    pub highest_target: Option<u32>,
    /// The JIT compiles the second text wherever a module has the first.
    pub rewrite: Option<(String, String)>,
    /// A kernel whose PTX contains this does not finish until the setting is taken back.
    pub hanging: Option<String>,
    /// A kernel whose PTX contains this faults.
    pub faulting: Option<String>,
    /// What a launch gives for a kernel whose PTX contains the word.
    pub refused_launch: Option<(String, Status)>,
    /// The registers that the assembler gives a kernel whose PTX contains the word.
    pub registers: Option<(String, u32)>,
    /// The bytes of local memory that it adds to each thread of such a kernel.
    pub spill: Option<(String, u32)>,
    /// Whether copies to and from the host run as early as they may.
    pub eager_copies: bool,
    pub traffic: Option<Reporting>,
    pub global_races: bool,
}

/// What becomes of a launch's traffic, besides being added to the counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reporting {
    Keep,
    Print,
    PrintLines,
}

#[derive(Debug)]
struct Failure {
    /// `None` matches every entry point.
    entry: Option<String>,
    /// Matching calls to go, the failing one included.
    countdown: u64,
    status: Status,
    then: Afterwards,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Afterwards {
    Recovers,
    KeepsFailing,
    LosesContext,
}

/// An entry point's name without a suffix such as `_v2`.
pub fn stem(entry: &str) -> &str {
    entry.split_once("_v").map_or(entry, |parts| parts.0)
}

pub fn number<T: FromStr>(name: &str, text: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("{name} has {text:?}, not a whole number in range"))
}

impl Rules {
    /// Changes nothing if the value is wrong.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let given = Some(value).filter(|value| !value.is_empty());
        let amount = || given.map_or(Ok(0), |text| number(name, text));
        let status = || given.map(|text| code(name, text)).transpose();
        let items = value.split(',').filter(|item| !item.is_empty());
        match name {
            "REXLA_SIM_FAIL" => self.failures = items.map(failure).collect::<Result<_, _>>()?,
            "REXLA_SIM_LOSE" => self.lost = status()?,
            "REXLA_SIM_TAKEN" => self.taken = amount()?,
            "REXLA_SIM_JIT_ERROR" => self.jit_error = status()?,
            "REXLA_SIM_JIT_OVERLAP" => self.jit_overlap = amount()?,
            "REXLA_SIM_REFUSE" => {
                let highest = items.clone().find_map(|item| item.strip_prefix(">sm_"));
                self.highest_target = highest.map(|text| number(name, text)).transpose()?;
                self.refused_words =
                    items.filter(|item| !item.starts_with(">sm_")).map(String::from).collect();
            }
            "REXLA_SIM_REWRITE" => {
                let split = |text: &str| match text.split_once("=>") {
                    Some((from, to)) if !from.is_empty() => Ok((from.into(), to.into())),
                    _ => Err(format!("{name} is {text:?}, not FROM=>TO")),
                };
                self.rewrite = given.map(split).transpose()?;
            }
            "REXLA_SIM_HANG" => self.hanging = given.map(String::from),
            "REXLA_SIM_FAULT" => self.faulting = given.map(String::from),
            "REXLA_SIM_REFUSE_LAUNCH" => {
                self.refused_launch = given.map(|text| word_and(name, text, code)).transpose()?;
            }
            "REXLA_SIM_REGISTERS" => {
                self.registers = given.map(|text| word_and(name, text, number)).transpose()?;
            }
            "REXLA_SIM_SPILL" => {
                self.spill = given.map(|text| word_and(name, text, number)).transpose()?;
            }
            "REXLA_SIM_EAGER_COPIES" => self.eager_copies = amount()? != 0,
            "REXLA_SIM_TRAFFIC" => {
                self.traffic = match value {
                    "" => None,
                    "keep" => Some(Reporting::Keep),
                    "print" => Some(Reporting::Print),
                    "lines" => Some(Reporting::PrintLines),
                    _ => return Err(format!("{name} is {value:?}, not keep, print or lines")),
                }
            }
            "REXLA_SIM_GLOBAL_RACES" => self.global_races = amount()? != 0,
            _ => return Err(format!("{name} is not one of {}", SETTINGS.join(", "))),
        }
        Ok(())
    }

    /// Counts a call against every failure, and gives the code of the first that is due.
    pub fn due(&mut self, entry: &str) -> Option<Status> {
        let mut due = None;
        self.failures.retain_mut(|failure| {
            if failure.entry.as_ref().is_some_and(|wanted| wanted != entry) {
                return true;
            }
            if failure.countdown > 1 {
                failure.countdown -= 1;
                return true;
            }
            due.get_or_insert(failure.status);
            if failure.then == Afterwards::LosesContext {
                self.lost.get_or_insert(failure.status);
            }
            failure.then == Afterwards::KeepsFailing
        });
        due
    }
}

fn code(name: &str, text: &str) -> Result<Status, String> {
    number(name, text).map(|code: std::num::NonZeroU32| Status(code.get()))
}

/// `WORD:NUMBER`. The word may have colons, as some instructions do.
fn word_and<T>(
    name: &str,
    text: &str,
    parse: fn(&str, &str) -> Result<T, String>,
) -> Result<(String, T), String> {
    match text.rsplit_once(':') {
        Some((word, number)) if !word.is_empty() => Ok((word.into(), parse(name, number)?)),
        _ => Err(format!("{name} is {text:?}, not WORD:NUMBER")),
    }
}

fn failure(text: &str) -> Result<Failure, String> {
    const NAME: &str = "REXLA_SIM_FAIL";
    let (entry, nth, status, then) = match text.split(':').collect::<Vec<_>>()[..] {
        [entry, nth, status] => (entry, nth, status, Afterwards::Recovers),
        [entry, nth, status, "always"] => (entry, nth, status, Afterwards::KeepsFailing),
        [entry, nth, status, "sticky"] => (entry, nth, status, Afterwards::LosesContext),
        _ => return Err(format!("{NAME} has {text:?}, not ENTRY:N:CODE[:always|:sticky]")),
    };
    if entry != "*" && !crate::api::is_entry_point(stem(entry)) {
        return Err(format!("{NAME} names {entry}, which is not an entry point"));
    }
    Ok(Failure {
        entry: (entry != "*").then(|| stem(entry).into()),
        countdown: number::<std::num::NonZeroU64>(NAME, nth)?.get(),
        status: code(NAME, status)?,
        then,
    })
}
