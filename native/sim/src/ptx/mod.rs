//! The PTX front end: text to tokens to a syntax tree, then one flat body for each kernel.
//!
//! Nothing here knows what an instruction means, except for `call` and `ret`, which are inlined.

pub mod ast;
pub mod flat;
pub mod flatten;
pub mod isa;
mod lex;
pub mod parse;
pub mod types;

use std::fmt;

use crate::status::Status;

/// Why a module does not load. It becomes the JIT's error log.
#[derive(Debug)]
pub struct Refusal {
    pub status: Status,
    pub line: u32,
    pub reason: String,
}

pub type Checked<T = ()> = Result<T, Refusal>;

pub fn refuse<T>(line: u32, reason: impl Into<String>) -> Checked<T> {
    Err(Refusal { status: Status::INVALID_PTX, line, reason: reason.into() })
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "PTX line {}: {}", self.line, self.reason)
    }
}
