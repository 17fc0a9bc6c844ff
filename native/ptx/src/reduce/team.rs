//! Combines the partial results of a team, the threads that share a row: by butterfly shuffles
//! inside a warp, and through shared memory across warps. Every thread of the block takes part, and
//! the order is fixed.

use rexla_ir::{BinaryOp, Index};

use super::layout::Layout;
use crate::builder::{Builder, Guard, Place, Val, tree};
use crate::index::split;

/// Rows that [`Team::all_reduce`] passes across warps between two barriers. Guessed.
const ROWS_AT_ONCE: i64 = 8;

/// For each reduction, its operation and a partial result for each of a team's rows.
pub type Partials = [(BinaryOp, Vec<Val>)];

/// A thread's place in its block.
pub struct Team<'a> {
    b: &'a Builder,
    layout: &'a Layout,
    thread: Index,
    pub number: Index,
    pub member: Index,
    /// Where columns are rotated: which of the block's columns each of the thread's rows is.
    pub columns: Option<Vec<Index>>,
    has_used_shared: bool,
}

/// A row of some team of the block, which this thread finishes where the guard holds.
pub struct Share {
    pub team: Index,
    pub row: Index,
    pub guard: Guard,
    /// For each reduction.
    pub totals: Vec<Val>,
}

impl<'a> Team<'a> {
    pub fn new(b: &'a Builder, layout: &'a Layout, thread: Index) -> Self {
        let [number, member] = if layout.interleaved {
            let [member, number] = split(&thread, [layout.members, layout.teams]);
            [number, member]
        } else {
            split(&thread, [layout.teams, layout.members])
        };
        Self { b, layout, thread, number, member, columns: None, has_used_shared: false }
    }

    /// The most shared memory that [`Team::all_reduce`] uses: a multiple of the widest access.
    pub fn joining_bytes(layout: &Layout) -> i64 {
        let cells = layout.rows().min(ROWS_AT_ONCE) * layout.threads() / layout.in_warp();
        8 * cells.max(2)
    }

    /// Each partial result joined over the team, in those members for which `wanted` holds.
    pub fn all_reduce(&mut self, partials: &Partials, wanted: Guard) -> Vec<Vec<Val>> {
        let b = self.b;
        let mut partials = partials.to_vec();
        for distance in self.distances() {
            for (op, values) in &mut partials {
                values.iter_mut().for_each(|x| *x = b.binary(*op, *x, b.shuffle_xor(*x, distance)));
            }
        }
        let join = |(op, values): (BinaryOp, Vec<Val>)| {
            let batches = values.chunks(ROWS_AT_ONCE as usize);
            batches.flat_map(|batch| self.across_warps(op, batch, wanted)).collect()
        };
        partials.into_iter().map(join).collect()
    }

    /// Joins the partial results so that each row ends up in one thread, which spreads the work of
    /// joining and what follows it. The first share's guard holds wherever another's does.
    pub fn reduce_scatter(&mut self, partials: &Partials) -> Vec<Share> {
        let (b, mut partials) = (self.b, partials.to_vec());
        let (mut first, mut guard) = (Index::default(), None);
        // Two lanes swap halves of their rows, for as long as those can be halved.
        for (bit, distance) in self.distances().enumerate() {
            let upper = self.member.quotient(1 << bit).modulo(2);
            let (is_lower, rows) = (b.below(&upper, 1), partials[0].1.len());
            let half = if rows % 2 == 0 { rows / 2 } else { 0 };
            for (op, values) in &mut partials {
                let pick = |x: Val, y: Val| if x == y { x } else { b.select(is_lower, x, y) };
                let swap = |(&low, &high): (&Val, &Val)| {
                    b.binary(*op, pick(low, high), b.shuffle_xor(pick(high, low), distance))
                };
                *values = values.iter().zip(&values[half..]).map(swap).collect();
            }
            match half {
                0 => guard = b.both(guard, is_lower),
                _ => first = first + upper * half as i64,
            }
        }
        let own = 0..partials[0].1.len() as i64;
        if self.warps() == 1 {
            let share = |at: i64| Share {
                team: self.number.clone(),
                row: first.clone() + at,
                guard,
                totals: partials.iter().map(|(_, values)| values[at as usize]).collect(),
            };
            return own.map(share).collect();
        }

        let (teams, rows) = (self.layout.teams, self.layout.rows());
        let results: Vec<Place> = (0..teams * rows)
            .step_by(self.layout.threads() as usize)
            .map(|first| b.clamp(&(self.thread.clone() + first), teams * rows))
            .collect();
        let share = |(result, guard): &Place| {
            let [row, team] = match self.columns {
                Some(_) => [result.modulo(rows), result.quotient(rows)],
                None => split(result, [rows, teams]),
            };
            Share { team, row, guard: *guard, totals: Vec::new() }
        };
        let mut shares: Vec<Share> = results.iter().map(share).collect();
        let own: Vec<Index> = self.columns.clone().unwrap_or_else(|| {
            own.map(|at| (first.clone() + at) * teams + self.number.clone()).collect()
        });
        let cells: Vec<Index> = results.iter().map(|(cell, _)| cell.clone()).collect();
        for (op, values) in &partials {
            let totals =
                self.exchange(*op, teams * rows, (&own, guard, values), (&cells, results[0].1));
            shares.iter_mut().zip(totals).for_each(|(share, total)| share.totals.push(total));
        }
        shares
    }

    /// Lanes from a member to those that it joins with inside its warp.
    fn distances(&self) -> impl Iterator<Item = i64> + use<> {
        let spacing = self.layout.spacing();
        (0..self.layout.in_warp().ilog2()).map(move |bit| spacing << bit)
    }

    fn warps(&self) -> i64 {
        self.layout.members / self.layout.in_warp()
    }

    fn across_warps(&mut self, op: BinaryOp, values: &[Val], wanted: Guard) -> Vec<Val> {
        if self.warps() == 1 {
            return values.to_vec();
        }
        let rows = values.len() as i64;
        let cells: Vec<Index> = (0..rows).map(|row| self.number.clone() * rows + row).collect();
        let leads = self.b.below(&self.member.modulo(self.layout.in_warp()), 1);
        self.exchange(op, self.layout.teams * rows, (&cells, leads, values), (&cells, wanted))
    }

    /// Each of a team's warps has `size` cells of shared memory. A thread writes values to some of
    /// its warp's, and gets the cells that it wants joined over the warps.
    fn exchange(
        &mut self,
        op: BinaryOp,
        size: i64,
        (own, writes, values): (&[Index], Guard, &[Val]),
        (wanted, reads): (&[Index], Guard),
    ) -> Vec<Val> {
        let (b, warps) = (self.b, self.warps());
        let shared = b.shared_array(values[0].dtype, warps * size);
        if std::mem::replace(&mut self.has_used_shared, true) {
            b.barrier();
        }
        let warp = self.member.quotient(self.layout.in_warp());
        let places: Vec<Place> =
            own.iter().map(|cell| (warp.clone() * size + cell.clone(), writes)).collect();
        b.store(shared, &places, values);
        b.barrier();
        b.when(reads, &vec![values[0]; wanted.len()], || {
            let of_warps = |cell: &Index| -> Vec<Place> {
                (0..warps).map(|warp| (cell.clone() + warp * size, None)).collect()
            };
            let all = b.load(shared, &wanted.iter().flat_map(of_warps).collect::<Vec<_>>());
            all.chunks(warps as usize).map(|values| pairwise(b, op, values)).collect()
        })
    }
}

/// Joins at least one value as a balanced tree.
pub fn pairwise(b: &Builder, op: BinaryOp, values: &[Val]) -> Val {
    tree(values, &|x, y| b.binary(op, x, y))
}
