//! Every test of this crate, in one binary because linking is slow.
//!
//! Each runs on all the devices that are present, so under `scripts/with-gpu` it covers CUDA too.

mod fuzz;
