//! Reduction heuristics: chooses a [`Layout`] that coalesces and has the occupancy to fill a card.
//! A GEMV is sized for the card at hand. Anything else is sized for a large one, so that every card adds in
//! the same order.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Skeleton};
use rexla_ir::{Atom, Kernel};
use rexla_schedule::Span;

use super::layout::{Layout, Peel, Rotation, Side};
use super::packed::Packing;
use super::window;
use crate::access::{Accesses, SECTOR_BYTES};
use crate::builder::{VECTOR_BYTES, WARP};
use crate::index::{div_ceil, power_above, power_below, power_dividing};
use crate::{Gpu, cost};

/// An H100's.
const LARGE_CARD_MULTIPROCESSORS: i64 = 132;

/// Block sizes. Guessed.
const SMALL_BLOCK: i64 = 64;
const USUAL_BLOCK: i64 = 256;
/// Derived: a block of this size still leaves each thread 128 registers.
pub const MAX_BLOCK: i64 = 512;

/// A line of the L1 cache.
const LINE_BYTES: i64 = 128;

/// Points that a thread should have at least, and may keep in registers between passes. Guessed.
const FEW_POINTS: i64 = 4;
const RESIDENT_POINTS: i64 = 32;

/// What a thread has in flight in a loop. Derived by Little's law: [`MAX_BLOCK`] of them on each
/// multiprocessor cover the latency of memory twice.
const BYTES_IN_FLIGHT: i64 = 128;

/// Registers for accumulators, and the shared memory through which a block joins them. Guessed.
const ACCUMULATOR_WORDS: i64 = 64;
const JOIN_BYTES: i64 = 32 << 10;

/// Derived: a multiprocessor reads about this much in the time that one more launch takes.
const BYTES_PER_LAUNCH: i64 = 256 << 10;
/// The most blocks that share a row. Guessed.
const MAX_SLICES: i64 = 64;

/// Rows of this many sectors are long enough to be aligned one by one. Guessed.
const LONG_ROW_SECTORS: i64 = 8;

/// For packed rows: the most points of a thread, the least block, and the most shared memory.
/// Guessed.
const PACKED_POINTS: i64 = 16;
const PACKED_BLOCK: i64 = 128;
const PACKED_BYTES: i64 = 32 << 10;

/// The width of a block of rotated columns. Derived: the sectors at its two edges add about 5%.
const ROTATED_BYTES: i64 = 4 * LINE_BYTES;

impl Layout {
    pub fn choose(kernel: &Kernel, gpu: &Gpu) -> Self {
        let inner = kernel.axes_with(Role::Inner);
        // A team takes all of a GEMM's short side, and so loads the other operand once.
        let short = [Role::Left, Role::Right].into_iter().min_by_key(|&role| kernel.extent(role));
        let held = Span::of(kernel, short.expect("there are two sides"));
        let all: AxisSet = (0..kernel.axes.len()).collect();
        let outer = Accesses::all(kernel).coalesced(all.without(inner | held.axis_set()));
        let layout = Self {
            sides: vec![Side { run: held.extent(), span: held }, Side { span: outer, run: 1 }],
            inner: Span::new(kernel, inner),
            width: 1,
            members: 1,
            teams: 1,
            interleaved: false,
            unroll: 1,
            slices: 1,
            peel: None,
            packing: None,
            rotation: None,
        };
        window::choose(kernel, &layout)
            .unwrap_or_else(|| Chooser::new(kernel, gpu, layout).choose())
    }
}

/// A layout with the short side and one other, and what decides the rest of it.
struct Chooser<'a> {
    kernel: &'a Kernel,
    layout: Layout,
    /// The accesses that move along the rows.
    along: Accesses<'a>,
    /// Those of them that also move from row to row, which are the traffic to memory.
    streamed: Accesses<'a>,
    /// What the streamed loads fetch for a point.
    bytes: i64,
    revisits: bool,
    /// The blocks that keep the card busy: one for nearly every multiprocessor.
    busy_blocks: i64,
}

impl<'a> Chooser<'a> {
    fn new(kernel: &'a Kernel, gpu: &Gpu, layout: Layout) -> Self {
        let multiprocessors = match kernel.skeleton {
            Skeleton::Contract => gpu.multiprocessors.max(1).into(),
            _ => LARGE_CARD_MULTIPROCESSORS,
        };
        let stream = |accesses: Accesses<'a>| {
            let fastest = layout.sides[1].span.axes.last().copied().into_iter().collect();
            accesses.moving_along(layout.inner.axis_set()).spanning(fastest)
        };
        Self {
            kernel,
            along: Accesses::all(kernel).moving_along(layout.inner.axis_set()),
            streamed: stream(Accesses::all(kernel)),
            bytes: stream(Accesses::loads(kernel, kernel.value_ids())).bytes().max(1),
            revisits: kernel.skeleton == Skeleton::Rows,
            busy_blocks: multiprocessors - multiprocessors / 32,
            layout,
        }
    }

    fn choose(mut self) -> Layout {
        if self.along.traffic(&self.outer().span) < self.along.traffic(&self.layout.inner) {
            if let Some(rotated) = self.rotated() {
                return rotated;
            }
            self.along_columns();
        } else {
            if let Some(packed) = self.packed() {
                return packed;
            }
            self.along_rows();
        }
        // Whole warps, since shuffles name all 32 lanes.
        let Layout { members, teams, .. } = self.layout;
        let is_large = self.layout.groups() * members >= self.busy_blocks * USUAL_BLOCK;
        self.layout.teams = teams.max(if is_large { USUAL_BLOCK } else { SMALL_BLOCK } / members);
        self.slice();
        while self.joined_bytes() > JOIN_BYTES {
            self.layout.teams /= 2;
        }
        let limit = (self.max_points() / self.layout.width).clamp(1, 32);
        self.layout.unrolled(limit)
    }

    /// The layout for many short rows that lie end to end and do not fill their sectors.
    fn packed(&self) -> Option<Layout> {
        let (length, mut layout) = (self.layout.inner.extent(), self.layout.clone());
        let row_bytes = length * self.streamed.widest();
        // A row that is one vector is as good as a part of a longer one.
        let is_ragged = row_bytes % SECTOR_BYTES != 0 && VECTOR_BYTES % row_bytes != 0;
        let is_short = row_bytes < LONG_ROW_SECTORS * SECTOR_BYTES;
        if !is_ragged || !is_short || layout.rows() > 1 || layout.groups() < WARP {
            return None;
        }
        let (packing, points) =
            (Packing::find(self.kernel, &layout), self.max_points().min(PACKED_POINTS));
        layout.width = self.along.vector_width(&layout.inner, points.min(power_dividing(length)));
        layout.members = power_above(div_ceil(length, points));
        layout.teams = (PACKED_BLOCK / layout.members).max(SECTOR_BYTES);
        layout.unroll = layout.steps();
        // A team is then inside a warp, and joins with no shared memory of its own.
        let suits = layout.threads() <= self.max_block()
            && packing.count() == self.streamed.count().max(1)
            && layout.teams * length * self.streamed.bytes() <= PACKED_BYTES;
        suits.then_some(Layout { packing: Some(packing), ..layout })
    }

    /// The layout for one pass down columns whose lines do not start on a vector. Its blocks are
    /// wide, so there must be enough columns, or lines enough for slices, to fill a card.
    fn rotated(&self) -> Option<Layout> {
        let (bytes, length) = (self.streamed.widest(), self.layout.inner.extent());
        let (lead, columns) = (self.streamed.direct_indices().next()?, &self.outer().span);
        let pitch = lead.stride(*self.layout.inner.axes.last()?)? * bytes;
        let (members, run) = (MAX_BLOCK / WARP, ROTATED_BYTES / (WARP * bytes));
        let is_odd = pitch % VECTOR_BYTES != 0 && pitch * members % SECTOR_BYTES == 0;
        let is_wide =
            lead.stride(*columns.axes.last()?)? == 1 && *columns.dims.last()? >= WARP * run;
        if !is_odd || !is_wide || self.revisits || self.layout.rows() > 1 {
            return None;
        }
        let rotation = Some(Rotation { lead: lead.clone(), unit: SECTOR_BYTES / bytes });
        let mut layout =
            Layout { members, teams: WARP, interleaved: true, rotation, ..self.layout.clone() };
        layout.sides[1].run = run;
        let holds = |&steps: &i64| cost::fits_thread(self.kernel, &layout.thread_tile(steps));
        // An element takes a register, however narrow it is.
        let in_flight = BYTES_IN_FLIGHT / (self.bytes.max(4) * run);
        let limit = (1..=in_flight.max(1)).rev().find(holds)?;
        if layout.accumulator_words(self.kernel) > ACCUMULATOR_WORDS / 4
            || length < FEW_POINTS * members
        {
            return None;
        }
        if layout.blocks() > self.busy_blocks / 2 {
            return Some(layout.unrolled(limit));
        }
        if length * ROTATED_BYTES <= BYTES_PER_LAUNCH {
            return None;
        }
        // Few enough slices that their partial results add about 3%, and the fewest idle steps.
        let slices = div_ceil(2 * self.busy_blocks, layout.blocks())
            .min(MAX_SLICES)
            .min(length * bytes / 256);
        (div_ceil(3 * slices, 4)..=slices)
            .map(|slices| Layout { slices, ..layout.clone() }.unrolled(limit))
            .min_by_key(|layout| layout.slices * layout.iterations() * layout.unroll)
    }

    /// Part of a warp, a warp or several for each row, by its length.
    fn along_rows(&mut self) {
        // What does not move from row to row, such as the vector of a GEMM, serves several.
        if !self.revisits && self.streamed.count() < self.along.count() {
            let span = &self.outer().span;
            let unbroken = match span.dims[..] {
                [_, .., fastest] => power_dividing(fastest),
                _ => span.extent(),
            };
            self.take_run(power_below(unbroken.min(span.extent() / (2 * self.busy_blocks)).min(4)));
        }
        let (length, limit) = (self.layout.inner.extent(), self.max_points());
        self.layout.width =
            self.along.vector_width(&self.layout.inner, limit.min(power_dividing(length)));
        self.peel(limit);

        let (width, groups) = (self.layout.width, self.layout.groups());
        let for_each = |points: i64| power_above(div_ceil(self.layout.swept(), points.max(width)));
        // A team reads whole lines, or whole sectors if that leaves a member two vectors of a short
        // row.
        let vector = width * self.streamed.widest();
        let min_members = match vector {
            VECTOR_BYTES.. => {
                for_each(2 * width).clamp(SECTOR_BYTES / VECTOR_BYTES, LINE_BYTES / VECTOR_BYTES)
            }
            _ => (LINE_BYTES / vector).min(WARP),
        };
        let to_fill = power_above(div_ceil(self.busy_blocks * MAX_BLOCK, groups)).max(min_members);
        // Rows that stay in registers leave room for more blocks, and a loop has a few iterations.
        let longest = match self.revisits {
            true => limit.min(BYTES_IN_FLIGHT / 2 / self.bytes),
            false => 4 * limit,
        };
        let members = for_each(FEW_POINTS).min(to_fill).max(for_each(longest));
        // A block for each row must not overflow the grid.
        self.layout.members =
            members.min(if groups > i32::MAX.into() { WARP } else { self.max_block() });
    }

    /// Peels the ends off a long unaligned row, so that the loop's vectors are aligned.
    fn peel(&mut self, limit: i64) {
        let (inner, bytes) = (&self.layout.inner, self.streamed.widest());
        let (&[axis], Some(lead)) = (&inner.axes[..], self.streamed.direct_indices().next()) else {
            return;
        };
        let (unit, full) = (SECTOR_BYTES / bytes, VECTOR_BYTES / bytes);
        // Vectors would spread the threads of any other access over more sectors.
        let agreeing = self.along.direct_indices().filter(|index| *index == lead).count();
        let agrees = agreeing == self.along.count();
        // Rows that start on a vector do not give their vectors up for this.
        let is_odd = inner.extent() % if agrees { unit } else { full } != 0
            && inner.extent() >= LONG_ROW_SECTORS * unit;
        if !is_odd || self.layout.rows() > 1 || lead.stride(axis) != Some(1) {
            return;
        }
        let start = lead.substitute(&|atom| match atom {
            Atom::Axis { axis: other, .. } if *other == axis => 0.into(),
            _ => atom.clone().into(),
        });
        self.layout.width = if agrees { full.min(limit) } else { 1 };
        self.layout.peel = Some(Peel { start, unit, remainder: unit + inner.extent() % unit });
    }

    /// Neighbouring threads take neighbouring columns, and split them only as far as they must.
    fn along_columns(&mut self) {
        let (columns, length) = (self.outer().span.extent(), self.layout.inner.extent());
        self.layout.interleaved = true;
        self.take_run(self.along.vector_width(&self.outer().span, power_dividing(columns)));
        let limit = self.max_points();
        self.layout.width = self
            .along
            .vector_width(&self.layout.inner, limit.min(FEW_POINTS).min(power_dividing(length)));

        let groups = self.layout.groups();
        let to_fill = power_above(div_ceil(self.busy_blocks * MAX_BLOCK, groups));
        let to_stay = if self.revisits { power_above(div_ceil(length, limit)) } else { 1 };
        let members = to_fill.min(power_below(length / FEW_POINTS)).max(to_stay);
        // Narrower blocks reach more multiprocessors, and their columns fit shared memory.
        let suits = |&block_bytes: &i64| {
            let teams = self.teams_across(block_bytes);
            div_ceil(groups, teams) >= self.busy_blocks
                && (block_bytes <= LINE_BYTES || teams * members <= self.max_block())
                && !(self.revisits && block_bytes * length > 96 << 10)
        };
        // Lines that start inside a sector cost each block one more, so those blocks stay wide.
        let is_aligned = columns * self.streamed.widest() % SECTOR_BYTES == 0;
        let narrowest = if is_aligned { SECTOR_BYTES } else { LINE_BYTES };
        let block_widths = [4 * LINE_BYTES, 2 * LINE_BYTES, LINE_BYTES, LINE_BYTES / 2];
        let block_bytes = block_widths.into_iter().find(suits).unwrap_or(narrowest).max(narrowest);
        self.layout.teams = self.teams_across(block_bytes);
        self.layout.members = members.min(self.max_block() / self.layout.teams);
    }

    /// Shares the rows between more blocks, if there are few or they are one sector wide, and they
    /// would take longer than the launches that this adds.
    fn slice(&mut self) {
        let Layout { teams, members, interleaved, ref inner, .. } = self.layout;
        let rows = teams.min(self.layout.groups()) * self.outer().run;
        let launches = self.kernel.passes().len() as i64;
        let worth =
            inner.extent().saturating_mul(rows * self.bytes) / (launches * BYTES_PER_LAUNCH + 1);
        let is_narrow = interleaved && teams < self.teams_across(2 * SECTOR_BYTES);
        let is_sparse = self.layout.blocks() <= self.busy_blocks / 2;
        if !(is_sparse && worth >= 1 || is_narrow && worth >= 2) {
            return;
        }
        if interleaved {
            self.layout.teams = self.teams_across(LINE_BYTES).max(teams);
            self.layout.members = members.min(self.max_block() / self.layout.teams);
        }
        self.layout.slices = div_ceil(2 * self.busy_blocks, self.layout.blocks()).min(MAX_SLICES);
    }

    fn outer(&self) -> &Side {
        &self.layout.sides[1]
    }

    /// Gives each team `run` neighbouring rows, or as many as its threads can hold.
    fn take_run(&mut self, run: i64) {
        self.layout.sides[1].run = run;
        while self.outer().run > 1
            && (self.layout.accumulator_words(self.kernel) > ACCUMULATOR_WORDS
                || !cost::fits_thread(self.kernel, &self.layout.thread_tile(1)))
        {
            self.layout.sides[1].run /= 2;
        }
    }

    /// The most points along its rows that a thread should have at a time.
    fn max_points(&self) -> i64 {
        let limit = if self.revisits { RESIDENT_POINTS } else { BYTES_IN_FLIGHT / self.bytes };
        let mut halves =
            std::iter::successors(Some(power_below(limit / self.outer().run)), |points| {
                Some(points / 2)
            });
        let holds = |&points: &i64| {
            points == 1 || cost::fits_thread(self.kernel, &self.layout.thread_tile(points))
        };
        halves.find(holds).expect("halving reaches 1")
    }

    fn max_block(&self) -> i64 {
        let is_heavy = self.layout.accumulator_words(self.kernel) > ACCUMULATOR_WORDS / 4;
        if is_heavy { USUAL_BLOCK } else { MAX_BLOCK }
    }

    /// Interleaved teams that span `bytes` of memory.
    fn teams_across(&self, bytes: i64) -> i64 {
        let teams = bytes / (self.outer().run * self.streamed.widest());
        teams.clamp(1, USUAL_BLOCK).min(power_above(self.layout.groups()))
    }

    /// The partial results of one reduction that cross the warps of a block.
    fn joined_bytes(&self) -> i64 {
        let warps = self.layout.members / self.layout.in_warp();
        let words = self.layout.teams * self.layout.accumulator_words(self.kernel);
        if warps > 1 { 4 * warps * words } else { 0 }
    }
}
