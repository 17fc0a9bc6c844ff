//! The thread mapping of a reduction. It follows from the kernel alone, and so does the order of
//! every sum.

use rexla_ir::index::AxisSet;
use rexla_ir::{Index, Kernel};
use rexla_schedule::Span;

use super::packed::Packing;
use crate::builder::WARP;
use crate::index::div_ceil;

/// The most steps that add into one accumulator before a sum is blocked. Guessed.
const MAX_CHAIN: i64 = 256;

/// Axes that are not reduced, and the neighbouring points of them that one team takes.
#[derive(Clone)]
pub struct Side {
    pub span: Span,
    pub run: i64,
}

impl Side {
    pub fn runs(&self) -> i64 {
        div_ceil(self.span.extent(), self.run)
    }
}

/// Loop peeling for rows that do not start on a sector. The loop covers the sectors that lie inside
/// every row, and the points before and after those are the remainder.
#[derive(Clone)]
pub struct Peel {
    /// Where in memory a row starts.
    pub start: Index,
    /// Points in a sector.
    pub unit: i64,
    pub remainder: i64,
}

#[derive(Clone)]
pub struct Rotation {
    /// The access whose sectors count.
    pub lead: Index,
    /// Points in a sector.
    pub unit: i64,
}

/// A team of threads reduces a group of rows. Its members take turns along the rows, a step at a
/// time. `width`, `members` and `teams` are powers of two.
#[derive(Clone)]
pub struct Layout {
    /// A group is a run of each. The last moves fastest from one team to the next.
    pub sides: Vec<Side>,
    pub inner: Span,
    /// The vector width: neighbouring points of `inner` that a member takes in one step.
    pub width: i64,
    /// Threads in a team.
    pub members: i64,
    /// Teams in a block.
    pub teams: i64,
    /// Whether neighbouring threads are in different teams, because the rows lie side by side.
    pub interleaved: bool,
    /// Steps in one iteration of the loop. If that is all of them, the rows stay in registers.
    pub unroll: i64,
    /// Blocks that share a group's rows. With more than one, each pass is a launch.
    pub slices: i64,
    pub peel: Option<Peel>,
    /// For short rows that a block copies together.
    pub packing: Option<Packing>,
    /// For columns whose lines start inside sectors. A member is then a warp, and all of its lines
    /// are misaligned alike. It takes the block's columns from its first whole sector on, and wraps
    /// round to those before.
    pub rotation: Option<Rotation>,
}

impl Layout {
    /// With iterations of up to `limit` steps and of equal length, so that the last has few idle steps.
    pub fn unrolled(self, limit: i64) -> Self {
        let steps = self.steps();
        Self { unroll: div_ceil(steps, div_ceil(steps, limit)), ..self }
    }

    pub fn threads(&self) -> i64 {
        self.teams * self.members
    }

    pub fn groups(&self) -> i64 {
        self.sides.iter().map(Side::runs).product()
    }

    /// Blocks for each slice.
    pub fn blocks(&self) -> i64 {
        div_ceil(self.groups(), self.teams)
    }

    /// Rows in a group.
    pub fn rows(&self) -> i64 {
        self.sides.iter().map(|side| side.run).product()
    }

    /// Threads from one member of a team to the next.
    pub fn spacing(&self) -> i64 {
        if self.interleaved { self.teams } else { 1 }
    }

    /// Members of a team that share a warp.
    pub fn in_warp(&self) -> i64 {
        (WARP / self.spacing()).clamp(1, self.members)
    }

    /// The points of a row that the loop covers.
    pub fn swept(&self) -> i64 {
        self.inner.extent() - self.peel.as_ref().map_or(0, |peel| peel.remainder)
    }

    /// Steps along one slice of a row.
    pub fn steps(&self) -> i64 {
        div_ceil(self.swept(), self.width * self.members * self.slices)
    }

    /// Blocked summation along a slice: the number of blocks, and the iterations in each.
    pub fn sum_blocks(&self) -> [i64; 2] {
        let iterations = div_ceil(self.steps(), self.unroll);
        let length =
            if iterations * self.unroll <= MAX_CHAIN { iterations } else { iterations.isqrt() };
        [div_ceil(iterations, length), length]
    }

    pub fn iterations(&self) -> i64 {
        self.sum_blocks().iter().product()
    }

    /// A thread's points, if it takes `points` along its rows at a time.
    pub fn thread_tile(&self, points: i64) -> Vec<(AxisSet, i64)> {
        let sides = self.sides.iter().map(|side| (side.span.axis_set(), side.run));
        sides.chain([(self.inner.axis_set(), points)]).collect()
    }

    /// The registers of the widest reduction's accumulators.
    pub fn accumulator_words(&self, kernel: &Kernel) -> i64 {
        let reductions = kernel.values.iter().filter(|value| value.scalar.is_reduction());
        self.rows() * reductions.map(|value| value.dtype.bytes() as i64 / 4).max().unwrap_or(1)
    }
}
