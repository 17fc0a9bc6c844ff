//! FlashAttention: two GEMMs with an online softmax between them, so that no score leaves the
//! cache.
//!
//! A task is a block of one batch entry's queries. For each slice of the keys it packs those keys
//! and their values, and passes the queries over them in bands. With few queries, as in decoding
//! with a KV cache, both products are GEMVs and nothing is packed. Only the slicing of the keys
//! affects rounding, and it depends on the kernel alone. A band skips a slice that its mask leaves empty,
//! and a decoding step reads only the keys that are not padding.

use std::ops::Range;

use rexla_host::interrupt::Pacer;
use rexla_ir::kernel::{Role, Scalar};
use rexla_ir::{BinaryOp, DType, Kernel, Precision, ReduceOp};
use rexla_runtime::{Address, Result};
use rexla_schedule::{PaddingRule, widened_from};

use super::factors::{Multiplication, factors};
use super::indirection::Rows;
use super::masking::{Masking, Probe, loads_a_factor};
use super::operand_a::{OperandA, ReaderA};
use super::operand_b::{Gemv, OperandB, ReaderB};
use super::padding::{Finder, Padding};
use super::tiling::{Tiler, Tiling, take_rows};
use crate::arena::Arena;
use crate::pool::Tasks;
use crate::simd::{
    BAND_ROWS, CHUNK, ElementwiseArgs, ElementwiseFn, GemmMicrokernel, NarrowTypes, OnlineSoftmax,
    Operation, SoftmaxArgs, elementwise_fn,
};
use crate::skeleton::config::Config;
use crate::skeleton::grid::{Grid, Point, even_piece, piece, pieces};
use crate::skeleton::matrix::Matrix;

/// The scores of a band. Derived: about half of a 32 KiB L1.
const BAND_SCORES: usize = 192 * BAND_ROWS;

/// A logit this far below the greatest has a weight under `2^-125`, which the online softmax makes 0.
const NEGLIGIBLE: f32 = 88.0;

/// Bounds the partial sums that a task keeps between slices. Guessed.
const MAX_TASK_QUERIES: usize = 22 * BAND_ROWS;

/// The keys that are prefetched before a GEMV starts, which then prefetches for itself. Guessed.
const PREFETCHED_KEYS: usize = 64;

/// How far a band has come through the keys.
#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Fresh,
    /// It has no sums yet, and each of its queries sees a later key.
    InPadding,
    Started,
}

pub(crate) struct Attention {
    axes: usize,
    batch: Grid,
    query_count: usize,
    key_count: usize,
    /// The length of a key, and that of a value.
    depth: usize,
    features: usize,
    /// Queries in a task, and keys in a slice.
    height: usize,
    slice: usize,
    queries: OperandA,
    keys: OperandB,
    logits: Tiling,
    /// Multiplies the weights by the factor, if there is one.
    scaling: Option<Tiling>,
    /// Rounds the weights to `bf16`, if the values are multiplied as that.
    rounding: Option<ElementwiseFn>,
    statistics: Vec<(ReduceOp, Tiling)>,
    values: OperandB,
    /// Those of the keys and the values that a GEMV reads in rows, each with the length of a row.
    streams: Vec<(Matrix, usize)>,
    key_grid: Grid,
    epilogue: Tiling,
    softmax: OnlineSoftmax,
    /// For a prompt. It needs `padding` too.
    masking: Option<Masking>,
    /// Without `masking`, for a decoding step.
    padding: Option<Padding>,
}

impl Attention {
    pub fn new(kernel: &Kernel, config: Config) -> Self {
        let Config { level, threads, .. } = config;
        let view @ rexla_schedule::Attention {
            score,
            logit,
            attend,
            factor,
            operands: [query, key, value],
            ..
        } = rexla_schedule::Attention::new(kernel);
        let [batch, queries, keys, depth, features] =
            [Role::Outer, Role::Left, Role::Inner, Role::Depth, Role::Right]
                .map(|role| Grid::new(kernel, kernel.axes_with(role).iter(), &[]));
        let slice = even_piece(
            keys.count,
            config.sized((BAND_SCORES / queries.count.min(BAND_ROWS)).min(1024)),
            4 * CHUNK,
        );
        // Each task packs all keys, so queries are cut only as far as the threads need.
        let wanted = if threads > 1 { (4 * threads).div_ceil(batch.count) } else { 1 };
        let tallest = queries.count.div_ceil(wanted).clamp(2 * BAND_ROWS, MAX_TASK_QUERIES);
        // One band of grouped heads is shared out only among threads that would be idle.
        let height = match queries.count {
            ..=BAND_ROWS => queries.count.div_ceil((threads / batch.count).max(1)),
            count => even_piece(count, config.sized(tallest), BAND_ROWS),
        };
        // The gradient packs its operands, and its scores must have the bits of these.
        let is_differentiated = view.statistics().next().is_some();
        let gemv = |value, grids, depth| {
            Gemv::new(kernel, level, value, grids, [queries.count, depth])
                .filter(|_| !is_differentiated)
                .map(OperandB::Gemv)
        };
        let [over_keys, over_features] = [[&queries, &keys], [&queries, &features]];
        let precision = if view.may_round && !is_differentiated {
            Precision::Default
        } else {
            Precision::Highest
        };
        let (query, keys_operand) = match gemv(key, [&depth, &keys], depth.count) {
            Some(operand) => (query, operand),
            None => {
                let ([query, key], how) = factors(kernel, level, [query, key], precision);
                (
                    query,
                    OperandB::packed(
                        kernel,
                        level,
                        (key, how),
                        [&depth, &keys],
                        [depth.count, slice],
                    ),
                )
            }
        };
        let narrow_values = widened_from(kernel, value)
            .filter(|&id| kernel.value(id).dtype == DType::BF16 && view.may_round);
        let narrow_values = narrow_values.zip(GemmMicrokernel::narrow(level, NarrowTypes::Bf16));
        let mut rounding = None;
        let values = gemv(value, [&keys, &features], slice).unwrap_or_else(|| {
            let value = narrow_values.map_or(
                (value, Multiplication::plain(level, DType::F32)),
                |(value, microkernel)| {
                    rounding = Some(elementwise_fn(
                        level,
                        Operation::Convert { from: DType::F32, to: DType::BF16 },
                    ));
                    (value, Multiplication { microkernel, zero_point: None })
                },
            );
            OperandB::packed(kernel, level, value, [&keys, &features], [slice, features.count])
        });
        let streams = [(key, &keys_operand, &depth), (value, &values, &features)];
        let streams = streams.into_iter().filter_map(|(id, operand, across)| {
            let is_gemv =
                matches!(operand, OperandB::Gemv(_)) && keys.is_flat() && across.is_flat();
            let matrix = Matrix::loaded(kernel, id, &keys, across)?;
            (is_gemv && matrix.lane_stride == 1).then_some((matrix, across.count))
        });
        let streams = streams.collect();
        let is_packed = |operand| matches!(operand, &OperandB::Packed(_));
        let may_skip = queries.count > BAND_ROWS && is_packed(&keys_operand) && is_packed(&values);
        let may_skip = may_skip && !loads_a_factor(kernel, factor, logit, &keys);
        let decoding = view.decoding_padding().map(|rule| {
            let rows = Grid::new(kernel, view.mask_rows().axes, &[]);
            Padding::new(&view, config, rule, &rows, slice)
        });
        let rule = PaddingRule::of(kernel, logit, score).filter(|_| may_skip && decoding.is_none());
        let padding = decoding.or(rule.map(|it| Padding::new(&view, config, it, &queries, slice)));
        let masking = rule.map(|PaddingRule { is_rising, .. }| {
            Masking::new(
                kernel,
                config,
                [score, logit],
                is_rising,
                [&queries, &keys, &depth],
                slice,
            )
        });
        let scaling = factor.map(|factor| {
            // The weights lie where the scores did.
            let mut scaled = kernel.clone();
            let product =
                scaled.push(DType::F32, Scalar::Binary(BinaryOp::Multiply, score, factor));
            Tiling::after(&scaled, config, (score, Some(product)), over_keys, [BAND_ROWS, slice])
        });
        let one_row = Grid::new(kernel, [], &[]);
        let statistics = view.statistics().map(|(id, op, _)| {
            (op, Tiling::after(kernel, config, (id, None), [&one_row, &queries], [1, BAND_ROWS]))
        });
        Self {
            scaling,
            rounding,
            statistics: statistics.collect(),
            masking,
            padding,
            axes: kernel.axes.len(),
            query_count: queries.count,
            key_count: keys.count,
            depth: depth.count,
            features: features.count,
            height,
            queries: OperandA::new(kernel, config, query, [&queries, &depth], depth.count, false),
            keys: keys_operand,
            logits: Tiling::after(
                kernel,
                config,
                (score, Some(logit)),
                over_keys,
                [BAND_ROWS, slice],
            ),
            values,
            streams,
            key_grid: keys.clone(),
            epilogue: Tiling::after(
                kernel,
                config,
                (attend, None),
                over_features,
                [BAND_ROWS, features.count],
            ),
            softmax: OnlineSoftmax::new(level),
            batch,
            slice,
        }
    }

    /// Asks for the first keys and values of the entry at `point` all at once. The weights have pushed a KV
    /// cache out of L2 since the last token, and a short GEMV would wait for one row after another.
    fn prefetch(&self, buffers: &[Address], slice: &Range<usize>, point: &[i64]) {
        for (matrix, length) in &self.streams {
            let mut corner = Point::from_slice(point);
            self.key_grid.place(slice.start, &mut corner);
            matrix.at(buffers, &corner).prefetch(slice.len().min(PREFETCHED_KEYS), *length);
        }
    }

    pub fn tasks(&self) -> usize {
        self.batch.count * self.query_count.div_ceil(self.height)
    }

    /// # Safety
    /// As for [`crate::skeleton::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
        let Self { query_count, key_count, depth, features, .. } = *self;
        let (all_depth, all_features, bytes) = (0..depth, 0..features, size_of::<f32>());
        let scores =
            take_rows(scratch, BAND_ROWS, self.slice.next_multiple_of(self.keys.unit()), bytes)?;
        let sums =
            take_rows(scratch, self.height, features.next_multiple_of(self.values.unit()), bytes)?;
        let rounded = take_rows(scratch, BAND_ROWS, self.slice, size_of::<u16>())?;
        let state = scratch.take(self.height * size_of::<[f32; 2]>())?.cast::<[f32; 2]>();
        let mut queries = ReaderA::new(&self.queries, buffers, scratch)?;
        let mut keys = ReaderB::new(&self.keys, buffers, scratch)?;
        let mut values = ReaderB::new(&self.values, buffers, scratch)?;
        let mut logits = Tiler::new(&self.logits, buffers, scratch)?;
        let mut epilogue = Tiler::new(&self.epilogue, buffers, scratch)?;
        let mut scaling =
            self.scaling.as_ref().map(|it| Tiler::new(it, buffers, scratch)).transpose()?;
        let statistics =
            self.statistics.iter().map(|(op, it)| Ok((*op, Tiler::new(it, buffers, scratch)?)));
        let mut statistics = statistics.collect::<Result<Vec<_>>>()?;
        let mut probe =
            self.masking.as_ref().map(|it| Probe::new(it, scores, buffers, scratch)).transpose()?;
        let mut finder = self
            .padding
            .as_ref()
            .map(|it| Finder::new(it, scores, buffers, scratch))
            .transpose()?;
        let mut slices: Vec<_> = pieces(0..key_count, self.slice).collect();
        let point = &mut Point::from_elem(0, self.axes)[..];
        let down = query_count.div_ceil(self.height);
        let mut pacer = Pacer::default();
        for task in tasks {
            let (entry, rows) = (task / down, piece(task % down, self.height, query_count));
            self.batch.place(entry, point);
            let mut query_magnitude = None;
            if let (Some(finder), None) = (&mut finder, &probe) {
                // SAFETY: the entry is this task's, and a decoding step's mask has few rows.
                unsafe { finder.trim(&mut slices, point) };
            }
            self.prefetch(buffers, &slices[0], point);
            let mut progress = [Progress::Fresh; MAX_TASK_QUERIES / BAND_ROWS];
            for (nth, slice) in slices.iter().enumerate() {
                // SAFETY: the queries are this task's, and the pieces are within the sizes that the
                // operands and the scratch memory were made for.
                unsafe {
                    keys.pack(entry, &all_depth, slice, point);
                    values.pack(entry, slice, &all_features, point);
                    let mut key_magnitude = None;
                    for (band, progress) in pieces(rows.clone(), BAND_ROWS).zip(&mut progress) {
                        pacer.step(slice.len() * (depth + features));
                        let weights = SoftmaxArgs {
                            logits: scores,
                            sums: sums.from(band.start - rows.start, 0),
                            state: state.add(band.start - rows.start),
                            rows: band.len(),
                            keys: slice.len(),
                            features,
                            headroom: key_count.ilog2() + 1,
                            is_first: *progress != Progress::Started,
                        };
                        let is_empty =
                            probe.as_mut().zip(finder.as_mut()).is_some_and(|(probe, finder)| {
                                let (masking, block) = (probe.masking, [&band, slice]);
                                // Before its first weight, a band goes by a key that is yet to come.
                                let fill = finder.padding.rule.fill;
                                let limit = |row| match weights.is_first {
                                    true => fill,
                                    false => (*weights.state.add(row))[0] - NEGLIGIBLE,
                                };
                                if !probe.may_be_below(block, point, limit) {
                                    return false;
                                }
                                let later = slices[nth + 1..].iter().cloned();
                                if *progress == Progress::Fresh
                                    && finder.each_sees_a_key(&band, later, point)
                                {
                                    *progress = Progress::InPadding;
                                }
                                *progress != Progress::Fresh && {
                                    // A weight of 0 gives NaN with a value that is not finite.
                                    let of_keys = *key_magnitude.get_or_insert_with(|| {
                                        masking.magnitude(keys.panels())
                                            + 0.0 * masking.magnitude(values.panels())
                                    });
                                    let of_queries = *query_magnitude.get_or_insert_with(|| {
                                        masking.magnitude_of(
                                            &mut queries,
                                            [&rows, &all_depth],
                                            depth,
                                            point,
                                        )
                                    });
                                    probe.is_below(
                                        block,
                                        point,
                                        masking.bound(of_queries, of_keys),
                                        limit,
                                    )
                                }
                            });
                        if !is_empty {
                            *progress = Progress::Started;
                            let own = queries.read(&band, &all_depth, point);
                            keys.multiply((own, band.len()), scores, false, point);
                            let mut scores = logits.apply([&band, slice], scores, point);
                            (self.softmax.weigh)(&SoftmaxArgs { logits: scores, ..weights });
                            if let Some(scaling) = &mut scaling {
                                scores = scaling.apply([&band, slice], scores, point);
                            }
                            let factors = self.rounding.map_or(scores, |round| {
                                let (rows, chunks) = (band.len(), slice.len().div_ceil(CHUNK));
                                round(&ElementwiseArgs {
                                    out: rounded,
                                    operands: [scores; 3],
                                    rows,
                                    chunks,
                                });
                                rounded
                            });
                            values.multiply(
                                (Rows::Strided(factors), band.len()),
                                weights.sums,
                                !weights.is_first,
                                point,
                            );
                        }
                        if nth + 1 == slices.len() {
                            (self.softmax.normalize)(&weights);
                            epilogue.finish([&band, &all_features], weights.sums, point);
                            for (op, store) in &mut statistics {
                                (0..band.len()).for_each(|row| {
                                    scores
                                        .at(0, row)
                                        .cast::<f32>()
                                        .write(weights.statistic(*op, row));
                                });
                                store.finish([&(0..1), &band], scores, point);
                            }
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
