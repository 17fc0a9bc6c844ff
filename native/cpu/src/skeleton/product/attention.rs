//! Attention as two products with a running softmax between them, so that no score leaves the cache.
//!
//! A task is a block of one batch entry's queries. For each slice of the keys it takes hold of those
//! keys and their values, and passes the queries over them in bands. With few queries, as over a
//! cache of keys, both are read where they lie. Only the slicing of the keys affects rounding, and
//! it depends on the kernel alone.

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};

use super::fetch::{Tiler, Tiling, take_rows};
use super::left::{Left, LeftReader, Rows};
use super::right::{InPlace, Right, RightReader};
use super::{piece, pieces};
use crate::pool::Tasks;
use crate::scratch::Scratch;
use crate::simd::{BAND, CHUNK, Softmax, Weights};
use crate::skeleton::grid::{Grid, even_piece};
use crate::skeleton::{Config, Point};

/// The scores of a band: half of a small first cache.
const SCORES: usize = 192 * BAND;

/// The most queries in a task, which bounds the sums that wait between slices.
const TALLEST: usize = 22 * BAND;

pub(crate) struct Attention {
    axes: usize,
    batch: Grid,
    /// How many queries, keys, features of a key and features of a value there are.
    counts: [usize; 4],
    /// Queries in a task, and keys in a slice.
    height: usize,
    slice: usize,
    queries: Left,
    keys: Right,
    logits: Tiling,
    values: Right,
    epilogue: Tiling,
    softmax: Softmax,
}

impl Attention {
    pub fn new(kernel: &Kernel, config: Config) -> Self {
        let Config { level, threads, .. } = config;
        let rexla_schedule::Attention {
            score, logit, attend, operands: [query, key, value], ..
        } = rexla_schedule::Attention::new(kernel);
        let [batch, queries, keys, depth, features] =
            [Role::Outer, Role::Left, Role::Inner, Role::Depth, Role::Right]
                .map(|role| Grid::new(kernel, kernel.axes_with(role).iter(), &[]));
        let slice = even_piece(
            keys.count,
            config.sized((SCORES / queries.count.min(BAND)).min(1024)),
            4 * CHUNK,
        );
        // Each task packs all keys, so queries are cut only as far as the threads need.
        let wanted = if threads > 1 { (4 * threads).div_ceil(batch.count) } else { 1 };
        let tallest = queries.count.div_ceil(wanted).clamp(4 * BAND, TALLEST);
        // One band of grouped heads is shared out only among threads that would be idle.
        let height = match queries.count {
            ..=BAND => queries.count.div_ceil((threads / batch.count).max(1)),
            count => even_piece(count, config.sized(tallest), BAND),
        };
        let right = |value, grids, size: [usize; 2]| {
            InPlace::new(kernel, level, value, grids, [queries.count, size[0]])
                .map_or_else(|| Right::packed(kernel, level, value, grids, size), Right::InPlace)
        };
        let [over_keys, over_features] = [[&queries, &keys], [&queries, &features]];
        Self {
            axes: kernel.axes.len(),
            counts: [queries.count, keys.count, depth.count, features.count],
            height,
            queries: Left::new(kernel, config, query, [&queries, &depth], depth.count, false),
            keys: right(key, [&depth, &keys], [depth.count, slice]),
            logits: Tiling::after(kernel, config, (score, Some(logit)), over_keys, [BAND, slice]),
            values: right(value, [&keys, &features], [slice, features.count]),
            epilogue: Tiling::after(
                kernel,
                config,
                (attend, None),
                over_features,
                [BAND, features.count],
            ),
            softmax: Softmax::new(level),
            batch,
            slice,
        }
    }

    pub fn tasks(&self) -> usize {
        self.batch.count * self.counts[0].div_ceil(self.height)
    }

    /// # Safety
    /// As for [`crate::skeleton::Schedule::run`].
    pub unsafe fn run(
        &self,
        buffers: &[Address],
        tasks: Tasks,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let [query_count, key_count, depth, features] = self.counts;
        let (all_depth, all_features, bytes) = (0..depth, 0..features, size_of::<f32>());
        let scores =
            take_rows(scratch, BAND, self.slice.next_multiple_of(self.keys.unit()), bytes)?;
        let sums =
            take_rows(scratch, self.height, features.next_multiple_of(self.values.unit()), bytes)?;
        let state = scratch.take(self.height * size_of::<[f32; 2]>())?.cast::<[f32; 2]>();
        let mut queries = LeftReader::new(&self.queries, buffers, scratch)?;
        let mut keys = RightReader::new(&self.keys, buffers, scratch)?;
        let mut values = RightReader::new(&self.values, buffers, scratch)?;
        let mut logits = Tiler::new(&self.logits, buffers, scratch)?;
        let mut epilogue = Tiler::new(&self.epilogue, buffers, scratch)?;
        let point = &mut Point::from_elem(0, self.axes)[..];
        let down = query_count.div_ceil(self.height);
        for task in tasks {
            let (entry, rows) = (task / down, piece(task % down, self.height, query_count));
            self.batch.place(entry, point);
            for slice in pieces(0..key_count, self.slice) {
                // SAFETY: the queries are this task's, and the pieces are within the sizes that the
                // operands and the scratch memory were made for.
                unsafe {
                    keys.hold(entry, &all_depth, &slice, point);
                    values.hold(entry, &slice, &all_features, point);
                    for band in pieces(rows.clone(), BAND) {
                        let factors = (queries.read(&band, &all_depth, point), band.len());
                        keys.multiply(factors, scores, false, point);
                        logits.fill([&band, &slice], scores, point);
                        let weights = Weights {
                            logits: scores,
                            sums: sums.from(band.start - rows.start, 0),
                            state: state.add(band.start - rows.start),
                            rows: band.len(),
                            keys: slice.len(),
                            features,
                            headroom: key_count.ilog2() + 1,
                            is_first: slice.start == 0,
                        };
                        (self.softmax.weigh)(&weights);
                        let factors = (Rows::Strided(scores), band.len());
                        values.multiply(factors, weights.sums, !weights.is_first, point);
                        if slice.end == key_count {
                            (self.softmax.normalize)(&weights);
                            epilogue.finish([&band, &all_features], weights.sums, point);
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
