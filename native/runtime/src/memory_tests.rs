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
const PAGE: u64 = 4096;

#[derive(Default)]
struct Books {
    regions: BTreeMap<Address, u64>,
    next: Address,
    broken: bool,
}

/// As a host it grants anything, as a system that overcommits does, and takes back single pages.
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
        books.next += bytes.next_multiple_of(PAGE);
        Ok(fits.then_some(start).inspect(|&start| _ = books.regions.insert(start, bytes)))
    }
    fn page_bytes(&self) -> Option<u64> {
        self.host.then_some(PAGE)
    }
    unsafe fn release(&self, from: Address, bytes: u64) {
        let regions = &mut self.books.lock().regions;
        let (&start, &whole) = regions.range(..=from).next_back().unwrap();
        let (to, end) = (from + bytes, start + whole);
        assert!(from.is_multiple_of(PAGE) && (to == end || to < end && to.is_multiple_of(PAGE)));
        assert!(self.host || bytes == whole);
        regions.remove(&start);
        regions.extend([(start, from - start), (to, end - to)].into_iter().filter(|it| it.1 > 0));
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
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (ledger, memory) = open(random.bool());
        let mut size = || {
            let most = 1 << random.u32(8..=28);
            random.u64(1..=most)
        };
        let sizes: Vec<_> = (0..8).map(|_| [size(), size()]).collect();
        let round = |_| {
            for pair in &sizes {
                let blocks = pair.map(|bytes| memory.allocate(bytes).unwrap());
                blocks.into_iter().for_each(|block| memory.free(block));
            }
            memory.release_stale_regions();
            ledger.books.lock().next
        };
        let taken: Vec<_> = (0..12).map(round).collect();
        assert_eq!(taken[7], taken[11], "seed {seed}");
    }
}

/// Fills most of the device with blocks of `bytes`, and frees all but each `step`th. Gives those.
fn thin_out(memory: &Memory, bytes: u64, step: usize) -> Vec<Block> {
    let count = (700 * MIB / bytes).min(20_000);
    let blocks: Vec<_> = (0..count).map(|_| memory.allocate(bytes).unwrap()).collect();
    let (kept, dead): (Vec<_>, _) = blocks.into_iter().enumerate().partition(|it| it.0 % step == 0);
    dead.into_iter().for_each(|(_, block)| memory.free(block));
    kept.into_iter().map(|it| it.1).collect()
}

#[test]
fn survivors_pin_only_their_pages_on_a_host_and_small_regions_on_a_card() {
    for host in [false, true] {
        for bytes in [4000, 100_000, 1_000_000, 2_000_000, 5_000_000, 20_000_000] {
            let (ledger, memory) = open(host);
            let mut kept = thin_out(&memory, bytes, 60);
            (0..2).for_each(|_| memory.release_stale_regions());
            survey(&ledger, &mut kept);
            let each = match (host, bytes <= MIB) {
                (true, _) => bytes + (128 << 10),
                (false, true) => 2 * MIB,
                (false, false) => (bytes + 2 * MIB).max(16 * MIB),
            };
            assert!(ledger.reserved() <= kept.len() as u64 * each, "{bytes} on a host: {host}");
        }
    }
}

#[test]
fn a_survivor_does_not_pin_the_region_of_a_far_larger_block() {
    for host in [false, true] {
        for (dead, kept) in [(900 * MIB, 70 * MIB), (60 * MIB, 2 * MIB)] {
            let (ledger, memory) = open(host);
            memory.free(memory.allocate(dead).unwrap());
            memory.allocate(kept).unwrap();
            (0..2).for_each(|_| memory.release_stale_regions());
            assert_eq!(ledger.reserved(), if host { kept } else { kept.max(8 * MIB) });
        }
    }
}

#[test]
fn a_loop_keeps_the_pages_that_it_uses_and_no_others() {
    let (ledger, memory) = open(true);
    memory.free(memory.allocate(900 * MIB).unwrap());
    for _ in 0..5 {
        memory.release_stale_regions();
        memory.free(memory.allocate(99 * MIB).unwrap());
    }
    assert_eq!((ledger.reserved(), ledger.books.lock().next), (100 * MIB, 900 * MIB));
}

#[test]
fn a_full_host_gives_up_the_pages_between_survivors_at_once() {
    let (ledger, memory) = open(true);
    let mut live = thin_out(&memory, 2_000_000, 10);
    live.push(memory.allocate(900 * MIB).unwrap());
    survey(&ledger, &mut live);
}

#[test]
fn very_many_survivors_do_not_use_up_the_mappings() {
    let mut pool = crate::bfc::Bfc::default();
    let (pairs, bytes) = (100_000, 256 << 10);
    pool.add_region(0, 2 * pairs * bytes, 0);
    let blocks: Vec<_> = (0..2 * pairs).map(|_| pool.allocate(bytes).unwrap()).collect();
    blocks.into_iter().step_by(2).for_each(|block| pool.free(block));
    assert!((1000..4000).contains(&pool.take_free_pages(PAGE, false).len()));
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
