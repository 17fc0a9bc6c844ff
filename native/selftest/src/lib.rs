//! The checks and measurements of `mix rexla.doctor --full`.
//!
//! Each [`Family`] is a list of small programs that reach one kind of GPU kernel. The card runs each
//! twice over, between guard bytes and as a CUDA graph, and the CPU device gives the expected results.
//! Nothing here reads or writes the disk cache, so the driver's compiler is part of what is checked.

mod case;
mod compare;
mod data;
mod execute;
mod families;
mod guarded;
mod measure;
mod session;

pub use case::{Case, Size};
pub use families::{FAMILIES, Family};
pub use measure::{Measurement, measurements};
pub use session::{Fault, Session};
