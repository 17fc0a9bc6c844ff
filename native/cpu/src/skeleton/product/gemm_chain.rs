//! Back-to-back GEMMs, as in the backward pass of FlashAttention: the scores are computed again, a band
//! of rows by a slice of columns at a time, and their weights never leave the cache.
//!
//! The weights are written as GEMM panels. A sum over the columns reads those as its A, through an
//! indirection buffer. A sum over the rows takes them as its B, and so gives its result transposed.
//! A task that has such a sum is a whole batch entry, so no sum is shared between threads.

use std::ops::Range;

use rexla_host::interrupt::Pacer;
use rexla_ir::kernel::{Role, ValueId};
use rexla_ir::{DType, Kernel};
use rexla_runtime::{Address, Result};
use rexla_schedule::ChainMask;
use smallvec::SmallVec;

use super::factors::Multiplication;
use super::indirection::Rows;
use super::masking::{Masking, Probe, loads_a_factor};
use super::operand_a::{OperandA, ReaderA};
use super::operand_b::{OperandB, ReaderB};
use super::panels::Panels;
use super::tiling::{Block, Tiler, Tiling, fill, take_rows};
use crate::Level;
use crate::arena::Arena;
use crate::pool::Tasks;
use crate::simd::{BAND_ROWS, CHUNK, GemmMicrokernel, View};
use crate::skeleton::config::Config;
use crate::skeleton::grid::{Grid, Point, even_piece, piece, pieces};

/// The columns of a slice. Derived: a band of two scores is half of a 48 KiB L1.
const SLICE: usize = 128;

/// The rows of weights that a sum over the rows takes at once. Guessed: deep enough for the microkernel.
const BLOCK_ROWS: usize = 8 * BAND_ROWS;

/// Below this, an exponential is 0 in `f32`.
const UNDERFLOW: f32 = -105.0;

/// Bounds the partial sums that a task keeps, where it need not take all rows. Guessed.
const MAX_TASK_ROWS: usize = 22 * BAND_ROWS;

/// A sum with the operand that its weights multiply.
struct Sum<Values> {
    /// Its position among the results of [`GemmChain::weights`].
    weight: usize,
    values: Values,
    epilogue: Tiling,
}

pub(crate) struct GemmChain {
    axes: usize,
    batch: Grid,
    rows: usize,
    columns: usize,
    depth: usize,
    features: usize,
    /// Rows in a task, and columns in a slice.
    height: usize,
    slice: usize,
    scores: Vec<(OperandA, OperandB)>,
    weights: Tiling,
    weight_count: usize,
    row_sums: Vec<Sum<OperandB>>,
    column_sums: Vec<Sum<OperandA>>,
    microkernel: GemmMicrokernel,
    /// With the position of the score that it masks, and a program for one column of the weights.
    masking: Option<(Masking, usize, Tiling)>,
    level: Level,
}

impl GemmChain {
    pub fn new(kernel: &Kernel, config: Config) -> Self {
        let (Config { level, threads, .. }, view) =
            (config, rexla_schedule::GemmChain::new(kernel));
        let [batch, rows, columns, depth, features] =
            [Role::Outer, Role::Left, Role::Inner, Role::Depth, Role::Right]
                .map(|role| Grid::new(kernel, kernel.axes_with(role).iter(), &[]));
        let slice = even_piece(columns.count, config.sized(SLICE), 4 * CHUNK);
        let plain @ Multiplication { microkernel, .. } = Multiplication::plain(level, DType::F32);
        let wanted = if threads > 1 { (4 * threads).div_ceil(batch.count) } else { 1 };
        let tallest = rows.count.div_ceil(wanted).clamp(2 * BAND_ROWS, MAX_TASK_ROWS);
        let height = match view.sums.iter().any(|sum| sum.is_transposed) {
            true => rows.count,
            false => even_piece(rows.count, config.sized(tallest), BAND_ROWS),
        };
        let mut weights: Vec<ValueId> = view.sums.iter().map(|sum| sum.weight).collect();
        weights.sort_unstable();
        weights.dedup();
        let (mut row_sums, mut column_sums) = (Vec::new(), Vec::new());
        for sum in &view.sums {
            let weight = weights.binary_search(&sum.weight).expect("all weights are listed");
            let epilogue = |grids, lanes| {
                Tiling::after(kernel, config, (sum.id, None), grids, [BAND_ROWS, lanes])
            };
            if sum.is_transposed {
                let values =
                    OperandA::new(kernel, config, sum.value, [&features, &rows], BLOCK_ROWS, false);
                column_sums.push(Sum {
                    weight,
                    values,
                    epilogue: epilogue([&features, &columns], slice),
                });
            } else {
                let values = OperandB::packed(
                    kernel,
                    level,
                    (sum.value, plain),
                    [&columns, &features],
                    [slice, features.count],
                );
                row_sums.push(Sum {
                    weight,
                    values,
                    epilogue: epilogue([&rows, &features], features.count),
                });
            }
        }
        let given: Vec<ValueId> = view.scores.iter().map(|score| score.id).collect();
        let program = |results, stores, lanes| {
            Tiling::between(
                kernel,
                config,
                &given,
                (results, stores),
                [&rows, &columns],
                [BAND_ROWS, lanes],
            )
        };
        let may_skip = |mask: &ChainMask| {
            view.weight_stores().next().is_none()
                && !loads_a_factor(kernel, weights.iter().copied(), mask.exponent, &columns)
        };
        let masking =
            view.mask().filter(may_skip).map(|ChainMask { exponent, score, is_rising, .. }| {
                let masking = Masking::new(
                    kernel,
                    config,
                    [given[score], exponent],
                    is_rising,
                    [&rows, &columns, &depth],
                    slice,
                );
                (masking, score, program(weights.clone(), Vec::new(), 1))
            });
        let operands = |score: &rexla_schedule::Score| {
            (
                OperandA::new(kernel, config, score.query, [&rows, &depth], depth.count, false),
                OperandB::packed(
                    kernel,
                    level,
                    (score.key, plain),
                    [&depth, &columns],
                    [depth.count, slice],
                ),
            )
        };
        Self {
            axes: kernel.axes.len(),
            rows: rows.count,
            columns: columns.count,
            depth: depth.count,
            features: features.count,
            scores: view.scores.iter().map(operands).collect(),
            weight_count: weights.len(),
            weights: program(weights, view.weight_stores().collect(), slice),
            microkernel,
            batch,
            height,
            slice,
            row_sums,
            column_sums,
            masking,
            level,
        }
    }

    pub fn tasks(&self) -> usize {
        self.batch.count * self.rows.div_ceil(self.height)
    }

    /// # Safety
    /// As for [`crate::skeleton::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
        let mut worker = Worker::new(self, buffers, scratch)?;
        let down = self.rows.div_ceil(self.height);
        for task in tasks {
            let (entry, rows) = (task / down, piece(task % down, self.height, self.rows));
            self.batch.place(entry, &mut worker.point);
            // SAFETY: the rows are this task's.
            unsafe { worker.task(entry, &rows) };
        }
        Ok(())
    }
}

/// One thread's memory for a [`Sum`].
struct Accumulator<'a, Reader> {
    weight: usize,
    values: Reader,
    sums: View,
    epilogue: Tiler<'a>,
}

struct Worker<'a> {
    chain: &'a GemmChain,
    operands: Vec<(ReaderA<'a>, ReaderB<'a>)>,
    scores: SmallVec<[View; 2]>,
    weights: Tiler<'a>,
    panels: Vec<Panels>,
    row_sums: Vec<Accumulator<'a, ReaderB<'a>>>,
    column_sums: Vec<Accumulator<'a, ReaderA<'a>>>,
    probe: Option<(Probe<'a>, usize, Tiler<'a>)>,
    /// The magnitude of each score's keys in the current slice, or NaN if any value is not finite.
    key_magnitudes: Option<SmallVec<[f32; 2]>>,
    /// The same of its queries in the task.
    query_magnitudes: Option<SmallVec<[f32; 2]>>,
    point: Point,
    pacer: Pacer,
}

impl<'a> Worker<'a> {
    fn new(chain: &'a GemmChain, buffers: &'a [Address], scratch: &mut Arena) -> Result<Self> {
        let (lanes, bytes) = (chain.microkernel.lanes, size_of::<f32>());
        let [width, features] = [chain.slice, chain.features].map(|it| it.next_multiple_of(lanes));
        let mut worker = Self {
            chain,
            operands: Vec::new(),
            scores: SmallVec::new(),
            weights: Tiler::new(&chain.weights, buffers, scratch)?,
            panels: Vec::new(),
            row_sums: Vec::new(),
            column_sums: Vec::new(),
            probe: None,
            key_magnitudes: None,
            query_magnitudes: None,
            point: Point::from_elem(0, chain.axes),
            pacer: Pacer::default(),
        };
        for (queries, keys) in &chain.scores {
            worker.operands.push((
                ReaderA::new(queries, buffers, scratch)?,
                ReaderB::new(keys, buffers, scratch)?,
            ));
            worker.scores.push(take_rows(scratch, BAND_ROWS, width, bytes)?);
        }
        if let Some((masking, score, column)) = &chain.masking {
            let probe = Probe::new(masking, worker.scores[*score], buffers, scratch)?;
            worker.probe = Some((probe, *score, Tiler::new(column, buffers, scratch)?));
        }
        let rows = if chain.column_sums.is_empty() { BAND_ROWS } else { BLOCK_ROWS };
        for _ in 0..chain.weight_count {
            worker.panels.push(Panels::new(chain.microkernel, [rows, chain.slice], scratch)?);
        }
        for Sum { weight, values, epilogue } in &chain.row_sums {
            worker.row_sums.push(Accumulator {
                weight: *weight,
                values: ReaderB::new(values, buffers, scratch)?,
                sums: take_rows(scratch, chain.height, features, bytes)?,
                epilogue: Tiler::new(epilogue, buffers, scratch)?,
            });
        }
        for Sum { weight, values, epilogue } in &chain.column_sums {
            worker.column_sums.push(Accumulator {
                weight: *weight,
                values: ReaderA::new(values, buffers, scratch)?,
                sums: take_rows(scratch, chain.features, width, bytes)?,
                epilogue: Tiler::new(epilogue, buffers, scratch)?,
            });
        }
        Ok(worker)
    }

    /// # Safety
    /// The point is at the batch entry, and no other thread has these rows of it.
    unsafe fn task(&mut self, entry: usize, rows: &Range<usize>) {
        let GemmChain { columns, depth, features, slice, microkernel, level, .. } = *self.chain;
        let [width, padded] = [slice, features].map(|it| it.next_multiple_of(microkernel.lanes));
        // SAFETY: the pieces are within the sizes that the operands and the scratch memory were made for.
        unsafe {
            self.row_sums.iter().for_each(|sum| fill(level, sum.sums, [rows.len(), padded], 0.0));
            self.query_magnitudes = None;
            for slice in pieces(0..columns, slice) {
                self.operands
                    .iter_mut()
                    .for_each(|(_, keys)| keys.pack(entry, &(0..depth), &slice, &mut self.point));
                self.row_sums.iter_mut().for_each(|sum| {
                    sum.values.pack(entry, &slice, &(0..features), &mut self.point)
                });
                self.column_sums
                    .iter()
                    .for_each(|sum| fill(level, sum.sums, [features, width], 0.0));
                self.key_magnitudes = None;
                // The rows whose weights are in the panels, and not yet in the sums over the rows.
                let mut pending = rows.start..rows.start;
                for band in pieces(rows.clone(), BAND_ROWS) {
                    self.pacer.step(slice.len() * (depth + features));
                    if self.is_empty([&band, &slice], rows) {
                        self.sum_rows([&pending, &slice]);
                        pending = band.end..band.end;
                        continue;
                    }
                    self.band([&band, &slice], pending.len(), band.start - rows.start);
                    pending.end = band.end;
                    if pending.len() == BLOCK_ROWS
                        || band.end == rows.end
                        || self.column_sums.is_empty()
                    {
                        self.sum_rows([&pending, &slice]);
                        pending.start = band.end;
                    }
                }
                for sum in &mut self.column_sums {
                    sum.epilogue.finish([&(0..features), &slice], sum.sums, &mut self.point);
                }
            }
            for sum in &mut self.row_sums {
                sum.epilogue.finish([rows, &(0..features)], sum.sums, &mut self.point);
            }
        }
    }

    /// Puts a band's weights in the panels from the row `first` on, and adds them to the sums from the
    /// row `own` on.
    ///
    /// # Safety
    /// The slice is packed, and the band is the task's.
    unsafe fn band(&mut self, block @ [band, slice]: Block, first: usize, own: usize) {
        let (point, copier) = (&mut self.point[..], self.chain.weights.copier);
        // SAFETY: the caller's promise.
        unsafe {
            for ((queries, keys), &scores) in self.operands.iter_mut().zip(&self.scores) {
                let queries = queries.read(band, &(0..self.chain.depth), point);
                keys.multiply((queries, band.len()), scores, false, point);
            }
            self.weights.each_result(block, &self.scores, point, |number, tile, [rows, lanes]| {
                self.panels[number].write(
                    copier,
                    tile,
                    [first + rows.start..first + rows.end, lanes],
                );
            });
            for sum in &mut self.row_sums {
                let weights = self.panels[sum.weight].as_rows(first, slice.len());
                sum.values.multiply((weights, band.len()), sum.sums.from(own, 0), true, point);
            }
        }
    }

    /// # Safety
    /// The panels hold the block's weights.
    unsafe fn sum_rows(&mut self, [rows, slice]: Block) {
        for sum in self.column_sums.iter_mut().filter(|_| !rows.is_empty()) {
            for band in pieces(0..self.chain.features, BAND_ROWS) {
                // SAFETY: the caller's promise, and the sums are the features by the slice.
                unsafe {
                    let Rows::Strided(values) = sum.values.read(&band, rows, &mut self.point)
                    else {
                        unreachable!("the operand was not made to be indirect")
                    };
                    let size = [band.len(), slice.len(), rows.len()];
                    self.panels[sum.weight].add_product(values, sum.sums.from(band.start, 0), size);
                }
            }
        }
    }

    /// Whether every weight of the block is 0, and meets only finite values. `rows` are the task's.
    ///
    /// # Safety
    /// As for [`Worker::band`].
    unsafe fn is_empty(&mut self, block @ [band, slice]: Block, rows: &Range<usize>) -> bool {
        let Some((probe, score, column)) = &mut self.probe else { return false };
        let masking = probe.masking;
        // SAFETY: the caller's promise. The weights follow from the scores, so their lanes are contiguous.
        unsafe {
            if !probe.may_be_below(block, &mut self.point, |_| UNDERFLOW) {
                return false;
            }
            let keys = self.key_magnitudes.get_or_insert_with(|| {
                let values =
                    self.row_sums.iter().map(|sum| 0.0 * masking.magnitude(sum.values.panels()));
                let values: f32 = values.sum();
                self.operands
                    .iter()
                    .map(|(_, keys)| masking.magnitude(keys.panels()) + values)
                    .collect()
            });
            let GemmChain { depth, features, .. } = *self.chain;
            let queries = self.query_magnitudes.get_or_insert_with(|| {
                let point = &mut self.point[..];
                let values = self.column_sums.iter_mut().map(|sum| {
                    0.0 * masking.magnitude_of(
                        &mut sum.values,
                        [&(0..features), rows],
                        BLOCK_ROWS,
                        point,
                    )
                });
                let values: f32 = values.sum();
                let of = |(queries, _): &mut (ReaderA, _)| {
                    masking.magnitude_of(queries, [rows, &(0..depth)], depth, point) + values
                };
                self.operands.iter_mut().map(of).collect()
            });
            let bounds: SmallVec<[f32; 2]> = queries
                .iter()
                .zip(keys)
                .map(|(&queries, keys)| masking.bound(queries, *keys))
                .collect();
            if !bounds.iter().all(|it| it.is_finite())
                || !probe.is_below(block, &mut self.point, bounds[*score], |_| UNDERFLOW)
            {
                return false;
            }
            // A value that is loaded for each row may still be NaN, and then shows in any column.
            let mut is_zero = true;
            self.scores.iter().for_each(|&view| fill(self.chain.level, view, [band.len(), 1], 0.0));
            column.each_result(
                [band, &(slice.start..slice.start + 1)],
                &self.scores,
                &mut self.point,
                |_, tile, size| {
                    is_zero &=
                        masking.magnitude((Rows::Strided(tile), size.map(|it| it.len()))) == 0.0;
                },
            );
            is_zero
        }
    }
}
