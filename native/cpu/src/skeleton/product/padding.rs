//! Finds attention's padding from the mask alone, by a [`PaddingRule`].
//!
//! A decoding step trims each slice of the keys to what is not padding, and reads nothing else. A band of a
//! prompt asks only whether its queries see any key, which lets it skip the padding before that key.

use std::ops::Range;

use rexla_host::{Level, vectorized};
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};
use rexla_schedule::{Attention, PaddingRule};

use super::tiling::{Block, Tiler, Tiling, fill};
use crate::arena::Arena;
use crate::simd::{BAND_ROWS, CHUNK, View};
use crate::skeleton::config::Config;
use crate::skeleton::grid::{Grid, pieces};

pub(super) struct Padding {
    pub rule: PaddingRule,
    level: Level,
    /// The logits of some rows by a slice of the keys.
    logits: Tiling,
    slice: usize,
}

impl Padding {
    /// `rows` are the queries, or those of their axes along which the mask varies.
    pub fn new(
        view: &Attention,
        config: Config,
        rule: PaddingRule,
        rows: &Grid,
        slice: usize,
    ) -> Self {
        let keys = Grid::new(view.kernel, view.kernel.axes_with(Role::Inner).iter(), &[]);
        let (values, size) = ((view.score, Some(view.logit)), [BAND_ROWS, slice]);
        let logits = Tiling::after(view.kernel, config, values, [rows, &keys], size);
        Self { rule, level: config.level, logits, slice }
    }
}

/// One thread's registers for a [`Padding`].
pub(super) struct Finder<'a> {
    pub padding: &'a Padding,
    tiler: Tiler<'a>,
    /// A band by a slice, which it overwrites.
    scores: View,
}

impl<'a> Finder<'a> {
    pub fn new(
        padding: &'a Padding,
        scores: View,
        buffers: &'a [Address],
        scratch: &mut Arena,
    ) -> Result<Self> {
        Ok(Self { padding, tiler: Tiler::new(&padding.logits, buffers, scratch)?, scores })
    }

    /// Sets `filled` to the parts of the slices that have to be read, for all queries of the batch entry at
    /// `point`. The parts keep their keys' places in a chunk, and so the order of every sum.
    ///
    /// # Safety
    /// The entry is in the domain, and there are no more rows than a band has.
    pub unsafe fn trim(&mut self, filled: &mut Vec<Range<usize>>, point: &mut [i64]) {
        let [rows, keys] = self.padding.logits.grids.each_ref().map(|grid| 0..grid.count);
        let length = self.padding.slice;
        filled.clear();
        // SAFETY: the caller's promise, and each part is within a slice.
        unsafe {
            filled
                .extend(pieces(keys.clone(), length).map(|it| self.unmasked([&rows, &it], point)));
            filled.retain(|part| !part.is_empty());
            let is_trimmed = filled.iter().map(Range::len).sum::<usize>() < keys.len();
            if is_trimmed && !self.each_sees_a_key(&rows, filled.iter().cloned(), point) {
                filled.clear();
                filled.extend(pieces(keys, length));
            }
        }
    }

    /// Whether each of `rows` sees a key in one of `parts`.
    ///
    /// # Safety
    /// The rows are within a band, each part is within a slice, and all are in the domain.
    pub unsafe fn each_sees_a_key(
        &mut self,
        rows: &Range<usize>,
        mut parts: impl Iterator<Item = Range<usize>>,
        point: &mut [i64],
    ) -> bool {
        let Padding { level, rule, .. } = *self.padding;
        let mut sees = [false; BAND_ROWS];
        parts.any(|part| {
            // SAFETY: the caller's promise.
            let logits = unsafe { self.logits([rows, &part], 0.0, point) };
            vectorized!(level, _ => for (sees, own) in sees.iter_mut().zip(logits) {
                *sees |= own.iter().fold(false, |any, &logit| any | (logit > rule.seen));
            });
            !sees[..rows.len()].contains(&false)
        })
    }

    /// The chunks of a block's keys from the first to the last that some row does not mask.
    unsafe fn unmasked(&mut self, block @ [_, slice]: Block, point: &mut [i64]) -> Range<usize> {
        let Padding { level, rule, .. } = *self.padding;
        let (mut first, mut end) = (usize::MAX, 0);
        for score in rule.extreme_scores() {
            // SAFETY: the caller's promise.
            let logits = unsafe { self.logits(block, score, point) };
            vectorized!(level, _ => for own in logits {
                let is_masked = |keys: &[f32]| keys.iter().fold(true, |all, &logit| all & (logit <= rule.fill));
                if is_masked(own) {
                    continue;
                }
                let (chunks, _) = own.as_chunks::<CHUNK>();
                let before = chunks.iter().take_while(|it| is_masked(*it)).count();
                let after = chunks.iter().rev().take_while(|it| is_masked(*it)).count();
                let rest = chunks.len() * CHUNK;
                first = first.min(before * CHUNK);
                end = end.max(if is_masked(&own[rest..]) { rest - after * CHUNK } else { own.len() });
            });
        }
        // A GEMV along the keys takes at least a chunk of them.
        slice.start + first.min(end.saturating_sub(CHUNK) / CHUNK * CHUNK)..slice.start + end
    }

    /// Each row of a block's logits, were all its scores this.
    unsafe fn logits<'s>(
        &'s mut self,
        block: Block,
        score: f32,
        point: &mut [i64],
    ) -> impl Iterator<Item = &'s [f32]> + use<'s> {
        let [rows, lanes] = block.map(|it| it.len());
        // SAFETY: the caller's promise. The logits have contiguous lanes, and last until the next run.
        unsafe {
            fill(self.padding.level, self.scores, [rows, lanes], score);
            let logits = self.tiler.apply(block, self.scores, point);
            (0..rows).map(move |row| std::slice::from_raw_parts(logits.at(row, 0).cast(), lanes))
        }
    }
}
