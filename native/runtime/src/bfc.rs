//! Best fit with coalescing: the bookkeeping of blocks inside regions. It touches no memory.
//!
//! The blocks of a region tile it exactly, and no two free blocks of one region are adjacent. Free
//! blocks sit in bins by their size's power of two, each bin ordered by size and then address.

use std::collections::{BTreeMap, BTreeSet};

use crate::Address;

#[derive(Clone, Copy)]
struct Block {
    bytes: u64,
    /// The start of the block's region. Regions may touch, but their blocks never merge.
    region: Address,
    free: bool,
    /// Set on a free block by [`Bfc::take_stale_regions`], and lost when any part of it is used.
    stale: bool,
}

impl Block {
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
            0 => self.insert_free(start, bytes, start),
            _ => self.take(start, bytes, start, used),
        }
    }

    /// Takes the start of the smallest free block that holds `bytes`, which is not 0.
    pub fn allocate(&mut self, bytes: u64) -> Option<Address> {
        if self.regions.is_empty() {
            return None;
        }
        let bins = &self.bins[bytes.ilog2() as usize..];
        let &(_, start) = bins.iter().find_map(|bin| bin.range((bytes, 0)..).next())?;
        let block = self.remove_free(start);
        self.take(start, block.bytes, block.region, bytes);
        Some(start)
    }

    /// Takes the end of the largest free block, which [`Bfc::allocate`] is the last to reach.
    pub fn allocate_last(&mut self, bytes: u64) -> Option<Address> {
        let &(free, start) = self.bins.iter().rev().find_map(|bin| bin.last())?;
        let before = free.checked_sub(bytes)?;
        let region = self.remove_free(start).region;
        if before > 0 {
            self.insert_free(start, before, region);
        }
        self.take(start + before, bytes, region, bytes);
        Some(start + before)
    }

    /// Frees the block at `start`, and merges it with its free neighbours.
    pub fn free(&mut self, mut start: Address) {
        let Some(Block { mut bytes, region, .. }) = self.blocks.remove(&start) else { return };
        let joins = |block: &Block| block.free && block.region == region;
        if self.blocks.get(&(start + bytes)).is_some_and(joins) {
            bytes += self.remove_free(start + bytes).bytes;
        }
        if let Some((&before, block)) = self.blocks.range(..start).next_back()
            && joins(block)
        {
            bytes += self.remove_free(before).bytes;
            start = before;
        }
        self.insert_free(start, bytes, region);
    }

    /// Forgets the regions that have no block in use, and returns them with their sizes.
    pub fn take_idle_regions(&mut self) -> Vec<(Address, u64)> {
        self.take_regions(|_| true)
    }

    /// As [`Bfc::take_idle_regions`], for those that have stayed idle since the call before.
    pub fn take_stale_regions(&mut self) -> Vec<(Address, u64)> {
        self.take_regions(|block| std::mem::replace(&mut block.stale, true))
    }

    fn take_regions(&mut self, wanted: impl Fn(&mut Block) -> bool) -> Vec<(Address, u64)> {
        let goes = |start: &Address, bytes: &mut u64| {
            self.blocks.get_mut(start).is_some_and(|block| block.frees(*bytes) && wanted(block))
        };
        let idle: Vec<_> = self.regions.extract_if(.., goes).collect();
        for &(start, _) in &idle {
            self.remove_free(start);
        }
        idle
    }

    /// Whether a region has any of these addresses.
    pub fn overlaps(&self, span: &std::ops::Range<Address>) -> bool {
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

    pub fn has_idle_region(&self) -> bool {
        self.regions.iter().any(|(start, &bytes)| self.blocks[start].frees(bytes))
    }

    pub fn region_bytes(&self) -> u64 {
        self.regions.values().sum()
    }

    pub fn largest_free_block(&self) -> u64 {
        self.bins.iter().rev().find_map(|bin| bin.last()).map_or(0, |&(bytes, _)| bytes)
    }

    /// Marks the first `used` bytes of a block as used, and frees the rest.
    fn take(&mut self, start: Address, bytes: u64, region: Address, used: u64) {
        self.blocks.insert(start, Block { bytes: used, region, free: false, stale: false });
        if bytes > used {
            self.insert_free(start + used, bytes - used, region);
        }
    }

    fn insert_free(&mut self, start: Address, bytes: u64, region: Address) {
        self.blocks.insert(start, Block { bytes, region, free: true, stale: false });
        self.bins[bytes.ilog2() as usize].insert((bytes, start));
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
