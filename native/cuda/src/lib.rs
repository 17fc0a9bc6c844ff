//! The CUDA device: the only crate that knows NVIDIA's driver.
//!
//! [`Driver::load`] finds the driver at run time, and [`CudaDevice`] runs the PTX of `rexla-ptx`
//! through it. Any thread may call in. Calls may block, except for dropping a program.

mod api;
mod card;
mod cause;
mod context;
mod custom;
mod device;
mod double_buffer;
mod driver;
mod events;
mod exit;
mod fence;
mod graph;
mod graphs;
mod headroom;
mod jit;
mod launch;
mod library;
mod loader;
mod module;
mod routine;
mod sequence;
mod sharing;
mod staging;
mod status;
mod store;
mod survey;
mod upload_ring;
mod workers;

pub use card::Card;
pub use cause::{Cause, Problem, Unavailable};
pub use device::CudaDevice;
pub use driver::Driver;
pub use store::{DiskCache, Usage};
pub use survey::{CardSurvey, Survey};
