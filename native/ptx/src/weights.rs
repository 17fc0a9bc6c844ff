//! How a product's operand lies in memory, where it may be computed from packed codes and their scales.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{DType, Index, Kernel};
use rexla_schedule::Span;
use rustc_hash::FxHashSet;

use crate::access::Accesses;
use crate::builder::VECTOR_BYTES;
use crate::index::power_dividing;

/// Derived: the codes of 2 bits in a vector.
const MAX_POINTS_PER_VECTOR: i64 = 64;

/// The loads of one or more operands.
pub struct Weights<'a> {
    kernel: &'a Kernel,
    /// The one that reads the most bytes is first.
    loads: Vec<Load<'a>>,
    /// The elements of one operand.
    points: f64,
}

struct Load<'a> {
    buffer: usize,
    index: &'a Index,
    dtype: DType,
    /// All that it reads.
    bytes: f64,
}

/// What a thread loads for some points.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    pub requests: i64,
    pub registers: i64,
}

impl<'a> Weights<'a> {
    pub fn new(kernel: &'a Kernel, operands: &[ValueId]) -> Self {
        let dependence = kernel.dependence();
        let points = |axes: AxisSet| axes.iter().map(|at| kernel.axes[at].extent as f64).product();
        let load = |id: ValueId| {
            let Scalar::Load { buffer, ref index, .. } = kernel.value(id).scalar else {
                return None;
            };
            let (dtype, all) = (kernel.value(id).dtype, kernel.buffers[buffer].elements as f64);
            let bytes = all.min(points(dependence[id.index()])) * dtype.bytes() as f64;
            Some(Load { buffer, index, dtype, bytes })
        };
        let values = kernel.slice(operands.iter().copied());
        let mut loads: Vec<Load> = values.into_iter().filter_map(load).collect();
        loads.sort_by(|a, b| b.bytes.total_cmp(&a.bytes));
        Self { kernel, loads, points: points(dependence[operands[0].index()]) }
    }

    /// Whether the operand comes from integers or 8-bit floats of 1 to 16 bits for each element.
    pub fn is_quantized(&self) -> bool {
        let is_codes =
            |it: &Load| it.dtype.is_int() && (0.125..=2.0).contains(&(it.bytes / self.points));
        self.loads.first().is_some_and(is_codes)
    }

    /// The bytes of the largest load for each element of an operand.
    pub fn bytes_per_point(&self) -> f64 {
        self.loads.first().map_or(0.0, |lead| lead.bytes / self.points)
    }

    /// How many neighbouring points of `span` the largest load has within one vector, and the bytes from
    /// the first to the last. The number is a power of two that divides the span.
    pub fn vector_along(&self, span: &Span) -> (i64, i64) {
        let Some(lead) = self.loads.first() else { return (1, 0) };
        let reach = |count: i64| {
            let offsets = self.offsets(lead, &[(span, count)]);
            let [first, last] = [offsets.iter().min(), offsets.iter().max()].map(|it| it.copied());
            (last.unwrap_or(0) - first.unwrap_or(0) + 1).saturating_mul(lead.dtype.bytes() as i64)
        };
        let limit = power_dividing(span.extent()).min(MAX_POINTS_PER_VECTOR);
        let counts = (0..=limit.ilog2()).map(|power| (1 << power, reach(1 << power)));
        counts.take_while(|&(_, bytes)| bytes <= VECTOR_BYTES).last().expect("one element fits")
    }

    /// How many points of `span` a thread of a GEMM takes at once, up to `limit`: a vector of codes if the
    /// operand is quantised, and else a vector of each of its `loads`.
    pub fn vector_width(&self, loads: &Accesses, span: &Span, limit: i64) -> i64 {
        match self.is_quantized() {
            true => self.vector_along(span).0.min(limit),
            false => loads.vector_width(span, limit),
        }
    }

    /// For the first so many points of each span. Elements that share a vector count as one request.
    pub fn footprint(&self, tile: &[(&Span, i64)]) -> Footprint {
        let mut bytes = FxHashSet::default();
        for load in &self.loads {
            let size = load.dtype.bytes() as i64;
            let starts = self.offsets(load, tile).into_iter().map(|offset| offset * size);
            bytes.extend(
                starts.flat_map(|start| (0..size).map(move |at| (load.buffer, start + at))),
            );
        }
        let units = |unit: i64| {
            let each = bytes.iter().map(|&(buffer, byte)| (buffer, byte.div_euclid(unit)));
            each.collect::<FxHashSet<_>>().len() as i64
        };
        Footprint { requests: units(VECTOR_BYTES), registers: units(4) }
    }

    /// Positions that the body computes count as 0.
    fn offsets(&self, load: &Load, tile: &[(&Span, i64)]) -> Vec<i64> {
        let mut point = vec![0; self.kernel.axes.len()];
        let offset = |mut number: i64| {
            for &(span, count) in tile {
                let mut position = number % count;
                number /= count;
                for (&axis, dim) in span.axes.iter().zip(&span.dims).rev() {
                    (point[axis], position) = (position % dim, position / dim);
                }
            }
            load.index.evaluate(&point, &|_| 0)
        };
        (0..tile.iter().map(|(_, count)| count).product()).map(offset).collect()
    }
}
