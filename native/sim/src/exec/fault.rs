//! What a kernel did wrong, and where.

use std::fmt;

use crate::status::Status;

/// A fault as the op that found it knows it. The warp adds the line and its own index.
#[derive(Debug)]
pub struct Fault {
    pub status: Status,
    pub what: String,
    /// The linear index in the block, once the warp has added its first thread.
    pub thread: usize,
    pub line: u32,
}

pub type Step<T = ()> = Result<T, Box<Fault>>;

#[cold]
pub fn fault<T>(status: Status, lane: usize, what: String) -> Step<T> {
    Err(Box::new(Fault { status, what, thread: lane, line: 0 }))
}

/// Fails if any lane of `mask` is not `defined`.
#[inline(always)]
pub fn require_defined(defined: u32, mask: u32, role: &str) -> Step {
    match mask & !defined {
        0 => Ok(()),
        bad => fault(
            Status::LAUNCH_FAILED,
            bad.trailing_zeros() as usize,
            format!("uninitialised register used as {role}"),
        ),
    }
}

/// A fault with its place in the launch.
#[derive(Debug)]
pub struct Report {
    pub fault: Box<Fault>,
    pub kernel: String,
    pub block: [u32; 3],
    pub thread: [u32; 3],
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Report { fault, kernel, block, thread } = self;
        write!(
            out,
            "{}: kernel {kernel}, PTX line {}, block {block:?}, thread {thread:?}",
            fault.what, fault.line
        )
    }
}
