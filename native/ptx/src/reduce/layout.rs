//! How the threads of a block share rows. It follows from the kernel alone, and so does the order
//! of every sum.

use rexla_ir::Kernel;
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Skeleton};

use crate::access::{Accesses, Span};
use crate::builder::{Grid, WARP};
use crate::cost;
use crate::index::{div_ceil, power_above, power_below, power_dividing};

/// Threads that keep a large card busy.
const BUSY_THREADS: i64 = 1 << 16;
const USUAL_BLOCK: i64 = 256;
/// A block of this size still leaves each thread 128 registers.
const LARGEST_BLOCK: i64 = 512;

/// Points that a thread should have at least, has in flight in a loop, and may keep in registers.
const FEW_POINTS: i64 = 4;
const LOOP_POINTS: i64 = 16;
const RESIDENT_POINTS: i64 = 32;

/// A team of threads reduces a group of rows. Its members take turns along the rows, a step at a
/// time. All counts but the extents and `unroll` are powers of two.
pub struct Layout {
    /// The axes whose points are shared out between teams.
    pub outer: Span,
    /// The short side of a product. Each team takes all of it, and loads the other operand once.
    pub held: Span,
    pub inner: Span,
    /// Neighbouring points of `outer` in a team's group.
    pub outer_lanes: i64,
    /// Neighbouring points of `inner` that a member takes in one step.
    pub inner_lanes: i64,
    pub members: i64,
    /// Teams in a block.
    pub teams: i64,
    /// Whether neighbouring threads are in different teams, because `outer` is what is contiguous.
    pub interleaved: bool,
    /// Steps in one trip of the loop. If that is all of them, the rows stay in registers.
    pub unroll: i64,
}

impl Layout {
    pub fn choose(kernel: &Kernel) -> Self {
        let inner = kernel.axes_with(Role::Inner);
        let short = if kernel.extent(Role::Left) <= kernel.extent(Role::Right) {
            Role::Left
        } else {
            Role::Right
        };
        let all: AxisSet = (0..kernel.axes.len()).collect();
        let mut layout = Self {
            outer: Accesses::all(kernel).coalesced(all.without(inner | kernel.axes_with(short))),
            held: Span::of(kernel, short),
            inner: Span::new(kernel, inner),
            outer_lanes: 1,
            inner_lanes: 1,
            members: 1,
            teams: 1,
            interleaved: false,
            unroll: 1,
        };
        let copies = cost::copies(kernel, kernel.value_ids()).min(RESIDENT_POINTS);
        let copies = power_below(copies / layout.held.extent());
        let accesses = Accesses::all(kernel).moving_along(inner);
        if accesses.traffic(&layout.outer) < accesses.traffic(&layout.inner) {
            layout.along_columns(&accesses, copies, kernel.skeleton == Skeleton::Rows);
        } else {
            layout.along_rows(&accesses, copies);
        }

        // Whole warps, since shuffles name all 32 lanes.
        let needed = power_above(layout.groups()) * layout.members;
        layout.teams = layout.teams.max(needed.clamp(WARP, USUAL_BLOCK) / layout.members);
        let lanes = layout.outer_lanes * layout.inner_lanes;
        if layout.steps() * lanes <= copies {
            layout.unroll = layout.steps();
        } else {
            // Trips of equal length, so that the last one has few idle steps.
            let trips = div_ceil(layout.steps(), power_below(copies.min(LOOP_POINTS) / lanes));
            layout.unroll = div_ceil(layout.steps(), trips);
        }
        layout
    }

    pub fn grid(&self) -> Grid {
        Grid { blocks: div_ceil(self.groups(), self.teams), threads: self.teams * self.members }
    }

    /// Trips of the loop along a row.
    pub fn trips(&self) -> i64 {
        div_ceil(self.steps(), self.unroll)
    }

    fn groups(&self) -> i64 {
        self.outer.extent() / self.outer_lanes
    }

    fn steps(&self) -> i64 {
        div_ceil(self.inner.extent(), self.inner_lanes * self.members)
    }

    /// Part of a warp, a warp or several for each row, by its length.
    fn along_rows(&mut self, accesses: &Accesses, copies: i64) {
        let length = self.inner.extent();
        self.inner_lanes = accesses.lanes(&self.inner, copies.min(power_dividing(length)));
        let for_each = |points: i64| power_above(div_ceil(length, points.max(self.inner_lanes)));
        let to_fill = power_above(div_ceil(BUSY_THREADS, self.groups())).max(WARP);
        let members = for_each(FEW_POINTS).min(to_fill).max(for_each(copies.min(LOOP_POINTS)));
        // A block for each row must not overflow the grid.
        self.members =
            members.min(if self.groups() > i32::MAX.into() { WARP } else { LARGEST_BLOCK });
    }

    /// Neighbouring threads take neighbouring columns, and split them only as far as they must.
    fn along_columns(&mut self, accesses: &Accesses, copies: i64, revisits: bool) {
        let (columns, length) = (self.outer.extent(), self.inner.extent());
        self.interleaved = true;
        self.outer_lanes = accesses.lanes(&self.outer, copies.min(power_dividing(columns)));
        // With few columns, narrower blocks reach more multiprocessors.
        let width = if columns >= 4096 { WARP } else { WARP / 2 };
        self.teams = (width / self.outer_lanes).min(power_above(self.groups()));
        let to_fill = power_above(div_ceil(BUSY_THREADS, self.groups()));
        let to_stay =
            if revisits { power_above(div_ceil(length * self.outer_lanes, copies)) } else { 1 };
        let members = to_fill.min(power_below(length / FEW_POINTS)).max(to_stay);
        self.members = members.min(LARGEST_BLOCK / self.teams);
    }
}
