//! Scratch memory: the temporaries of kernels and routines.
//!
//! Page faults on fresh memory can cost a factorisation half as much again as its arithmetic, so no
//! launch should start from fresh pages. A [`Scratch`] therefore comes from a cache of blocks that
//! each thread keeps, and returns there when it is dropped. [`Scratch::trim_caches`] frees the large
//! blocks that fall idle. A device may lend memory instead, where the size follows a tensor's and is
//! known beforehand, so that its allocator accounts for it.
//!
//! The memory starts on a cache line and is always initialised, though with leftovers. Failing to
//! get it is an error, never an abort.

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use parking_lot::Mutex;

use crate::error::shortage;
use crate::view::CACHE_LINE;
use crate::{Result, pages};

/// The most that a thread keeps in large blocks. Derived: it holds the largest block of a CPU GEMM,
/// or the matrices of an `f64` SVD of 256 rows.
const MAX_CACHED_BYTES: usize = 8 << 20;

/// Bounds the search for a block. Guessed.
const MAX_CACHED_BLOCKS: usize = 32;

/// Smaller blocks are cached apart and never trimmed, as a batch of tiny matrices would feel the
/// lock that trimming needs. Guessed.
const MIN_LARGE_BYTES: usize = 32 << 10;

/// From this size a block is mapped, so that pages cost nothing until they are touched. Guessed.
const MIN_MAPPED_BYTES: usize = 1 << 20;

/// Below this, the amount is not worth a call to a device's allocator. Guessed.
const MIN_LENT_BYTES: usize = 64 << 10;

struct Block {
    start: NonNull<u8>,
    bytes: usize,
    is_mapped: bool,
    /// Whether it has stayed in its cache since the last trim.
    is_stale: bool,
}

// SAFETY: it owns its memory.
unsafe impl Send for Block {}

impl Block {
    fn zeroed(bytes: usize, is_mapped: bool) -> Result<Self> {
        let start = if is_mapped {
            pages::map(bytes)
        } else {
            // SAFETY: the size is not 0.
            layout(bytes).and_then(|layout| NonNull::new(unsafe { alloc::alloc_zeroed(layout) }))
        };
        let start = start.ok_or_else(|| shortage::<u8>(bytes))?;
        Ok(Self { start, bytes, is_mapped, is_stale: false })
    }
}

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.max(1), CACHE_LINE).ok()
}

impl Drop for Block {
    fn drop(&mut self) {
        let start = self.start.as_ptr();
        // SAFETY: the block owns its memory, which was allocated in this way and with this size.
        unsafe {
            match self.is_mapped {
                true => pages::unmap(start, self.bytes),
                false => alloc::dealloc(start, layout(self.bytes).expect("it was allocated")),
            }
        }
    }
}

struct Cache {
    /// The least recently used first.
    blocks: Vec<Block>,
    bytes: usize,
}

thread_local! {
    static SMALL: RefCell<Cache> = const { RefCell::new(Cache::EMPTY) };
    static LARGE: Arc<Mutex<Cache>> = {
        let (cache, mut all) = (Arc::new(Mutex::new(Cache::EMPTY)), LARGE_CACHES.lock());
        all.retain(|cache| cache.strong_count() > 0);
        all.push(Arc::downgrade(&cache));
        cache
    };
}

/// Those of all threads. A thread that sleeps, such as one of the VM's, cannot trim its own.
static LARGE_CACHES: Mutex<Vec<Weak<Mutex<Cache>>>> = Mutex::new(Vec::new());

impl Cache {
    const EMPTY: Self = Self { blocks: Vec::new(), bytes: 0 };

    /// Uses the thread's cache for blocks of this size. A thread that is ending has none.
    #[inline]
    fn with<T>(bytes: usize, body: impl FnOnce(&mut Self) -> T) -> Option<T> {
        match bytes < MIN_LARGE_BYTES {
            true => SMALL.try_with(|cache| body(&mut cache.borrow_mut())).ok(),
            false => LARGE.try_with(|cache| body(&mut cache.lock())).ok(),
        }
    }

    /// Takes out every block, or those that have not been used since the call before.
    fn take_idle(&mut self, only_stale: bool) -> Vec<Block> {
        let goes = |block: &mut Block| std::mem::replace(&mut block.is_stale, true) || !only_stale;
        let idle: Vec<_> = self.blocks.extract_if(.., goes).collect();
        self.bytes -= idle.iter().map(|block| block.bytes).sum::<usize>();
        idle
    }

    /// The most recently used block that fits, and wastes no more than half of itself.
    #[inline]
    fn take(&mut self, bytes: usize) -> Option<Block> {
        let fits = |block: &Block| (bytes..=bytes.saturating_mul(2)).contains(&block.bytes);
        Some(self.remove(self.blocks.iter().rposition(fits)?))
    }

    #[inline]
    fn remove(&mut self, at: usize) -> Block {
        self.bytes -= self.blocks[at].bytes;
        // `Vec::remove` calls `memmove` even for the last, which a batch of tiny matrices would feel.
        if at + 1 == self.blocks.len() {
            self.blocks.swap_remove(at)
        } else {
            self.blocks.remove(at)
        }
    }

    fn put(&mut self, mut block: Block) {
        block.is_stale = false;
        let Some(limit) = MAX_CACHED_BYTES.checked_sub(block.bytes) else { return };
        while self.bytes > limit {
            self.remove(0);
        }
        // Many small blocks must not push out a large one, which costs far more to replace.
        if self.blocks.len() == MAX_CACHED_BLOCKS {
            let smallest = (0..MAX_CACHED_BLOCKS).min_by_key(|&at| self.blocks[at].bytes);
            self.remove(smallest.expect("the cache is full"));
        }
        self.bytes += block.bytes;
        self.blocks.push(block);
    }
}

/// A temporary buffer, which is its own or is lent for `'a`.
pub struct Scratch<'a> {
    start: NonNull<u8>,
    /// Those in use, of `capacity`.
    bytes: usize,
    capacity: usize,
    block: Option<Block>,
    is_poisoned: bool,
    lent: PhantomData<&'a mut [u8]>,
}

// SAFETY: it has its memory to itself, as a `&mut [u8]` does.
unsafe impl Send for Scratch<'_> {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Scratch<'_> {}

impl<'a> Scratch<'a> {
    /// `length` elements that hold leftovers.
    pub fn new<T: Pod>(length: usize) -> Result<Self> {
        Self::cached_or_fresh(length.saturating_mul(size_of::<T>()), false)
    }

    pub fn zeros<T: Pod>(length: usize) -> Result<Self> {
        Self::cached_or_fresh(length.saturating_mul(size_of::<T>()), true)
    }

    /// Frees the large blocks that all threads have cached: if `only_stale`, only those that have not
    /// been used since the call before.
    pub fn trim_caches(only_stale: bool) {
        let caches: Vec<_> = LARGE_CACHES.lock().iter().filter_map(Weak::upgrade).collect();
        for cache in caches {
            // The blocks are freed with the lock released.
            let idle = cache.lock().take_idle(only_stale);
            drop(idle);
        }
    }

    #[inline]
    fn cached_or_fresh(bytes: usize, clears: bool) -> Result<Self> {
        let Some(block) = Cache::with(bytes, |cache| cache.take(bytes)).flatten() else {
            return Ok(Self::owning(Block::zeroed(bytes, bytes >= MIN_MAPPED_BYTES)?, bytes));
        };
        let mut scratch = Self::owning(block, bytes);
        if clears {
            scratch.elements_mut().fill(0u8);
        }
        Ok(scratch)
    }

    /// For stress tests: bytes that all hold `poison`. They come from the heap with exactly their
    /// size and are not cached, so that a memory checker sees their edges.
    pub fn poisoned(bytes: usize, poison: u8) -> Result<Self> {
        let mut scratch = Self::owning(Block::zeroed(bytes, false)?, bytes);
        scratch.is_poisoned = true;
        scratch.elements_mut().fill(poison);
        Ok(scratch)
    }

    #[inline]
    fn owning(block: Block, bytes: usize) -> Self {
        let (start, capacity) = (block.start, block.bytes);
        Self { start, bytes, capacity, block: Some(block), is_poisoned: false, lent: PhantomData }
    }

    /// Memory that does not start on a cache line goes unused.
    fn lent(memory: &'a mut [u8]) -> Self {
        let memory = match memory.as_ptr().addr().is_multiple_of(CACHE_LINE) {
            true => memory,
            false => cast_slice_mut::<crate::vector::CacheLine, u8>(&mut []),
        };
        let (capacity, start) = (memory.len(), NonNull::from(memory).cast());
        Self { start, bytes: 0, capacity, block: None, is_poisoned: false, lent: PhantomData }
    }

    /// Makes it `length` elements that hold leftovers, in the same memory if that is large enough.
    pub fn resize<T: Pod>(&mut self, length: usize) -> Result<&mut [T]> {
        match length.checked_mul(size_of::<T>()) {
            Some(bytes) if bytes <= self.capacity => self.bytes = bytes,
            _ => {
                // The old memory goes first, so that the two are never held together.
                *self = Self::lent(&mut []);
                *self = Self::new::<T>(length)?;
            }
        }
        Ok(self.elements_mut())
    }

    #[inline]
    pub fn elements<T: Pod>(&self) -> &[T] {
        // SAFETY: the bytes are initialised, and within the memory that this value owns or borrows.
        cast_slice(unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.bytes) })
    }

    #[inline]
    pub fn elements_mut<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as above, and nothing else reaches them.
        cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.bytes) })
    }
}

impl Drop for Scratch<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(block) = self.block.take().filter(|_| !self.is_poisoned) {
            Cache::with(block.bytes, |cache| cache.put(block));
        }
    }
}

/// The scratch memory of a run: `bytes` for each of `threads`.
#[derive(Clone, Copy, Default)]
pub struct ScratchSize {
    pub threads: usize,
    pub bytes: usize,
}

impl ScratchSize {
    /// Each thread's share has cache lines of its own, even where those are 256 bytes.
    fn share(self) -> usize {
        self.bytes.max(1).next_multiple_of(256)
    }

    /// The bytes that a device should lend, which are none for a small run.
    pub fn worth_lending(self) -> usize {
        if self.bytes < MIN_LENT_BYTES { 0 } else { self.share().saturating_mul(self.threads) }
    }

    /// A function that gives each thread its share of `lent`, or an empty one once that runs out.
    pub fn divide<'a>(self, lent: &'a mut [u8]) -> impl Fn() -> Scratch<'a> + Sync {
        let shares = Mutex::new(lent.chunks_exact_mut(self.share()));
        move || Scratch::lent(shares.lock().next().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::vector::CacheLine;

    /// Held by the tests that look at a cache, since a trim reaches those of all threads.
    static ALONE: Mutex<()> = Mutex::new(());

    /// The sizes of the thread's large blocks, and then of its small ones.
    fn cached() -> Vec<usize> {
        let sizes = |cache: &mut Cache| Vec::from_iter(cache.blocks.iter().map(|it| it.bytes));
        [MIN_LARGE_BYTES, 0]
            .into_iter()
            .flat_map(|kind| Cache::with(kind, sizes).unwrap())
            .collect()
    }

    #[test]
    fn another_thread_frees_the_large_blocks_that_stay_idle() {
        let _alone = ALONE.lock();
        let trim = |only_stale| std::thread::spawn(move || Scratch::trim_caches(only_stale)).join();
        drop(Scratch::new::<u8>(4 * MIN_MAPPED_BYTES).unwrap());
        for _ in 0..2 {
            drop(Scratch::new::<u8>(MIN_MAPPED_BYTES).unwrap());
            trim(true).unwrap();
        }
        assert_eq!(cached(), [MIN_MAPPED_BYTES]);
        drop(Scratch::new::<u8>(MIN_MAPPED_BYTES).unwrap());
        trim(false).unwrap();
        assert_eq!(cached(), []);
    }

    #[test]
    fn a_thread_keeps_a_modest_amount_and_clears_what_it_reuses() {
        let (_alone, half) = (ALONE.lock(), MAX_CACHED_BYTES / 2);
        for bytes in [half, half - 64, half + 64, MAX_CACHED_BYTES + 1, 192] {
            let mut scratch = Scratch::zeros::<u8>(bytes).unwrap();
            assert!(scratch.elements::<u8>().iter().all(|&byte| byte == 0));
            scratch.elements_mut().fill(u8::MAX);
        }
        assert_eq!(cached(), [half + 64, 192]);
        drop(Scratch::new::<u8>(MAX_CACHED_BYTES).unwrap());
        assert_eq!(cached(), [MAX_CACHED_BYTES, 192]);
    }

    #[test]
    fn small_blocks_do_not_push_out_a_large_one() {
        let _alone = ALONE.lock();
        drop(Scratch::new::<u8>(MIN_MAPPED_BYTES).unwrap());
        let small = |extra| Scratch::new::<u8>(MIN_LARGE_BYTES + extra);
        drop(Vec::from_iter((0..2 * MAX_CACHED_BLOCKS).map(small)));
        assert_eq!((cached().len(), cached()[0]), (MAX_CACHED_BLOCKS, MIN_MAPPED_BYTES));
    }

    #[test]
    fn lent_memory_is_used_as_far_as_it_goes() {
        let mut lent = [CacheLine::ZERO; 4];
        let start = lent.as_ptr().cast::<u8>();
        let share = ScratchSize { threads: 2, bytes: 256 }.divide(cast_slice_mut(&mut lent));
        let (mut first, mut second) = (share(), share());
        assert_eq!(first.resize::<u8>(256).unwrap().as_ptr(), start);
        assert_ne!(first.resize::<u8>(257).unwrap().as_ptr(), start);
        assert_eq!(second.resize::<CacheLine>(0).unwrap().len(), 0);
        assert_eq!(second.resize::<CacheLine>(3).unwrap().len(), 3);
    }

    #[test]
    fn a_lack_of_memory_is_an_error() {
        for length in [1 << 57, usize::MAX] {
            assert!(matches!(Scratch::new::<u64>(length), Err(Error::OutOfMemory { .. })));
        }
    }
}
