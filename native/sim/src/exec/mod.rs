//! Runs decoded kernels: blocks on every core, and within a block one warp at a time.
//!
//! An op works on all 32 lanes of a warp at once, under a mask with one bit for each lane.

mod access;
mod alu;
mod block;
mod bulk;
mod collective;
mod copies;
pub mod fast;
pub mod fault;
pub mod grid;
mod groups;
mod local;
mod matrices;
mod mbarrier;
mod mma;
mod order;
pub mod program;
pub mod registers;
mod scene;
mod shared;
pub mod traffic;
mod transfer;
mod units;
mod warp;
mod wgmma;

pub const LANES: usize = 32;
pub const ALL_LANES: u32 = u32::MAX;

/// The positions of the set bits of `mask`, in ascending order.
#[inline(always)]
pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize % LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// `array::from_fn`, but sure to be inlined, and so compiled with its caller's vector features.
#[inline(always)]
fn each_lane<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}
