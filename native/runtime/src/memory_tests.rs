//! The allocator against a model: a device that only keeps books, and a list of live blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rexla_ir::Kernel;
use rexla_ir::routine::Call;

use crate::memory::Memory;
use crate::pools::Block;
use crate::{ALIGNMENT, Address, CodeCache, Device, Error, MemoryInfo, Program, Result, Target};

const MIB: u64 = 1 << 20;
const TOTAL: u64 = 1024 * MIB;

#[derive(Default)]
struct Books {
    regions: BTreeMap<Address, u64>,
    next: Address,
    broken: bool,
}

/// As a host it grants anything, as a system that overcommits does.
#[derive(Default)]
pub(crate) struct Ledger {
    books: Mutex<Books>,
    host: bool,
}

impl Ledger {
    fn reserved(&self) -> u64 {
        self.books.lock().regions.values().sum()
    }
}

fn unused<T>() -> Result<T> {
    Err(Error::Device("the allocator has no use for this".into()))
}

impl Device for Ledger {
    fn target(&self) -> Target {
        Target::CPU
    }
    fn is_host(&self) -> bool {
        self.host
    }
    fn memory_info(&self) -> Option<MemoryInfo> {
        Some(MemoryInfo { total: TOTAL, free: TOTAL - self.reserved() })
    }
    fn reserve(&self, bytes: u64) -> Result<Option<Address>> {
        let fits = self.host || self.reserved() + bytes <= TOTAL;
        let mut books = self.books.lock();
        if books.broken {
            return Err(Error::Device("broken".into()));
        }
        let start = books.next;
        books.next += bytes;
        Ok(fits.then_some(start).inspect(|&start| _ = books.regions.insert(start, bytes)))
    }
    unsafe fn release(&self, region: Address, bytes: u64) {
        assert_eq!(self.books.lock().regions.remove(&region), Some(bytes));
    }
    unsafe fn write(&self, _: Address, _: &[u8]) -> Result<()> {
        unused()
    }
    unsafe fn read(&self, _: Address, _: &mut [u8]) -> Result<()> {
        unused()
    }
    unsafe fn copy(&self, _: Address, _: Address, _: u64) -> Result<()> {
        unused()
    }
    fn synchronize(&self) -> Result<()> {
        unused()
    }
    fn load(&self, _: &[Arc<Kernel>], _: &CodeCache) -> Result<Vec<Box<dyn Program>>> {
        unused()
    }
    fn load_routine(&self, _: &Call, _: &CodeCache) -> Result<Box<dyn Program>> {
        unused()
    }
}

pub(crate) fn open(host: bool) -> (Arc<Ledger>, Memory) {
    let ledger = Arc::new(Ledger { host, ..Ledger::default() });
    (ledger.clone(), Memory::new(ledger))
}

fn size(block: &Block) -> u64 {
    block.bytes.next_multiple_of(ALIGNMENT)
}

/// Checks that the blocks lie apart and inside regions. Gives the largest gap and the idle regions.
fn survey(ledger: &Ledger, live: &mut [Block]) -> (u64, usize) {
    live.sort_by_key(|block| block.address);
    let mut blocks = live.iter().peekable();
    let (mut largest, mut idle) = (0, 0);
    for (&start, &bytes) in &ledger.books.lock().regions {
        let mut at = start;
        while let Some(block) = blocks.next_if(|block| block.address < start + bytes) {
            assert!(block.address >= at && block.address.is_multiple_of(ALIGNMENT));
            largest = largest.max(block.address - at);
            at = block.address + size(block);
        }
        assert!(at <= start + bytes);
        largest = largest.max(start + bytes - at);
        idle += usize::from(at == start);
    }
    assert!(blocks.next().is_none());
    (largest, idle)
}

fn play(seed: u64) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    let (ledger, memory) = open(random.bool());
    let kept = usize::from(seed % 4 == 1);
    let mut limit = TOTAL;
    if seed % 2 == 1 {
        limit = random.u64(1..=512) * MIB;
        memory.grant(limit, kept == 1).unwrap();
    }
    let (mut live, mut peak, mut refusals) = (Vec::<Block>::new(), 0, 0);
    for _ in 0..300 {
        ledger.books.lock().broken = random.u8(..20) == 0;
        match random.u8(..20) {
            0 => {
                (0..2).for_each(|_| memory.release_stale_regions());
                assert!(survey(&ledger, &mut live).1 <= kept);
            }
            1 => {
                memory.reset_peak();
                peak = 0;
            }
            2..=8 if !live.is_empty() => memory.free(live.swap_remove(random.usize(..live.len()))),
            _ => {
                let most = 1 << random.u32(8..=30);
                let bytes = random.u64(1..=most);
                match memory.allocate(bytes) {
                    Ok(block) => live.push(block),
                    Err(Error::OutOfMemory {
                        requested, in_use, free, largest_free_block, ..
                    }) => {
                        let (gap, idle) = survey(&ledger, &mut live);
                        assert_eq!((requested, free), (bytes, limit - in_use));
                        assert_eq!(largest_free_block, gap.max(limit - ledger.reserved()));
                        assert!(largest_free_block < bytes && idle <= kept);
                        refusals += 1;
                    }
                    Err(_) => assert!(ledger.books.lock().broken),
                }
            }
        }
        let in_use = live.iter().map(size).sum();
        peak = peak.max(in_use);
        // Looking merges the spares, so they are given time to be used.
        if random.u8(..4) > 0 {
            survey(&ledger, &mut live);
            continue;
        }
        let found = memory.statistics();
        let spans: Vec<_> = memory.regions().into_iter().flat_map(|region| region.1).collect();
        let used = spans.iter().filter(|span| span.blocks > 0);
        assert_eq!(used.clone().map(|span| span.bytes).sum::<u64>(), in_use);
        assert_eq!(used.map(|span| span.blocks).sum::<usize>(), live.len());
        assert_eq!(spans.iter().map(|span| span.bytes).sum::<u64>(), found.reserved);
        assert_eq!((found.in_use, found.peak_in_use), (in_use, peak));
        assert_eq!(found.largest_free_block, survey(&ledger, &mut live).0);
        assert!(found.reserved == ledger.reserved() && found.reserved <= limit);
    }
    live.into_iter().for_each(|block| memory.free(block));
    drop(memory);
    assert_eq!(ledger.reserved(), 0);
    refusals
}

#[test]
fn agrees_with_the_model_and_refuses_only_what_cannot_fit() {
    let played =
        |seed| std::panic::catch_unwind(|| play(seed)).unwrap_or_else(|_| panic!("seed {seed}"));
    assert!((0..100).map(played).sum::<usize>() > 100);
}

#[test]
fn a_region_goes_back_only_after_a_whole_period_of_idleness() {
    let (ledger, memory) = open(false);
    for _ in 0..3 {
        memory.free(memory.allocate(MIB).unwrap());
        memory.release_stale_regions();
        assert_eq!(ledger.reserved(), 2 * MIB);
    }
    memory.release_stale_regions();
    assert_eq!(ledger.reserved(), 0);
}

#[test]
fn a_small_block_does_not_pin_a_large_region() {
    let (ledger, memory) = open(false);
    memory.free(memory.allocate(512 * MIB).unwrap());
    memory.allocate(4).unwrap();
    memory.release_idle_regions();
    assert_eq!(ledger.reserved(), 2 * MIB);
}

#[test]
fn a_steady_mix_of_sizes_stops_calling_the_device() {
    let (ledger, memory) = open(false);
    let round = || {
        for bytes in [100, 3 * MIB, 200 * MIB, 40 * MIB, 70 * MIB] {
            memory.free(memory.allocate(bytes).unwrap());
        }
        memory.release_stale_regions();
        ledger.books.lock().next
    };
    assert_eq!(round(), round());
}

#[test]
fn an_arena_keeps_its_address_while_other_blocks_come_and_go() {
    for preallocate in [false, true] {
        let (_, memory) = open(false);
        memory.grant(64 * MIB, preallocate).unwrap();
        let first = memory.allocate_arena(5000, true).unwrap();
        memory.free(first);
        for bytes in [1, 5000, 3 * MIB] {
            memory.allocate(bytes).unwrap();
            let again = memory.allocate_arena(5000, false).unwrap();
            assert_eq!(again.address, first.address);
            memory.free(again);
        }
    }
}

#[test]
fn spare_blocks_are_used_again_and_merge_before_memory_is_refused() {
    let (ledger, memory) = open(false);
    memory.grant(2 * MIB, false).unwrap();
    let blocks: Vec<_> = (0..512).map(|_| memory.allocate(4096).unwrap()).collect();
    blocks.iter().for_each(|&block| memory.free(block));
    let again = memory.allocate(4000).unwrap();
    assert_eq!(again.address, blocks[511].address);
    memory.free(again);
    memory.allocate(2 * MIB).unwrap();
    assert_eq!(ledger.reserved(), 2 * MIB);
}
