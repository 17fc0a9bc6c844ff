//! Chooses the [`Layout`] of one part, by an estimate of its time on its share of the multiprocessors.
//!
//! The rates are derived from NVIDIA's descriptions of recent chips, and the other factors are guessed.

use rexla_ir::Kernel;
use rexla_ir::kernel::{Role, ValueId};
use rexla_schedule::Span;

use super::vectors::staged_cells;
use crate::access::SECTOR_BYTES;
use crate::cost;
use crate::index::power_dividing;
use crate::reduce::layout::{Layout, Side};
use crate::weights::{Footprint, Weights};

/// All parts have blocks of one size.
pub const THREADS: i64 = 256;

/// For one iteration of a thread: the most weights, multiplications, instructions that dequantise, registers
/// of loaded weights, and elements of the rows that it loads for itself.
const MAX_WEIGHTS: i64 = 128;
const MAX_MULTIPLICATIONS: i64 = 512;
const MAX_DEQUANTIZING: i64 = 3072;
const MAX_LOADED_REGISTERS: i64 = 36;
const MAX_DIRECT_ELEMENTS: i64 = 32;

const MAX_SUMS: i64 = 64;

/// In `f32`. Every card has this much shared memory for a block.
const MAX_SHARED_CELLS: i64 = 10 << 10;

/// What a multiprocessor does in a cycle: instructions of one thread, its share of the memory's bytes, and
/// the bytes that it can take while others are idle.
const INSTRUCTIONS_PER_CYCLE: f64 = 128.0;
const BYTES_PER_CYCLE: f64 = 14.0;
const PEAK_BYTES_PER_CYCLE: f64 = 20.0;

/// The factor for each halving of a thread's loads from a whole vector, which keeps fewer bytes in flight.
const NARROW_LOAD_SLOWDOWN: f64 = 1.25;

const LATENCY_CYCLES: f64 = 700.0;
const RESIDENT_BLOCKS: f64 = 2.0;

struct Part<'a> {
    weights: Weights<'a>,
    dots: i64,
    passes: i64,
    /// Instructions for an element of the rows, and for one of each dot's weights together.
    vector_cost: i64,
    weights_cost: i64,
    multiprocessors: f64,
}

pub fn layout(kernel: &Kernel, multiprocessors: f64) -> Layout {
    let [rows, columns, inner] =
        [Role::Left, Role::Right, Role::Inner].map(|it| Span::of(kernel, it));
    let (vectors, operands): (Vec<ValueId>, Vec<ValueId>) =
        kernel.dots().map(|(_, [vector, weights])| (vector, weights)).unzip();
    let dependence = kernel.dependence();
    let cost_along = |roots: &[ValueId], spans: &[&Span]| {
        let varies =
            |id: &ValueId| spans.iter().all(|it| dependence[id.index()].intersects(it.axis_set()));
        cost::operations(kernel, kernel.slice(roots.iter().copied()).into_iter().filter(varies))
    };
    let part = Part {
        weights: Weights::new(kernel, &operands),
        dots: operands.len() as i64,
        passes: kernel.passes().len() as i64 - 1,
        vector_cost: cost_along(&vectors, &[&inner]),
        weights_cost: cost_along(&operands, &[&inner, &columns]),
        multiprocessors,
    };
    // Neighbouring threads follow the side along which the weights lie, a vector each.
    let [deep, wide] = [&inner, &columns].map(|span| part.weights.vector_along(span));
    let interleaved = wide.1 > deep.1;
    let (max_width, max_run) = match interleaved {
        true => (power_dividing(inner.extent()).min(MAX_DIRECT_ELEMENTS), wide.0),
        false => (deep.0, columns.extent().min(8)),
    };
    let plain = Layout {
        sides: vec![
            Side { run: rows.extent(), span: rows },
            Side { span: columns.clone(), run: 1 },
        ],
        inner: inner.clone(),
        width: 1,
        members: THREADS,
        teams: 1,
        interleaved,
        unroll: 1,
        slices: 1,
        peel: None,
        packing: None,
        rotation: None,
    };
    let mut best = (f64::INFINITY, plain.clone());
    for (width, run) in powers(max_width).flat_map(|it| powers(max_run).map(move |run| (it, run))) {
        if width * run * part.dots > MAX_WEIGHTS {
            continue;
        }
        let footprint = part.weights.footprint(&[(&inner, width), (&columns, run)]);
        let halvings = if interleaved { max_run / run } else { max_width / width }.ilog2();
        let slowdown = NARROW_LOAD_SLOWDOWN.powi(halvings as i32);
        for members in powers(THREADS) {
            let mut layout = Layout { width, members, teams: THREADS / members, ..plain.clone() };
            layout.sides[1].run = run;
            let holds = |&unroll: &i64| part.fits(&Layout { unroll, ..layout.clone() }, footprint);
            let Some(limit) = (1..=32).take_while(holds).last() else { continue };
            let layout = layout.unrolled(limit);
            if let cycles = slowdown * part.cycles(&layout, footprint)
                && cycles < best.0
            {
                best = (cycles, layout);
            }
        }
    }
    best.1
}

fn powers(limit: i64) -> impl Iterator<Item = i64> {
    (0..=limit.ilog2()).rev().map(|power| 1 << power)
}

impl Part<'_> {
    fn fits(&self, layout: &Layout, step: Footprint) -> bool {
        let (rows, along) = (layout.sides[0].run, layout.width * layout.unroll);
        let (points, staged) = (along * layout.sides[1].run, staged_cells(layout));
        let joined = layout.members / layout.in_warp() * layout.teams * layout.rows();
        points * self.dots <= MAX_WEIGHTS
            && points * self.dots * rows <= MAX_MULTIPLICATIONS
            && points * self.weights_cost <= MAX_DEQUANTIZING
            && step.registers * layout.unroll <= MAX_LOADED_REGISTERS
            && (staged > 0 || rows * along <= MAX_DIRECT_ELEMENTS)
            && layout.rows() * self.dots <= MAX_SUMS
            && (rows * staged).max(joined) <= MAX_SHARED_CELLS
    }

    fn cycles(&self, layout: &Layout, step: Footprint) -> f64 {
        let Layout { width, members, teams, unroll, interleaved, ref inner, ref sides, .. } =
            *layout;
        let (rows, run, iterations) = (sides[0].run, sides[1].run, layout.iterations());
        // The cost of an operation allows for two instructions.
        let vectors = match staged_cells(layout) {
            0 => (rows * width * self.vector_cost) as f64 / 2.0,
            _ => (rows * width) as f64 * (1.0 + self.vector_cost as f64 / teams as f64),
        };
        let each_step = vectors
            + (width * run * (self.weights_cost / 2 + self.dots * rows) + 8 * step.requests + 4)
                as f64;
        let reducing = (self.passes * rows * self.vector_cost) as f64 * inner.extent() as f64 / 2.0;
        let joining = (self.dots * layout.rows() * 4 + 100) as f64;
        let instructions =
            THREADS as f64 * ((iterations * unroll) as f64 * each_step + joining) + reducing;

        let size = self.weights.bytes_per_point();
        let adjacent = size * if interleaved { teams * run } else { members * width } as f64;
        let waste = match adjacent / SECTOR_BYTES as f64 {
            4.0.. => 1.0,
            2.0.. => 1.1,
            sectors => 1.25 / sectors.clamp(1.0 / 32.0, 1.0),
        };
        let columns = (teams * run).min(sides[1].span.extent()) * self.dots;
        let bytes = size * waste * columns as f64 * inner.extent() as f64;

        let blocks = layout.blocks() as f64 / self.multiprocessors;
        let alone = (instructions / INSTRUCTIONS_PER_CYCLE).max(bytes / PEAK_BYTES_PER_CYCLE);
        let waits = (blocks / RESIDENT_BLOCKS).ceil() * (iterations + self.passes) as f64;
        let busy = [blocks.ceil() * alone, blocks * bytes / BYTES_PER_CYCLE];
        // Arithmetic and memory overlap, but not wholly.
        busy[0].max(busy[1]) + busy[0].min(busy[1]) / 4.0 + waits * LATENCY_CYCLES / 2.0
    }
}
