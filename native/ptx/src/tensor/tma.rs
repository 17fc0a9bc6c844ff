//! Operand loads by TMA, Hopper's tensor memory accelerator. One thread copies a whole *box* of a
//! strided tensor to shared memory, so no registers or instructions go to addresses and bounds.
//!
//! Neighbouring axes whose strides agree make one dimension. A box covers part of the last
//! dimension of the side and of the depth, so where either has several, boxes must divide its last.
//! Past the end of either, TMA writes zeros.

use rexla_ir::kernel::Role;
use rexla_ir::{DType, Index};
use rexla_schedule::{Operand, Span};

use super::{LINE_BYTES, Major, Shape, Source, Tile};
use crate::builder::{Array, Builder, VECTOR_BYTES, Val};
use crate::index::power_dividing;
use crate::{Argument, TensorMap};

/// The hardware's limits on a tensor map and on each extent of a box.
const MAX_RANK: usize = 5;
const MAX_LINES: i64 = 256;

/// Smaller boxes would take one thread too many instructions. Guessed.
const MIN_LINES: i64 = 32;

/// Coordinates have 32 bits, and reach a little past the end.
const MAX_SPAN: i64 = 1 << 30;

/// The spans, in the order of [`TmaTensor::groups`].
const BATCH: usize = 0;
const ACROSS: usize = 1;
const ALONG: usize = 2;

#[derive(Clone, Copy)]
struct Dimension {
    span: usize,
    /// Its position among the span's groups.
    group: usize,
    extent: i64,
    /// In elements. TMA knows no negative one, so such a dimension is counted backwards.
    stride: i64,
}

pub struct TmaTensor {
    buffer: usize,
    element: DType,
    /// The lowest element.
    offset: i64,
    /// The extents of the merged axes of the batch, across the lines and along them.
    groups: [Vec<i64>; 3],
    /// By rising stride, without those of the batch that do not move.
    dimensions: Vec<Dimension>,
}

impl TmaTensor {
    /// `None` if the operand is not such a tensor, with lines along `major`.
    pub fn new(source: &Source, major: Major) -> Option<Self> {
        let Operand { buffer, index, .. } =
            source.load().filter(|it| it.bounds.is_empty() && it.is_affine())?;
        let [across, along] = major.orient(source.spans.each_ref());
        let spans = [&Span::of(source.kernel, Role::Outer), across, along];
        let mut dimensions = Vec::new();
        let groups = [BATCH, ACROSS, ALONG].map(|span| {
            let merged = merge(index, spans[span]);
            let numbered = merged.iter().enumerate();
            dimensions.extend(numbered.map(|(group, &(extent, stride))| Dimension {
                span,
                group,
                extent,
                stride,
            }));
            merged.into_iter().map(|(extent, _)| extent).collect()
        });
        dimensions.retain(|it| it.span != BATCH || it.stride != 0);
        dimensions.sort_by_key(|it| it.stride.abs());
        let tma =
            Self { buffer, element: source.element(), offset: index.range().0, groups, dimensions };
        let is_short = spans.iter().all(|span| span.extent() <= MAX_SPAN);
        (is_short && tma.is_valid()).then_some(tma)
    }

    /// The parameter for copies into `tile`. If it `rounds`, an `f32` arrives as TF32.
    pub fn map(&self, b: &Builder, tile: &Tile, rounds: bool) -> Val {
        let size = self.element.bytes() as i64;
        let by_tma = |it: &Dimension| match it.span {
            ALONG if self.is_last(it) => tile.shape().line_length,
            ACROSS if self.is_last(it) => self.lines(tile),
            _ => 1,
        };
        let strides = self.dimensions[1..].iter().map(|it| (it.stride.abs() * size) as u64);
        b.tensor_map(TensorMap {
            base: Argument::Buffer(self.buffer),
            offset: (self.offset * size) as u64,
            dtype: self.element,
            rounds: rounds && self.element == DType::F32,
            extents: self.dimensions.iter().map(|it| it.extent as u64).collect(),
            stride_bytes: strides.collect(),
            box_extents: self.dimensions.iter().map(|it| by_tma(it) as u32).collect(),
        })
    }

    /// Starts to fill a stage of `tile`, whose bytes all count towards `barrier`, from `corner` along
    /// the side and the depth of entry `batch`. One thread does this for the block.
    pub fn copy(
        &self,
        b: &Builder,
        (map, batch, corner): (Val, &Index, [Index; 2]),
        (tile, stage): (&Tile, &Index),
        barrier: (Array, &Index),
    ) {
        let Shape { panels, lines, line_length } = tile.shape();
        let [across, along] = tile.major.orient(corner);
        for panel in 0..panels {
            for line in (0..lines).step_by(self.lines(tile) as usize) {
                let positions =
                    [batch.clone(), across.clone() + line, along.clone() + panel * line_length];
                let coordinate = |it: &Dimension| {
                    let at = positions[it.span].delinearize(&self.groups[it.span]).remove(it.group);
                    if it.stride < 0 { at * -1 + (it.extent - 1) } else { at }
                };
                let corner: Vec<Index> = self.dimensions.iter().map(coordinate).collect();
                let position = tile.major.orient([line.into(), (panel * line_length).into()]);
                b.tma_load(
                    (tile.array(b), &tile.line_start(stage, position)),
                    (map, &corner),
                    barrier,
                );
            }
        }
    }

    fn is_valid(&self) -> bool {
        let size = self.element.bytes() as i64;
        let [first, rest @ ..] = &self.dimensions[..] else { return false };
        let is_aligned = |elements: i64| elements * size % VECTOR_BYTES == 0;
        let nests = |[inner, outer]: &[Dimension; 2]| {
            inner.stride.abs() * inner.extent <= outer.stride.abs()
        };
        (first.span == ALONG && self.is_last(first) && first.stride == 1)
            && (1..MAX_RANK).contains(&rest.len())
            && rest.iter().all(|it| is_aligned(it.stride))
            && rest.iter().all(|it| it.stride > 0 || it.span == BATCH || !self.is_last(it))
            && self.dimensions.array_windows().all(nests)
            && is_aligned(self.offset)
            && self.longest_run(ALONG) >= LINE_BYTES / size
            && self.longest_run(ACROSS) >= MIN_LINES
    }

    fn is_last(&self, dimension: &Dimension) -> bool {
        dimension.group + 1 == self.groups[dimension.span].len()
    }

    /// The most points of a span that a box can cover: a power of two.
    fn longest_run(&self, span: usize) -> i64 {
        match self.groups[span][..] {
            [_, .., last] => power_dividing(last).min(MAX_LINES),
            _ => MAX_LINES,
        }
    }

    fn lines(&self, tile: &Tile) -> i64 {
        power_dividing(tile.shape().lines).min(self.longest_run(ACROSS))
    }
}

/// The extent and the stride of each run of a span's axes that `index` treats as one.
fn merge(index: &Index, span: &Span) -> Vec<(i64, i64)> {
    let mut groups: Vec<(i64, i64)> = Vec::new();
    for (&axis, &extent) in span.axes.iter().zip(&span.dims) {
        let stride = index.stride(axis).expect("the index is a sum of axes");
        match groups.last_mut() {
            Some(outer) if outer.1 == stride * extent => *outer = (outer.0 * extent, stride),
            _ => groups.push((extent, stride)),
        }
    }
    groups
}
