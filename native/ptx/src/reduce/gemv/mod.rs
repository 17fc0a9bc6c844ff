//! GEMVs in one launch: the parts of a `Gemv` kernel, or a product of a few rows with quantised weights.
//!
//! Each part has its range of blocks. A block first does the reductions that the vectors need, such as a
//! norm's. Its teams then sweep along their columns of the weights. A thread loads whole vectors of packed
//! words, and dequantises them a few weights at a time.

mod choose;
mod vectors;

use std::borrow::Cow;

use rexla_ir::kernel::{Role, Scalar, Skeleton, ValueId};
use rexla_ir::{BinaryOp, DType, Index, Kernel};

use self::choose::THREADS;
use self::vectors::Vectors;
use super::Schedule;
use super::layout::Layout;
use super::sweep::blocked_fold;
use super::team::Team;
use crate::body::{Body, Point};
use crate::builder::{Builder, Grid, Packed, Place, Val};
use crate::weights::Weights;
use crate::{Emitted, Error, Gpu, Options};

/// Points along the depth whose weights are in registers as floats at once.
const STRIP: usize = 8;

/// With more sums than this in a thread, a block has a multiprocessor's registers to itself.
const MAX_SHARED_SUMS: i64 = 32;

/// The kernel with its weights on the right, if this module has its schedule.
pub fn oriented(kernel: &Kernel) -> Option<Cow<'_, Kernel>> {
    let mut kernel = Cow::Borrowed(kernel);
    if kernel.skeleton != Skeleton::Contract {
        return (kernel.skeleton == Skeleton::Gemv).then_some(kernel);
    }
    if kernel.extent(Role::Left) > kernel.extent(Role::Right) {
        kernel.to_mut().swap_factors();
    }
    let (_, [_, weights]) = kernel.dots().next()?;
    (kernel.is_gemv() && Weights::new(&kernel, &[weights]).is_quantized()).then_some(kernel)
}

pub fn emit(kernel: &Kernel, gpu: &Gpu, options: Options) -> Result<Emitted, Error> {
    let b = Builder::new(*gpu, options);
    let whole = Body::new(&b, kernel);
    let parts = kernel.gemv_parts();
    let size = |part: &Kernel| part.dots().count() as f64 * part.extent(Role::Right) as f64;
    let total: f64 = parts.iter().map(size).sum();
    let choose = |part| choose::layout(part, f64::from(gpu.multiprocessors) * size(part) / total);
    let layouts: Vec<Layout> = parts.iter().map(choose).collect();
    let sums = parts.iter().zip(&layouts).map(|(part, it)| part.dots().count() as i64 * it.rows());
    b.min_blocks_per_sm(if sums.max() > Some(MAX_SHARED_SUMS) { 1 } else { 2 });

    let grid = Grid { blocks: layouts.iter().map(Layout::blocks).sum(), threads: THREADS };
    let (block, thread) = b.block_and_thread(grid);
    let mut first = 0;
    for (kernel, layout) in parts.iter().zip(layouts) {
        let (own, blocks) = (block.clone() + -first, layout.blocks());
        b.only_if(b.below(&own, blocks), || {
            let body = &Body { b: &b, kernel, buffers: whole.buffers.clone() };
            let schedule = Schedule { body, layout, blocks, open_groups: None };
            emit_part(&schedule, &b.variable(b.materialize(b.index(&own)), blocks), &thread);
        });
        first += blocks;
    }
    b.finish("rexla_gemv".into(), grid).map(Emitted::from)
}

fn emit_part(schedule: &Schedule, block: &Index, thread: &Index) {
    let Schedule { body, layout, .. } = schedule;
    let (b, Layout { inner, width, members, unroll, .. }) = (body.b, layout);
    let (dots, operands): (Vec<ValueId>, Vec<ValueId>) =
        body.kernel.dots().map(|(id, [_, weights])| (id, weights)).unzip();
    let vectors = Vectors::new(body, layout, thread);
    let group = |team: &Index| schedule.group(&(block.clone() * layout.teams + team.clone()));
    let mut team = Team::new(b, layout, thread.clone());
    let (run, own) = (layout.sides[1].run, group(&team.number));
    let columns: Vec<Point> = (0..run).map(|column| schedule.row(&own, &column.into())).collect();

    let zeros = vec![Val::float(DType::F32, 0.0); dots.len() * layout.rows() as usize];
    let add = |_, x, y| b.add(x, y);
    let sums = blocked_fold(b, layout, &zeros, add, |iteration, mut sums| {
        let vector =
            |step: i64| (iteration.clone() * *unroll + step) * *members + team.member.clone();
        let steps = (0..*unroll).map(|step| b.clamp_vector(&vector(step), *width, inner.extent()));
        let places: Vec<Place> = steps.flatten().collect();
        let mut points = body.spread(&columns, inner, &places);
        // A point that was clamped is inside the weights too.
        points.iter_mut().for_each(|point| point.guard = None);
        let loaded = load_weights(body, &operands, &points);
        let unpacked = |at: usize| {
            let mut point = points[at].clone();
            point.reduced.extend(loaded.iter().map(|(id, elements)| (*id, b.unpack(elements[at]))));
            point
        };
        vectors.stage(&iteration);
        for step in (0..places.len()).step_by(*width as usize) {
            let mut next = sums.clone();
            let length = STRIP.min(*width as usize);
            for first in (step..step + *width as usize).step_by(length) {
                let strip = first..first + length;
                let rows = vectors.read(&team.member, strip.clone(), &places);
                let is_in_strip = |at: &usize| strip.contains(&(at % places.len()));
                let points: Vec<Point> =
                    (0..points.len()).filter(is_in_strip).map(unpacked).collect();
                let values = body.evaluate(&points, operands.iter().copied());
                let pairs = operands.iter().flat_map(|&weights| {
                    let columns = values[weights].chunks(length);
                    rows.chunks(length)
                        .flat_map(move |row| columns.clone().map(move |it| (row, it)))
                });
                for (sum, (row, column)) in next.iter_mut().zip(pairs) {
                    *sum = row.iter().zip(column).fold(*sum, |sum, (&x, &w)| b.mul_add(x, w, sum));
                }
            }
            sums =
                next.iter().zip(sums).map(|(&it, old)| b.select(places[step].1, it, old)).collect();
        }
        sums
    });
    vectors.release();
    let each = sums.chunks(layout.rows() as usize);
    let partials: Vec<_> = each.map(|own| (BinaryOp::Add, own.to_vec())).collect();
    schedule.finish(&dots, &team.reduce_scatter(&partials), group);
}

/// What `operands` load at each of `points`. All loads of one buffer are made together, so that the
/// products of a part share vectors. A lookup by code waits for its code.
fn load_weights(
    body: &Body,
    operands: &[ValueId],
    points: &[Point],
) -> Vec<(ValueId, Vec<Packed>)> {
    let (kernel, dependence) = (body.kernel, body.kernel.dependence());
    let buffer_of = |id: ValueId| match kernel.value(id).scalar {
        ref load @ Scalar::Load { buffer, .. } => {
            let varies =
                |it: &ValueId| dependence[it.index()].intersects(kernel.axes_with(Role::Inner));
            (!load.operands().iter().any(varies)).then_some((buffer, id))
        }
        _ => None,
    };
    let values = kernel.slice(operands.iter().copied()).into_iter();
    let mut loads: Vec<(usize, ValueId)> = values.filter_map(buffer_of).collect();
    loads.sort_unstable();
    let mut loaded = Vec::new();
    for loads in loads.chunk_by(|a, b| a.0 == b.0) {
        let places: Vec<Place> = loads.iter().flat_map(|it| body.sources(points, it.1).1).collect();
        let elements = body.b.load_packed(body.buffers[loads[0].0], &places);
        loaded.extend(
            loads.iter().zip(elements.chunks(points.len())).map(|(it, own)| (it.1, own.to_vec())),
        );
    }
    loaded
}
