//! An operand B of quantised weights, whose codes are contiguous along K.
//!
//! The product is planned as if the weights were a dense N by K matrix, which is never stored. Where that
//! would be read, microkernels dequantise them: straight into the sums for one row of A, and otherwise
//! into a tile in L1, for a GEMV microkernel or for packing. A tile program computes the parameters of
//! each group, so those can be any expression.

mod codes;
mod weights;

use std::ops::Range;

use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{DType, Index, Kernel};
use rexla_runtime::{Address, Result};
use rexla_schedule::{Gemm, Operand, Staged, widened_from};
use smallvec::SmallVec;

use super::axes::GemmAxes;
use super::tiling::{Tiler, Tiling, take_rows};
use crate::address::pointer;
use crate::arena::Arena;
use crate::simd::{
    CHUNK, Dequantizer, Format, QUANTIZED_COLUMNS, QuantizedArgs, UNIT, View, load, store,
};
use crate::skeleton::config::Config;
use crate::skeleton::grid::{Grid, Point, pieces};
use crate::skeleton::matrix::Matrix;
use weights::Weights;

/// About the most groups whose parameters are computed at a time. Guessed: a part of L1.
const MAX_GROUPS: usize = 1024;

/// The size of a tile of weights, unless its fewest columns are larger. Guessed: half of an L1.
const TILE_BYTES: usize = 16 << 10;

pub(super) struct Quantized {
    format: Format,
    microkernels: Dequantizer,
    /// The codes' buffer, and the byte where they start.
    codes: (usize, usize),
    /// The load of the dense matrix, and its index.
    dense: (ValueId, Index),
    depth: usize,
    /// The units in a group, and the groups from one column to the next.
    group: [usize; 2],
    axes: usize,
    parameters: Vec<Tiling>,
    /// What those read, for prefetching.
    streams: Vec<Matrix>,
}

impl Quantized {
    /// If an operand is quantised in a way that the microkernels know, also the kernel to plan.
    pub fn recognize(kernel: &Kernel, config: Config, side: usize) -> Option<(Kernel, Self)> {
        let gemm = Gemm::new(kernel);
        let (operand, depth) = (gemm.operands[side], gemm.depth as usize);
        let is_code = |id: &ValueId| {
            kernel.value(*id).scalar.is_direct_load() && !kernel.value(*id).dtype.is_float()
        };
        let is_computed = Operand::of(kernel, operand).is_none()
            && kernel.slice([operand]).iter().any(is_code)
            && gemm.can_pack(side);
        if !is_computed || gemm.accumulator() != DType::F32 || !depth.is_multiple_of(UNIT) {
            return None;
        }
        // As `bf16` they can go to the dot-product instructions.
        let narrow =
            widened_from(kernel, operand).filter(|&id| kernel.value(id).dtype == DType::BF16);
        let Staged { mut before, kernel } = gemm.with_dense(side, narrow.unwrap_or(operand));
        let Weights { kernel: map, format, codes, parameters, group_axes } =
            Weights::of(before.pop()?, config.level)?;
        let groups = Grid::new(&map, 0..group_axes, &[]);
        let size = map.buffers.last()?.elements as usize / groups.count;
        let group = match groups.count {
            1 => [depth / UNIT, 0],
            _ => depth.is_multiple_of(size).then_some([size / UNIT, depth / size])?,
        };
        let (none, sizes) = (Grid::new(&map, [], &[]), [[1, config.sized(MAX_GROUPS)]; 2]);
        let tiling = |&id| Tiling::operand(&map, config.level, id, [&none, &groups], sizes);
        let loads = map
            .slice(parameters.iter().copied())
            .into_iter()
            .filter(|&id| map.value(id).scalar.is_direct_load());
        let streams = loads.filter_map(|id| Matrix::loaded(&map, id, &none, &groups));
        let dense = kernel.value_ids().find_map(|id| match &kernel.value(id).scalar {
            Scalar::Load { buffer, index, .. } if buffer + 1 == kernel.buffers.len() => {
                Some((id, index.clone()))
            }
            _ => None,
        })?;
        let quantized = Self {
            microkernels: Dequantizer::new(config.level, &format),
            parameters: parameters.iter().map(tiling).collect(),
            streams: streams.filter(|it| it.lane_stride == 1).collect(),
            axes: map.axes.len(),
            format,
            codes,
            dense,
            depth,
            group,
        };
        Some((kernel, quantized))
    }

    /// Whether the planned kernel's B is the dense matrix, with its columns in order.
    pub fn suits(&self, kernel: &Kernel, dims: &GemmAxes) -> bool {
        let (load, index) = &self.dense;
        Operand::of(kernel, dims.operands[1]).is_some_and(|it| it.load == *load)
            && dims.depth.is_flat()
            && dims.columns.last_axis().and_then(|it| index.stride(it)) == Some(self.depth as i64)
    }

    /// The most columns whose parameters are computed at a time.
    fn batch(&self) -> usize {
        (MAX_GROUPS / self.group[1].max(4) / CHUNK).max(1) * CHUNK
    }
}

/// One thread's memory for a [`Quantized`].
pub(super) struct ReaderQuantized<'a> {
    operand: &'a Quantized,
    buffers: &'a [Address],
    parameters: SmallVec<[(Tiler<'a>, View); 3]>,
    point: Point,
    /// Rows for columns of weights, or for the row of A in another order.
    tile: View,
    tile_rows: usize,
}

impl<'a> ReaderQuantized<'a> {
    /// Its tiles have at most `slice` elements of `bytes` in each column, and a multiple of `unit` columns.
    pub fn new(
        operand: &'a Quantized,
        [slice, bytes, unit]: [usize; 3],
        buffers: &'a [Address],
        scratch: &mut Arena,
    ) -> Result<Self> {
        let mut parameters = SmallVec::new();
        for tiling in &operand.parameters {
            let rows = take_rows(scratch, 1, operand.batch() * operand.group[1].max(1), 4)?;
            parameters.push((Tiler::new(tiling, buffers, scratch)?, rows));
        }
        let tile_rows = (TILE_BYTES / (slice * bytes)).clamp(unit, CHUNK).next_power_of_two();
        let tile = take_rows(scratch, tile_rows, slice, bytes)?;
        Ok(Self {
            operand,
            buffers,
            parameters,
            point: Point::from_elem(0, operand.axes),
            tile,
            tile_rows,
        })
    }

    /// Calls `visit` with some of the `columns` by `depth` from `point` on, and their range among those.
    ///
    /// # Safety
    /// They are in the domain, and the first and the depth are whole units.
    #[inline(always)]
    unsafe fn batches(
        &mut self,
        point: &[i64],
        [columns, depth]: [usize; 2],
        mut visit: impl FnMut(QuantizedArgs, Range<usize>),
    ) {
        let Quantized { format, codes, dense, group: [units, groups], streams, .. } = self.operand;
        let (first, whole) =
            (dense.1.evaluate(point, &|_| 0) as usize / UNIT, self.operand.depth / UNIT);
        let (column, skipped, bytes) = (first / whole, first % whole, format.codes.unit_bytes());
        let start = pointer(self.buffers[codes.0]).wrapping_add(codes.1 + first * bytes);
        for batch in pieces(0..columns, self.operand.batch()) {
            let wanted = (column + batch.start) * groups..((column + batch.end) * groups).max(1);
            let mut parameters = [View::default(); 3];
            for (view, (tiler, rows)) in parameters.iter_mut().zip(&mut self.parameters) {
                // SAFETY: the groups are those of columns in the domain, and the rows hold a batch's.
                let found = unsafe { tiler.apply([&(0..1), &wanted], *rows, &mut self.point) };
                *view = View { row_stride: found.lane_stride * *groups as isize, ..found }
                    .from(0, skipped / units);
            }
            for stream in streams {
                stream
                    .at(self.buffers, &self.point)
                    .from(0, wanted.len())
                    .prefetch(1, wanted.len());
            }
            let args = QuantizedArgs {
                format,
                codes: View::new(start, whole * bytes, bytes).from(batch.start, 0),
                parameters,
                group: [*units, units - skipped % units],
                columns: batch.len(),
                units: depth / UNIT,
            };
            visit(args, batch);
        }
    }

    /// Calls `visit` with each tile of `columns` by `depth` weights from `point` on, which has a lane for
    /// each column, and with its range among those.
    ///
    /// # Safety
    /// As for [`ReaderQuantized::batches`], and the depth is at most the slice.
    pub unsafe fn each(
        &mut self,
        point: &[i64],
        size: [usize; 2],
        mut visit: impl FnMut(View, Range<usize>),
    ) {
        let (tile, tile_rows, write) = (self.tile, self.tile_rows, self.operand.microkernels.write);
        // SAFETY: the caller's promise, and the tile holds each piece.
        unsafe {
            self.batches(point, size, |args, batch| {
                for piece in pieces(0..batch.len(), tile_rows) {
                    let (codes, parameters) = (
                        args.codes.from(piece.start, 0),
                        args.parameters.map(|it| it.from(piece.start, 0)),
                    );
                    write(&(
                        QuantizedArgs { codes, parameters, columns: piece.len(), ..args },
                        tile,
                    ));
                    visit(tile.transposed(), batch.start + piece.start..batch.start + piece.end);
                }
            })
        }
    }

    /// Writes to `c` the product of the row `a` with all of K of `columns` from `point` on.
    ///
    /// # Safety
    /// As for [`ReaderQuantized::each`]. Both rows are contiguous `f32`, and `c` is padded to
    /// [`QUANTIZED_COLUMNS`].
    pub unsafe fn dot(&mut self, point: &[i64], columns: usize, mut a: *mut u8, c: View) {
        const { assert!(CHUNK.is_multiple_of(QUANTIZED_COLUMNS)) };
        let Quantized { format, microkernels, depth, .. } = self.operand;
        // SAFETY: the caller's promise, and the tile's rows together hold one of A.
        unsafe {
            if let Some(order) = format.codes.dot_order() {
                for unit in 0..depth / UNIT {
                    let from = a.add(4 * UNIT * unit);
                    store(self.tile.start, unit, order.map(|at| load::<f32>(from, at.into())));
                }
                a = self.tile.start;
            }
            self.batches(point, [columns, *depth], |args, batch| {
                (microkernels.dot)(&(args, [a, c.at(0, batch.start)]))
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use rexla_ir::Minifloat;
    use rexla_runtime::Target;

    use super::*;
    use crate::Level;
    use crate::simd::{Codes, Integer};

    /// `values` computes `%v` from `%codes`.
    fn codes(codes: &str, values: &str) -> Option<Codes> {
        let text = format!(
            "graph main(%x: f32[2,64], %codes: {codes}, %s: f32[24,2,1]) {{
               %four = const value=4 : u8[]; %mask = const value=15 : u8[]; {values}
               %g = reshape %v : f32[24,2,32]; %m = multiply %g, %s; %w = reshape %m : f32[24,64]
               %y = dot %x, %w left=[1] right=[1]; return %y
             }}"
        );
        let module = rexla_ir::syntax::parse(&text.replace(';', "\n")).unwrap();
        let plan = rexla_compile::compile(&module, &Target::CPU).unwrap();
        let config = Config { level: Level::best(), threads: 1, shrink: 1 };
        Some(Quantized::recognize(&plan.kernels[0].kernel, config, 1)?.1.format.codes)
    }

    #[test]
    fn codes_are_known_by_their_values() {
        let bytes = |ty: &str| codes(&format!("{ty}[24,64]"), "%v = convert %codes : f32[24,64]");
        assert_eq!(bytes("s8"), Some(Codes::Bytes(Integer { mask: 255, flip: 128, bias: 128.0 })));
        assert_eq!(bytes("s4"), Some(Codes::Bytes(Integer { mask: 15, flip: 8, bias: 8.0 })));
        assert_eq!(bytes("f8_e4m3fn"), Minifloat::of(DType::F8E4M3).map(Codes::Floats));
        assert_eq!(bytes("s16"), None);

        let nibbles = |dims: &str, high: &str, doubled: &str| {
            let values = format!(
                "%low = bitwise_and %codes, %mask; %high = {high}; %both = concatenate %high, %low axis=2;
                 %v = convert %both : f32[{doubled}]"
            );
            codes(&format!("u8[{dims}]"), &values)
        };
        let with = |place: fn(usize) -> usize| {
            let integer = Integer { mask: 15, flip: 0, bias: 0.0 };
            Some(Codes::Nibbles(integer, std::array::from_fn(|at| place(at) as u8)))
        };
        let shift = "right_shift %codes, %four";
        assert_eq!(nibbles("24,32,1", shift, "24,32,2"), with(|at| at ^ 1));
        assert_eq!(nibbles("24,2,16", shift, "24,2,32"), with(|at| at % 16 * 2 + 1 - at / 16));
        let by_table = "%by = const value=[4,0] : u8[2]; %moved = right_shift %codes, %by;
            %f = bitwise_and %moved, %mask; %v = convert %f : f32[24,32,2]";
        assert_eq!(codes("u8[24,32,1]", by_table), with(|at| at ^ 1));
        for other in
            ["divide %codes, %four", "remainder %codes, %mask", "bitwise_and %codes, %four"]
        {
            assert_eq!(nibbles("24,32,1", other, "24,32,2"), None, "{other}");
        }
    }
}
