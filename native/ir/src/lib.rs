//! Rexla's three program forms.
//!
//! - A [`Module`] of [`Graph`]s says what to compute, on whole tensors.
//! - A [`Kernel`] says what one launch does to each element. It knows no threads or vectors.
//! - A [`Plan`] says which kernels run on which buffers, in which order. A loop of small steps
//!   is also a [`region::Region`], which a device can run by itself.
//!
//! Nothing here does I/O, and nothing recurses over the nodes of a graph.

#![forbid(unsafe_code)]

mod axis_set;
pub mod custom;
mod dtype;
mod error;
pub mod formula;
pub mod graph;
pub mod index;
pub mod kernel;
pub mod limits;
mod literal;
mod minifloat;
mod ops;
pub mod plan;
pub mod region;
pub mod routine;
pub mod syntax;

pub use dtype::{DType, Dims, TensorType};
pub use error::Error;
pub use graph::{Graph, GraphId, Module, Node, NodeId, Op};
pub use index::{Atom, Bound, Index};
pub use kernel::Kernel;
pub use literal::{Literal, Number};
pub use minifloat::Minifloat;
pub use ops::{BinaryOp, CompareOp, Precision, ReduceOp, UnaryOp};
pub use plan::Plan;
pub use routine::Routine;
