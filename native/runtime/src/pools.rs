//! The books of a device's memory: its regions by pool, and the blocks in them. No device is called.
//!
//! Blocks of very different sizes get regions apart, so that regions fall idle as a whole. On a GPU
//! only such a region can go back, so there a block is also kept out of regions that are far larger
//! than it: a few survivors must not pin the card.
//!
//! A small block that is freed is first kept as a spare for the next of its size, which costs a
//! tenth of merging it and splitting it off again. Whatever could tell the difference, a search that
//! fails included, merges the spares first.

use crate::bfc::{Bfc, Span};
use crate::{ALIGNMENT, Address};

const MIB: u64 = 1 << 20;

/// Spares have up to this many times the alignment. Guessed.
const SPARE_SIZES: usize = 64;

/// Merging so many takes about 100 µs. Guessed.
const MAX_SPARES: usize = 1024;

/// NVIDIA's driver hands out large allocations in multiples of this.
const GRANULE: u64 = 2 * MIB;

/// A region for medium blocks has at least this. Derived: rounding it up to the [`GRANULE`] then
/// wastes at most a fifth.
const MIN_MEDIUM_REGION: u64 = 8 * MIB;

/// Where regions go back only whole, one block pins at most this many times its size, or else twice
/// [`MIN_MEDIUM_REGION`]. Guessed: a lower ratio would have each size keep regions of its own.
const MAX_PIN_RATIO: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    Small,
    Medium,
    Large,
    /// Preallocated. It serves every size, and is never given back.
    Kept,
    /// Each block is a whole region, which is never used again.
    Apart,
    /// For the temporaries of a segment. No block stays, so the next gets the same address.
    Arenas,
}

impl Pool {
    const ALL: [Self; 6] =
        [Self::Small, Self::Medium, Self::Large, Self::Kept, Self::Apart, Self::Arenas];
    pub(crate) const ON_DEMAND: [Self; 3] = [Self::Small, Self::Medium, Self::Large];
    pub(crate) const GIVEN_BACK: [Self; 5] =
        [Self::Small, Self::Medium, Self::Large, Self::Apart, Self::Arenas];

    #[inline]
    pub(crate) fn of(bytes: u64) -> Self {
        match bytes.div_ceil(MIB) {
            ..=1 => Self::Small,
            2..=64 => Self::Medium,
            _ => Self::Large,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub address: Address,
    /// As asked for. The block takes up the next multiple of the alignment.
    pub bytes: u64,
    pub pool: Pool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryStatistics {
    pub in_use: u64,
    pub peak_in_use: u64,
    /// Bytes taken from the system, in use or not.
    pub reserved: u64,
    pub largest_free_block: u64,
}

pub(crate) struct Pools {
    pools: [Bfc; Pool::ALL.len()],
    /// By size. They are free here, and in use in the [`Bfc`] of [`Pool::Small`].
    spares: [Vec<Address>; SPARE_SIZES],
    spare_count: usize,
    in_use: u64,
    peak_in_use: u64,
    /// Counts a region from before the device is asked for it until the device has it back.
    pub reserved: u64,
    pub limit: Option<u64>,
    /// Whether the device takes back the free pages of a region that is in use.
    frees_pages: bool,
}

impl Pools {
    pub fn new(frees_pages: bool) -> Self {
        let (pools, spares) = (Default::default(), [const { Vec::new() }; SPARE_SIZES]);
        let (spare_count, in_use, peak_in_use, reserved, limit) = Default::default();
        Self { pools, spares, spare_count, in_use, peak_in_use, reserved, limit, frees_pages }
    }

    /// The size to try for a new region of `pool`, whose first block has `size`. Where that pins
    /// nothing, it is as large as the pool's others together, within bounds.
    pub fn next_region(&mut self, pool: Pool, size: u64) -> u64 {
        match (pool, self.frees_pages) {
            (Pool::Small, true) | (Pool::Arenas, _) => {
                self.pool(pool).region_bytes().clamp(GRANULE, 16 * MIB)
            }
            (Pool::Medium, true) => {
                self.pool(pool).region_bytes().clamp(MIN_MEDIUM_REGION, 256 * MIB)
            }
            (Pool::Small, false) => GRANULE,
            (Pool::Medium, false) => {
                MIN_MEDIUM_REGION.next_multiple_of(size).next_multiple_of(GRANULE)
            }
            (Pool::Large | Pool::Kept | Pool::Apart, _) => 0,
        }
    }

    /// Whether `pool` has idle regions that a new one for `size` replaces. Medium regions that are
    /// kept small do not stand in for one another.
    pub fn is_outgrown(&mut self, pool: Pool, size: u64) -> bool {
        (self.frees_pages || pool != Pool::Medium) && self.pool(pool).has_idle_region_below(size)
    }

    /// A pool in which all that is free is merged.
    pub fn pool(&mut self, pool: Pool) -> &mut Bfc {
        self.merge_spares();
        &mut self.pools[pool as usize]
    }

    /// A block in any region that was taken on demand, for a device that is full.
    pub fn take_anywhere(&mut self, bytes: u64) -> Option<Block> {
        self.take(bytes, &Pool::ON_DEMAND, None)
    }

    /// The best fit in the first of `pools` that has one. `max_region` does not apply to what is
    /// preallocated, nor to small regions, which are all below it.
    fn take(&mut self, bytes: u64, pools: &[Pool], max_region: Option<u64>) -> Option<Block> {
        loop {
            let fit = |&pool: &Pool| {
                let most = max_region.filter(|_| matches!(pool, Pool::Medium | Pool::Large));
                Some((pool, self.pools[pool as usize].allocate_within(block_size(bytes), most)?))
            };
            match pools.iter().find_map(fit) {
                Some((pool, address)) => return Some(self.count(Block { address, bytes, pool })),
                None if self.spare_count == 0 => return None,
                None => self.merge_spares(),
            }
        }
    }

    /// A block in what is reserved for `pool` or has been preallocated.
    #[inline]
    pub fn take_for(&mut self, bytes: u64, pool: Pool) -> Option<Block> {
        if pool == Pool::Arenas {
            return match self.pools[Pool::Kept as usize].allocate_last(block_size(bytes)) {
                Some(address) => Some(self.count(Block { address, bytes, pool: Pool::Kept })),
                None => self.take(bytes, &[pool], None),
            };
        }
        let Some(address) = self.spares_of(bytes).and_then(Vec::pop) else {
            let most = bytes.saturating_mul(MAX_PIN_RATIO).max(2 * MIN_MEDIUM_REGION);
            return self.take(bytes, &[Pool::Kept, pool], (!self.frees_pages).then_some(most));
        };
        self.spare_count -= 1;
        Some(self.count(Block { address, bytes, pool: Pool::Small }))
    }

    #[inline]
    pub fn count(&mut self, block: Block) -> Block {
        self.in_use += block_size(block.bytes);
        self.peak_in_use = self.peak_in_use.max(self.in_use);
        block
    }

    #[inline]
    pub fn free(&mut self, Block { address, bytes, pool }: Block) {
        self.in_use -= block_size(bytes);
        let is_spare = pool == Pool::Small && self.spare_count < MAX_SPARES;
        match self.spares_of(bytes).filter(|_| is_spare) {
            Some(spares) => {
                spares.push(address);
                self.spare_count += 1;
            }
            None => self.pools[pool as usize].free(address),
        }
    }

    /// Whether a region has any of these addresses.
    pub fn overlaps(&self, span: &std::ops::Range<Address>) -> bool {
        self.pools.iter().any(|pool| pool.overlaps(span))
    }

    pub fn statistics(&mut self) -> MemoryStatistics {
        self.merge_spares();
        let Self { in_use, peak_in_use, reserved, .. } = *self;
        let largest_free_block = self.pools.iter().map(Bfc::largest_free_block).fold(0, u64::max);
        MemoryStatistics { in_use, peak_in_use, reserved, largest_free_block }
    }

    pub fn regions(&mut self) -> Vec<(Pool, Vec<Span>)> {
        self.merge_spares();
        let of = |pool: Pool| self.pools[pool as usize].spans().map(move |spans| (pool, spans));
        Pool::ALL.into_iter().flat_map(of).collect()
    }

    pub fn reset_peak(&mut self) {
        self.peak_in_use = self.in_use;
    }

    #[inline]
    fn spares_of(&mut self, bytes: u64) -> Option<&mut Vec<Address>> {
        self.spares.get_mut(usize::try_from(bytes.checked_sub(1)? / ALIGNMENT).ok()?)
    }

    fn merge_spares(&mut self) {
        if std::mem::take(&mut self.spare_count) > 0 {
            for address in self.spares.iter_mut().flat_map(|spares| spares.drain(..)) {
                self.pools[Pool::Small as usize].free(address);
            }
        }
    }
}

#[inline]
pub(crate) fn block_size(bytes: u64) -> u64 {
    bytes.next_multiple_of(ALIGNMENT)
}
