//! Random modules, each from one seed, checked on every subject and shrunk if they fail.

mod compute;
mod contract;
mod control;
mod counter;
mod dice;
mod dot_patterns;
mod generator;
mod looped;
mod movement;
mod operands;
mod routine;
mod scalars;
mod shrink;

use std::fmt;

pub use control::{generate, generate_control, generate_looped};
pub use shrink::shrink;

use crate::evaluate::Element;
use crate::{Case, Outcome, Subject};

/// A case that a subject gets wrong, as small as it could be made.
pub struct Failure {
    pub seed: u64,
    pub subject: String,
    pub message: String,
    pub case: Case,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {} on {}: {}\n{:.16}", self.seed, self.subject, self.message, self.case)
    }
}

/// A number from the environment.
pub fn setting(name: &str, default: u64) -> u64 {
    let number = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} must be a number"));
    std::env::var(name).map_or(default, number)
}

/// Makes the case of a seed, and what it must give.
pub type Generate = fn(u64) -> (Case, Outcome<Element>);

/// Checks the case of one seed, and gives the failure on the first subject that has one.
pub fn check(generate: Generate, seed: u64, subjects: &[Subject]) -> Option<Failure> {
    let (case, expected) = generate(seed);
    if let Err(message) = reprint(&case) {
        let (case, message) = shrink(case, message, |case| reprint(case).err());
        return Some(Failure { seed, subject: "the text form".into(), message, case });
    }
    subjects.iter().find_map(|subject| {
        let message = subject.check(&case, &expected).err()?;
        // A GPU that has faulted fails at everything, and so cannot say what shrinking keeps.
        let broken = subject.client.device().synchronize().is_err();
        let fault = |case: &Case| subject.check(case, &case.expected().ok()?).err();
        let (case, message) =
            if broken { (case.clone(), message) } else { shrink(case.clone(), message, fault) };
        Some(Failure { seed, subject: subject.name.clone(), message, case })
    })
}

fn reprint(case: &Case) -> Result<(), String> {
    let text = case.module.to_string();
    match rexla_ir::syntax::parse(&text).map_err(|error| error.0)?.to_string() {
        again if again == text => Ok(()),
        again => Err(format!("the text parses back as\n{again}")),
    }
}
