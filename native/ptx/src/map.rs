//! The schedules of a `Map`: each thread takes one vector of points, or one patch of a transpose.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::Role;
use rexla_ir::limits::MAX_ELEMENTS;
use rexla_ir::{Atom, CompareOp, Index, Kernel};

use crate::access::{Accesses, Span};
use crate::body::Body;
use crate::builder::{Grid, Place};
use crate::cost;
use crate::index::{div_ceil, power_dividing, split};

const THREADS: i64 = 256;

/// Threads along each side of a transposed tile, and the most points that one takes along a side.
const TILE: i64 = 8;
const PATCH: i64 = 4;

pub fn emit(body: &Body) -> Grid {
    let kernel = body.kernel;
    let copies = cost::copies(kernel, kernel.value_ids());
    if is_flat(kernel) {
        return flat(body, copies);
    }
    let is_long = |axis: &usize| kernel.axes[*axis].extent >= TILE;
    let last = kernel.axes.len().checked_sub(1).filter(is_long);
    let across = last.and_then(|last| Accesses::all(kernel).transposed_to(last)).filter(is_long);
    match across.zip(last) {
        Some((across, last)) => transposed(body, [across, last], copies),
        None => linear(body, copies),
    }
}

/// Whether the body means the same for any extent of its one axis.
fn is_flat(kernel: &Kernel) -> bool {
    let is_plain =
        |term: &(Atom, i64)| matches!(term, (Atom::Axis { .. }, 1) | (Atom::Value { .. }, _));
    kernel.axes.len() == 1 && kernel.indices().flat_map(Index::terms).all(is_plain)
}

/// A vector load does not make up for stores that leave gaps between threads.
fn lanes(kernel: &Kernel, span: &Span, copies: i64) -> i64 {
    Accesses::all(kernel).lanes(span, Accesses::stores(kernel).lanes(span, copies))
}

/// A thread for each whole vector, then one for each point that is left.
fn linear_grid(points: i64, lanes: i64) -> Grid {
    Grid { blocks: div_ceil(points / lanes + points % lanes, THREADS), threads: THREADS }
}

/// Stores at the `lanes` points from `first` on.
fn visit(body: &Body, span: &Span, first: Index, lanes: i64) {
    let places: Vec<Place> = (0..lanes).map(|lane| (first.clone() + lane, None)).collect();
    body.store(&body.spread(&[body.origin()], span, &places), &body.kernel.stores);
}

/// [`linear`] with the extent as a parameter: the text is written for the greatest there can be.
fn flat(body: &Body, copies: i64) -> Grid {
    let (b, points) = (body.b, body.kernel.extent(Role::Outer));
    let span = Span { axes: vec![0], dims: vec![MAX_ELEMENTS] };
    let lanes = lanes(body.kernel, &span, copies);
    let (block, thread) = b.block_and_thread(Grid { blocks: i32::MAX.into(), threads: THREADS });
    let id = b.index(&(block * THREADS + thread));

    let count = b.scalar_parameter(points);
    let vectors = b.index(&b.variable(count, MAX_ELEMENTS + 1).quotient(lanes));
    let has_vector = b.compare(CompareOp::Less, id, vectors);
    let vector = b.variable(id, MAX_ELEMENTS / lanes);
    b.only_if(Some(has_vector), || visit(body, &span, vector * lanes, lanes));
    if lanes > 1 {
        let at = b.mul_add(vectors, id.like(lanes - 1), id);
        let has_point = b.and(b.not(has_vector), b.compare(CompareOp::Less, at, count));
        b.only_if(Some(has_point), || visit(body, &span, b.variable(at, MAX_ELEMENTS), 1));
    }
    linear_grid(points, lanes)
}

/// Threads follow the domain in its order, which is that of the stores.
fn linear(body: &Body, copies: i64) -> Grid {
    let (b, span) = (body.b, Span::of(body.kernel, Role::Outer));
    let lanes = lanes(body.kernel, &span, copies);
    let (vectors, left) = (span.extent() / lanes, span.extent() % lanes);
    let grid = linear_grid(span.extent(), lanes);
    let (block, thread) = b.block_and_thread(grid);
    let id = block * THREADS + thread;

    b.only_if(b.below(&id, vectors), || {
        visit(body, &span, b.variable(b.index(&id), vectors) * lanes, lanes);
    });
    if left > 0 {
        let past = id + -vectors;
        b.only_if(b.below(&past, left), || {
            visit(body, &span, b.variable(b.index(&past), left) + vectors * lanes, 1);
        });
    }
    grid
}

/// For accesses that are contiguous along different axes. A warp covers a rectangle of the two, so
/// it uses whole sectors both ways, and a thread transposes its patch in registers.
fn transposed(body: &Body, axes: [usize; 2], copies: i64) -> Grid {
    let (b, kernel) = (body.b, body.kernel);
    let others = kernel.axes_with(Role::Outer).without(axes.into_iter().collect());
    let others = Span::new(kernel, others);
    let [rows, columns] = axes.map(|axis| Span::new(kernel, AxisSet::of(axis)));
    let patch = |span: &Span, most: i64| {
        Accesses::all(kernel).lanes(span, most.min(PATCH).min(power_dividing(span.extent())))
    };
    let width = patch(&columns, copies);
    let height = patch(&rows, copies / width);

    let (down, along) =
        (div_ceil(rows.extent(), TILE * height), div_ceil(columns.extent(), TILE * width));
    let tiles = others.extent() * down * along;
    let per_block = THREADS / (TILE * TILE);
    let grid = Grid { blocks: div_ceil(tiles, per_block), threads: THREADS };
    let (block, thread) = b.block_and_thread(grid);
    let [tile, y, x] = split(&thread, [per_block, TILE, TILE]);
    let (tile, guard) = b.clamp(&(block * per_block + tile), tiles);
    let [other, tile_y, tile_x] = split(&tile, [others.extent(), down, along]);

    let points = [body.moved(&body.origin(), &others, &(other, guard))];
    let points =
        body.spread(&points, &rows, &b.clamp_lanes(&(tile_y * TILE + y), height, rows.extent()));
    let places = b.clamp_lanes(&(tile_x * TILE + x), width, columns.extent());
    body.store(&body.spread(&points, &columns, &places), &kernel.stores);
    grid
}
