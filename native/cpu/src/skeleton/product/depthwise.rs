//! Direct depthwise convolution. Channels share no input, so there is no GEMM to reduce it to.
//!
//! A task is a tile whose lanes run along the output's memory: channels, or a line of the image.
//! Taps that differ by whole rows and lanes of the tile share a *plane*, which is a padded copy of
//! the input with a halo. A task keeps those planes of the one before it that it needs again. Each
//! result is one chain of multiply-adds over the taps.

use rexla_host::interrupt::Pacer;
use rexla_ir::Kernel;
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};
use rexla_schedule::Gemm;

use super::affine::{AffineLoad, Offset};
use super::tiling::{Tiler, Tiling, take_rows};
use crate::arena::Arena;
use crate::pool::Tasks;
use crate::simd::{self, CHUNK, CopyFn, DepthwiseArgs, DepthwiseMicrokernel, TAP_ROWS, TapRun};
use crate::skeleton::config::Config;
use crate::skeleton::grid::{Grid, Point, divide, even_piece, piece};
use crate::skeleton::matrix::Matrix;

/// The largest tile. Guessed: 16 KiB of `f32` results, about half of an L1.
const MAX_TILE_LANES: usize = 128;
const MAX_TILE_ELEMENTS: usize = 4096;

/// The most rows or lanes by which the taps of a plane differ. Guessed.
const MAX_HALO: usize = 12;

struct Plane {
    /// That of its first tap.
    place: Offset,
    /// The rows and lanes by which it is larger than a tile.
    halo: [usize; 2],
    /// For each tap, where it starts in the plane, and the place of its weight.
    taps: Vec<([usize; 2], Offset)>,
}

/// Sorts the taps into planes, within which those on consecutive rows follow each other.
fn planes(
    axes: usize,
    taps: &Grid,
    input: &AffineLoad,
    weights: &AffineLoad,
    [row, lane]: [Offset; 2],
) -> Vec<Plane> {
    let (mut planes, mut point) = (Vec::<Plane>::new(), Point::from_elem(0, axes));
    let shifts = || (0..=MAX_HALO).flat_map(|lanes| (0..=MAX_HALO).map(move |rows| [rows, lanes]));
    for tap in 0..taps.count {
        taps.place(tap, &mut point);
        let (place, weight) = (input.change(&point), weights.change(&point));
        let shared = planes.iter_mut().find_map(|plane| {
            let start = shifts().find(|it| plane.place + row * it[0] + lane * it[1] == place)?;
            Some((plane, start))
        });
        if let Some((plane, start)) = shared {
            plane.halo = [0, 1].map(|side| plane.halo[side].max(start[side]));
            plane.taps.push((start, weight));
        } else {
            planes.push(Plane { place, halo: [0; 2], taps: vec![([0; 2], weight)] });
        }
    }
    planes.iter_mut().for_each(|it| it.taps.sort_by_key(|&([row, lane], _)| (lane, row)));
    planes
}

impl Plane {
    /// Whether taps read all four corners, so that all of the plane lies in the input.
    fn is_spanned(&self) -> bool {
        let [rows, lanes] = self.halo;
        let is_read = |corner| self.taps.iter().any(|&(start, _)| start == corner);
        [[rows, 0], [0, lanes], [rows, lanes]].into_iter().all(is_read)
    }

    fn runs(&self) -> impl Iterator<Item = TapRun> {
        let columns = self.taps.chunk_by(|(a, _), (b, _)| *b == [a[0] + 1, a[1]]);
        let runs = columns.flat_map(|column| column.chunks(TapRun::MAX_TAPS));
        runs.map(|run| TapRun { start: run[0].0, taps: run.len() })
    }
}

pub(crate) struct Depthwise {
    axes: usize,
    others: Grid,
    /// The operands, with their steps along the rows and the lanes.
    input: (AffineLoad, [Offset; 2]),
    weights: (AffineLoad, [Offset; 2]),
    planes: Vec<Plane>,
    /// Each run of taps with its plane.
    runs: Vec<(usize, TapRun)>,
    /// Rows and lanes in a tile.
    size: [usize; 2],
    epilogue: Tiling,
    output: Option<Matrix>,
    microkernel: DepthwiseMicrokernel,
    copier: CopyFn,
}

impl Depthwise {
    /// `None` if the kernel is not of this kind.
    pub fn new(kernel: &Kernel, config: Config) -> Option<Self> {
        let level = config.level;
        let (Gemm { dot, operands, sides, .. }, axes) = (Gemm::new(kernel), kernel.axes.len());
        let inner = rexla_schedule::Window::of(kernel).filter(|_| sides[0] == 1)?.taps.axis_set();
        let grid = |axes: AxisSet| Grid::new(kernel, axes.iter(), &[]);
        let (taps, right) = (grid(inner), kernel.axes_with(Role::Right));
        let (weights, input) =
            (AffineLoad::of(kernel, operands[0])?, AffineLoad::of(kernel, operands[1])?);
        let kept = (0..axes).collect::<AxisSet>().without(inner);
        let across = kept.iter().find(|&axis| kernel.stores[0].index.stride(axis) == Some(1))?;
        let down = right.without(AxisSet::of(across)).iter().next_back()?;
        let sides = [Some(down), Some(across)];
        let (input_steps, weight_steps) = (input.steps(sides)?, weights.steps(sides)?);
        let microkernel = DepthwiseMicrokernel::new(level, input.dtype, kernel.value(dot).dtype)?;
        let planes = planes(axes, &taps, &input, &weights, input_steps);
        // With no overlap between windows, this is a GEMV.
        let is_plain = planes.len() == taps.count && !input.is_bounded();
        if is_plain || weights.dtype != input.dtype || !planes.iter().all(Plane::is_spanned) {
            return None;
        }
        let [rows, lanes] = [down, across].map(|axis| grid(AxisSet::of(axis)));
        let width = even_piece(lanes.count, config.sized(MAX_TILE_LANES), CHUNK);
        let height = even_piece(
            rows.count,
            config.sized(MAX_TILE_ELEMENTS) / width.next_multiple_of(CHUNK),
            TAP_ROWS,
        );
        let numbered = planes.iter().enumerate();
        Some(Self {
            others: grid(kept.without(AxisSet::of(down) | AxisSet::of(across))),
            runs: numbered.flat_map(|(at, it)| it.runs().map(move |run| (at, run))).collect(),
            size: [height, width],
            epilogue: Tiling::after(kernel, config, (dot, None), [&rows, &lanes], [height, width]),
            output: Matrix::stored(kernel, dot, &rows, &lanes),
            copier: simd::copy_fn(level, input.dtype.bytes()),
            input: (input, input_steps),
            weights: (weights, weight_steps),
            axes,
            planes,
            microkernel,
        })
    }

    /// See [`crate::skeleton::estimate`].
    pub fn estimate(&self) -> f64 {
        let [height, width] = self.size.map(|it| it as f64);
        let taps: usize = self.planes.iter().map(|plane| plane.taps.len()).sum();
        let tap = 24.0 + 0.048 * height * self.size[1].next_multiple_of(CHUNK) as f64;
        let copies = if self.input.1[1].index == 1 { 0.0 } else { 0.15 * self.planes.len() as f64 };
        self.tasks() as f64 * (120.0 + taps as f64 * tap + height * width * (0.25 + copies))
    }

    /// Tiles down and across.
    fn tiles(&self) -> [usize; 2] {
        [0, 1].map(|side| self.epilogue.grids[side].count.div_ceil(self.size[side]))
    }

    pub fn tasks(&self) -> usize {
        self.others.count * self.tiles()[0] * self.tiles()[1]
    }

    /// # Safety
    /// As for [`crate::skeleton::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
        let Self { input: (image, image_steps), weights: (filter, filter_steps), planes, .. } =
            self;
        let ([height, width], bytes) = (self.size, image.dtype.bytes());
        let halo = [0, 1].map(|side| planes.iter().map(|it| it.halo[side]).max().unwrap_or(0));
        let pitch = height.next_multiple_of(TAP_ROWS) + halo[0];
        let input = take_rows(scratch, planes.len() * pitch, width + halo[1], bytes)?;
        let weights =
            take_rows(scratch, planes.iter().map(|it| it.taps.len()).sum(), width, bytes)?;
        let sums = take_rows(scratch, height, width, self.epilogue.bytes)?;
        let mut epilogue = Tiler::new(&self.epilogue, buffers, scratch)?;
        let point = &mut Point::from_elem(0, self.axes)[..];
        let ([down, _], grids) = (self.tiles(), &self.epilogue.grids);
        // For each plane, its first row in `input`, and the place and size of what is there.
        let mut slots: Vec<_> = (0..planes.len()).map(|at| (at * pitch, None)).collect();
        let (mut runs, mut held) = (Vec::with_capacity(self.runs.len()), None);
        let mut pacer = Pacer::default();
        for task in tasks {
            pacer.step(height * width * self.runs.len());
            let (tile, other) = divide(task, self.others.count);
            let (column, row) = divide(tile, down);
            let (rows, lanes) =
                (piece(row, height, grids[0].count), piece(column, width, grids[1].count));
            let (block, size) = ([&rows, &lanes], [rows.len(), lanes.len()]);
            self.others.place(other, point);
            self.epilogue.place(block, point);
            let (origin, first) = (image.at(point), filter.at(point));
            let output =
                self.output.as_ref().filter(|_| size[1].is_multiple_of(self.microkernel.unit));
            let out = output.map_or(sums, |output| output.at(buffers, point));
            // SAFETY: the tile is this task's, each element of a plane lies between some that taps
            // read, and the scratch memory is sized for any tile.
            unsafe {
                if held.replace((first, size[1])) != Some((first, size[1])) {
                    for (tap, &(_, place)) in planes.iter().flat_map(|it| &it.taps).enumerate() {
                        let (from, to) = ((first + place, *filter_steps), weights.from(tap, 0));
                        filter.copy(self.copier, buffers, from, to, [1, size[1]]);
                    }
                }
                for (at, Plane { place, halo, .. }) in planes.iter().enumerate() {
                    let wanted = (origin + *place, [size[0] + halo[0], size[1] + halo[1]]);
                    if let Some(kept) = slots[at..].iter().position(|it| it.1 == Some(wanted)) {
                        slots.swap(at, at + kept);
                    } else {
                        let to = input.from(slots[at].0, 0);
                        image.copy(self.copier, buffers, (wanted.0, *image_steps), to, wanted.1);
                        slots[at].1 = Some(wanted);
                    }
                }
                runs.clear();
                runs.extend(self.runs.iter().map(
                    |&(plane, TapRun { start: [row, lane], taps })| TapRun {
                        start: [slots[plane].0 + row, lane],
                        taps,
                    },
                ));
                let args = DepthwiseArgs {
                    input,
                    runs: &runs,
                    weights,
                    out,
                    rows: size[0],
                    lanes: size[1],
                };
                (self.microkernel.run)(&args);
                if output.is_none() {
                    epilogue.finish(block, sums, point);
                }
            }
        }
        Ok(())
    }
}
