//! Holds the compiler and every device to the meaning of a graph. For tests only.
//!
//! - [`evaluate`] says what a module's results may be, without the compiler.
//! - [`Interpreter`] runs kernels naively, so that a compiler's fault can be told from a device's.
//! - A [`Case`] is a module with inputs, and a [`Subject`] is a device and target to try it on.
//! - A [`Cluster`] is several devices, which run a case with a [`Placement`] on a mesh.
//! - [`fuzz`] makes random cases and shrinks those that fail.
//!
//! Everything here is written to be obviously right, not fast.

mod case;
pub mod data;
pub mod evaluate;
pub mod fuzz;
mod interpret;
pub mod scalar;
mod sharded;
mod subject;
mod tensor;

pub use case::{Call, Case, Outcome};
pub use interpret::Interpreter;
pub use sharded::{Cluster, Placement, clusters};
pub use subject::{Subject, devices, gpu_with_wide_indices, is_simulated, subjects};
pub use tensor::Tensor;
