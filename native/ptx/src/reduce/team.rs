//! Joins the partial results of a team: by shuffles inside a warp, through shared memory across
//! warps. Every thread of the block takes part, and the order is fixed.

use rexla_ir::{BinaryOp, DType, Index};

use super::layout::Layout;
use crate::builder::{Builder, Guard, Place, Val, WARP};
use crate::index::split;

/// Values that cross warps between two barriers. It bounds shared memory at 32 KiB.
const SLOTS: usize = 8;

/// A thread's place in its block.
pub struct Team<'a> {
    b: &'a Builder,
    layout: &'a Layout,
    pub number: Index,
    pub member: Index,
}

impl<'a> Team<'a> {
    pub fn new(b: &'a Builder, layout: &'a Layout, thread: &Index) -> Self {
        let [number, member] = if layout.interleaved {
            let [member, number] = split(thread, [layout.members, layout.teams]);
            [number, member]
        } else {
            split(thread, [layout.teams, layout.members])
        };
        Self { b, layout, number, member }
    }

    /// Each partial result joined over the team, in those members for which `wanted` holds.
    /// `first` says that shared memory has not been used yet.
    pub fn join(&self, partials: &[(BinaryOp, Val)], wanted: Guard, first: bool) -> Vec<Val> {
        let b = self.b;
        let spacing = if self.layout.interleaved { self.layout.teams } else { 1 };
        let in_warp = (WARP / spacing).clamp(1, self.layout.members);
        let mut partials = partials.to_vec();
        for distance in (0..in_warp.ilog2()).map(|bit| spacing << bit) {
            for (op, value) in &mut partials {
                *value = b.binary(*op, *value, b.shuffle_xor(*value, distance));
            }
        }
        if in_warp == self.layout.members {
            return partials.into_iter().map(|(_, value)| value).collect();
        }
        let mut joined = Vec::new();
        for batch in
            partials.chunk_by(|x, y| x.1.dtype == y.1.dtype).flat_map(|run| run.chunks(SLOTS))
        {
            if !(first && joined.is_empty()) {
                b.barrier();
            }
            joined.extend(self.across_warps(batch, batch[0].1.dtype, in_warp, wanted));
        }
        joined
    }

    fn across_warps(
        &self,
        batch: &[(BinaryOp, Val)],
        dtype: DType,
        in_warp: i64,
        wanted: Guard,
    ) -> Vec<Val> {
        let (b, teams, warps) = (self.b, self.layout.teams, self.layout.members / in_warp);
        let scratch = b.shared_array(dtype, batch.len() as i64 * warps * teams);
        let cell =
            |slot: usize, warp: Index| (warp + slot as i64 * warps) * teams + self.number.clone();
        let values: Vec<Val> = batch.iter().map(|(_, value)| *value).collect();

        let [warp, lane] = split(&self.member, [warps, in_warp]);
        let own: Vec<Place> =
            (0..batch.len()).map(|slot| (cell(slot, warp.clone()), b.below(&lane, 1))).collect();
        b.store(scratch, &own, &values);
        b.barrier();
        b.when(wanted, &values, || {
            let total = |(slot, (op, _)): (usize, &(BinaryOp, Val))| {
                let all: Vec<Place> =
                    (0..warps).map(|warp| (cell(slot, warp.into()), None)).collect();
                pairwise(b, *op, &b.load(scratch, &all))
            };
            batch.iter().enumerate().map(total).collect()
        })
    }
}

/// Joins at least one value as a balanced tree.
pub fn pairwise(b: &Builder, op: BinaryOp, values: &[Val]) -> Val {
    if let [only] = values {
        return *only;
    }
    let (low, high) = values.split_at(values.len() / 2);
    b.binary(op, pairwise(b, op, low), pairwise(b, op, high))
}
