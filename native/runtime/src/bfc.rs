//! Best fit with coalescing: the bookkeeping of blocks inside regions. It touches no memory.
//!
//! The blocks of a region tile it exactly, and no two free blocks of one region are adjacent. Free
//! blocks sit in bins by their size's power of two, each bin ordered by size and then address.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::Address;

/// A smaller free range is not worth a call to the system and one more mapping. Guessed.
const MIN_CUT_BYTES: u64 = 64 << 10;

/// That size doubles with each of this many regions. Derived: it keeps their number far below the
/// 65,530 mappings that Linux allows a process.
const REGIONS_PER_DOUBLING: usize = 1024;

/// A cut leaves whole the huge page that recent blocks end in.
const HUGE_PAGE_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy)]
struct Block {
    bytes: u64,
    /// Regions may touch, but their blocks never merge.
    starts_region: bool,
    free: bool,
    /// How many of its last bytes have been free ever since [`Bfc::mark_stale`]. Allocation takes a
    /// block's start, so the end that a steady loop never reaches stays stale.
    stale: u64,
}

impl Block {
    fn free(bytes: u64, starts_region: bool) -> Self {
        Self { bytes, starts_region, free: true, stale: 0 }
    }

    /// Whether this is free and as large as a region of `bytes`.
    fn frees(&self, bytes: u64) -> bool {
        self.free && self.bytes == bytes
    }
}

/// Neighbours in a region: one free block, or a run of blocks in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub bytes: u64,
    /// How many are in use, which is 0 for a free span.
    pub blocks: usize,
}

pub(crate) struct Bfc {
    blocks: BTreeMap<Address, Block>,
    bins: [BTreeSet<(u64, Address)>; u64::BITS as usize],
    regions: BTreeMap<Address, u64>,
}

impl Default for Bfc {
    fn default() -> Self {
        let bins = std::array::from_fn(|_| BTreeSet::new());
        Self { blocks: BTreeMap::new(), bins, regions: BTreeMap::new() }
    }
}

impl Bfc {
    /// Adds a region whose first `used` bytes are already a block in use.
    pub fn add_region(&mut self, start: Address, bytes: u64, used: u64) {
        self.regions.insert(start, bytes);
        match used {
            0 => self.insert_free(start, Block::free(bytes, true)),
            _ => self.take(start, Block::free(bytes, true), used),
        }
    }

    /// Takes the start of the smallest free block that holds `bytes`, which is not 0.
    pub fn allocate(&mut self, bytes: u64) -> Option<Address> {
        self.allocate_within(bytes, None)
    }

    /// As [`Bfc::allocate`], among the regions of at most `max_region` bytes.
    pub fn allocate_within(&mut self, bytes: u64, max_region: Option<u64>) -> Option<Address> {
        if self.regions.is_empty() {
            return None;
        }
        let (_, start) = match max_region {
            None => self.free_from(bytes).next(),
            Some(most) => (self.free_from(bytes).take_while(|&(free, _)| free <= most))
                .find(|&(_, start)| self.region_of(start).1 <= most),
        }?;
        let block = self.remove_free(start);
        self.take(start, block, bytes);
        Some(start)
    }

    /// Takes the end of the largest free block, which [`Bfc::allocate`] is the last to reach.
    pub fn allocate_last(&mut self, bytes: u64) -> Option<Address> {
        let &(free, start) = self.bins.iter().rev().find_map(|bin| bin.last())?;
        let before = free.checked_sub(bytes)?;
        let starts_region = self.remove_free(start).starts_region;
        if before > 0 {
            self.insert_free(start, Block::free(before, starts_region));
        }
        self.take(start + before, Block::free(bytes, starts_region && before == 0), bytes);
        Some(start + before)
    }

    /// Frees the block at `start`, and merges it with its free neighbours.
    pub fn free(&mut self, mut start: Address) {
        let Some(used) = self.blocks.remove(&start) else { return };
        let mut merged = Block::free(used.bytes, used.starts_region);
        let end = start + used.bytes;
        if self.blocks.get(&end).is_some_and(|next| next.free && !next.starts_region) {
            let next = self.remove_free(end);
            (merged.bytes, merged.stale) = (merged.bytes + next.bytes, next.stale);
        }
        if !used.starts_region
            && let Some((&before, Block { free: true, .. })) =
                self.blocks.range(..start).next_back()
        {
            let previous = self.remove_free(before);
            merged.bytes += previous.bytes;
            (start, merged.starts_region) = (before, previous.starts_region);
        }
        self.insert_free(start, merged);
    }

    /// Forgets the regions that have no block in use, and returns them with their sizes.
    pub fn take_idle_regions(&mut self) -> Vec<(Address, u64)> {
        self.take_regions(|_| true)
    }

    /// As [`Bfc::take_idle_regions`], for those of less than `bytes`.
    pub fn take_idle_regions_below(&mut self, bytes: u64) -> Vec<(Address, u64)> {
        self.take_regions(|block| block.bytes < bytes)
    }

    /// As [`Bfc::take_idle_regions`], for those that have stayed idle since [`Bfc::mark_stale`].
    pub fn take_stale_regions(&mut self) -> Vec<(Address, u64)> {
        self.take_regions(|block| block.stale == block.bytes)
    }

    fn take_regions(&mut self, wanted: impl Fn(&Block) -> bool) -> Vec<(Address, u64)> {
        let goes = |start: &Address, bytes: &mut u64| {
            self.blocks.get(start).is_some_and(|block| block.frees(*bytes) && wanted(block))
        };
        let idle: Vec<_> = self.regions.extract_if(.., goes).collect();
        for &(start, _) in &idle {
            self.remove_free(start);
        }
        idle
    }

    /// Starts a period of watching for the free bytes that nothing uses during it.
    pub fn mark_stale(&mut self) {
        let large = self.free_from(MIN_CUT_BYTES).map(|(_, start)| start);
        for start in Vec::from_iter(large.chain(self.regions.keys().copied())) {
            if let Some(block) = self.blocks.get_mut(&start).filter(|block| block.free) {
                block.stale = block.bytes;
            }
        }
    }

    /// About how much [`Bfc::take_free_pages`] would find that is stale.
    pub fn stale_bytes(&self) -> u64 {
        self.free_from(MIN_CUT_BYTES).map(|(_, start)| self.blocks[&start].stale).sum()
    }

    /// Cuts the whole pages of free blocks out of their regions, the largest first, and returns
    /// those ranges. What lies on either side of one becomes a region. Regions start on pages.
    pub fn take_free_pages(&mut self, page: u64, only_stale: bool) -> Vec<(Address, u64)> {
        let mut cuts = Vec::new();
        for (bytes, start) in Vec::from_iter(self.free_from(MIN_CUT_BYTES)).into_iter().rev() {
            let (end, (region, region_bytes)) = (start + bytes, self.region_of(start));
            let from = match self.blocks[&start].stale {
                stale if only_stale && stale < bytes => {
                    (end - stale).next_multiple_of(HUGE_PAGE_BYTES.max(page))
                }
                _ => start.next_multiple_of(page),
            };
            let to = if end == region + region_bytes { end } else { end / page * page };
            let doublings = (self.regions.len() / REGIONS_PER_DOUBLING).min(32);
            if to.saturating_sub(from) >= MIN_CUT_BYTES << doublings {
                self.cut(start, from..to);
                cuts.push((from, to - from));
            }
        }
        cuts
    }

    /// Forgets `range`, which lies in the free block at `start`.
    fn cut(&mut self, start: Address, range: Range<Address>) {
        let (block, (region, region_bytes)) = (self.remove_free(start), self.region_of(start));
        let (end, region_end) = (start + block.bytes, region + region_bytes);
        self.regions.remove(&region);
        if range.start > region {
            self.regions.insert(region, range.start - region);
        }
        if range.start > start {
            self.insert_free(start, Block::free(range.start - start, block.starts_region));
        }
        if range.end < region_end {
            self.regions.insert(range.end, region_end - range.end);
            match self.blocks.get_mut(&range.end) {
                Some(next) => next.starts_region = true,
                None => self.insert_free(range.end, Block::free(end - range.end, true)),
            }
        }
    }

    /// Whether a region has any of these addresses.
    pub fn overlaps(&self, span: &Range<Address>) -> bool {
        let last = self.regions.range(..span.end).next_back();
        last.is_some_and(|(start, bytes)| start + bytes > span.start)
    }

    /// For each region, the spans that tile it.
    pub fn spans(&self) -> impl Iterator<Item = Vec<Span>> {
        self.regions.iter().map(|(&start, &bytes)| {
            let mut spans: Vec<Span> = Vec::new();
            for (_, &Block { bytes, free, .. }) in self.blocks.range(start..start + bytes) {
                match spans.last_mut().filter(|last| !free && last.blocks > 0) {
                    Some(last) => {
                        *last = Span { bytes: last.bytes + bytes, blocks: last.blocks + 1 }
                    }
                    None => spans.push(Span { bytes, blocks: usize::from(!free) }),
                }
            }
            spans
        })
    }

    pub fn has_idle_region_below(&self, size: u64) -> bool {
        self.regions.iter().any(|(start, &bytes)| bytes < size && self.blocks[start].frees(bytes))
    }

    pub fn region_bytes(&self) -> u64 {
        self.regions.values().sum()
    }

    pub fn largest_free_block(&self) -> u64 {
        self.bins.iter().rev().find_map(|bin| bin.last()).map_or(0, |&(bytes, _)| bytes)
    }

    /// The size and the start of each free block of at least `bytes`, the smallest first.
    fn free_from(&self, bytes: u64) -> impl Iterator<Item = (u64, Address)> {
        let bins = self.bins[bytes.ilog2() as usize..].iter();
        bins.flat_map(move |bin| bin.range((bytes, 0)..)).copied()
    }

    /// The start and the size of a block's region.
    fn region_of(&self, block: Address) -> (Address, u64) {
        let (&start, &bytes) = self.regions.range(..=block).next_back().expect("it has a region");
        (start, bytes)
    }

    /// Marks the first `used` bytes of a block as used, and frees the rest.
    fn take(&mut self, start: Address, block: Block, used: u64) {
        self.blocks.insert(start, Block { bytes: used, free: false, stale: 0, ..block });
        if let rest @ 1.. = block.bytes - used {
            let stale = block.stale.min(rest);
            self.insert_free(start + used, Block { stale, ..Block::free(rest, false) });
        }
    }

    fn insert_free(&mut self, start: Address, block: Block) {
        self.blocks.insert(start, block);
        self.bins[block.bytes.ilog2() as usize].insert((block.bytes, start));
    }

    fn remove_free(&mut self, start: Address) -> Block {
        let block = self.blocks.remove(&start).expect("a free block is in the map");
        self.bins[block.bytes.ilog2() as usize].remove(&(block.bytes, start));
        block
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REGION: u64 = 64;

    /// The maximal free runs of a map with one flag for each byte, as (size, start).
    fn free_runs(used: &[bool]) -> Vec<(u64, Address)> {
        let mut runs: Vec<(u64, Address)> = Vec::new();
        for at in (0..used.len() as u64).filter(|&at| !used[at as usize]) {
            match runs.last_mut() {
                Some((bytes, start)) if *start + *bytes == at && at % REGION != 0 => *bytes += 1,
                _ => runs.push((1, at)),
            }
        }
        runs
    }

    #[test]
    fn agrees_with_a_byte_map_over_regions_that_touch() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut bfc, mut used, mut live) = (Bfc::default(), Vec::new(), Vec::new());
            for _ in 0..400 {
                if !live.is_empty() && random.bool() {
                    let (start, bytes): (u64, u64) = live.swap_remove(random.usize(..live.len()));
                    bfc.free(start);
                    used[start as usize..][..bytes as usize].fill(false);
                } else {
                    let bytes = random.u64(1..=40);
                    let best = free_runs(&used).into_iter().filter(|run| run.0 >= bytes).min();
                    assert_eq!(bfc.allocate(bytes), best.map(|run| run.1), "seed {seed}");
                    let start = best.map_or(used.len() as u64, |run| run.1);
                    if best.is_none() {
                        bfc.add_region(start, REGION, bytes);
                        used.extend([false; REGION as usize]);
                    }
                    used[start as usize..][..bytes as usize].fill(true);
                    live.push((start, bytes));
                }
                let largest = free_runs(&used).into_iter().max().map_or(0, |run| run.0);
                assert_eq!(bfc.largest_free_block(), largest, "seed {seed}");
            }
            let idle = free_runs(&used).into_iter().filter(|run| run.0 == REGION);
            let idle: Vec<_> = idle.map(|(bytes, start)| (start, bytes)).collect();
            assert_eq!(bfc.take_idle_regions(), idle, "seed {seed}");
            assert!(bfc.largest_free_block() < REGION);
        }
    }
}
