//! A GEMM chain's sizes, and the matrices that its blocks keep in shared memory.

use std::ops::Deref;

use rexla_ir::kernel::{Role, ValueId};
use rexla_ir::{DType, Kernel};
use rexla_schedule::{ChainMask, GemmChain, narrow_type};

use super::staging::Staging;
use crate::attention::masking::{EmptyTiles, axes_beside_scores};
use crate::attention::training::score_element;
use crate::cost;
use crate::tensor::Source;

/// A matrix with a head for each row or for each column.
#[derive(Clone, Copy)]
pub struct Operand {
    pub value: ValueId,
    pub roles: [Role; 2],
    /// Its type in shared memory, if the tensor cores read it.
    pub element: DType,
}

pub struct Problem<'a> {
    view: GemmChain<'a>,
    /// The query and the key of each score, and then the values that are none of those keys.
    pub operands: Vec<Operand>,
    /// For each sum, the operand that is its value.
    pub values: Vec<usize>,
    pub batches: i64,
    pub rows: i64,
    pub columns: i64,
    pub depth: i64,
    pub features: i64,
    /// A rough count of the instructions that make the weights of one row and column.
    pub weight_cost: i64,
    /// The most weights of each sum that one thread should compute at once.
    pub max_unroll: i64,
    /// Present if its blocks skip the tiles that this leaves empty.
    pub skipped: Option<ChainMask>,
}

impl<'a> Deref for Problem<'a> {
    type Target = GemmChain<'a>;

    fn deref(&self) -> &GemmChain<'a> {
        &self.view
    }
}

impl<'a> Problem<'a> {
    pub fn new(kernel: &'a Kernel) -> Self {
        let (view, mut operands, mut values) = (GemmChain::new(kernel), Vec::new(), Vec::new());
        for score in &view.scores {
            let element = score_element(kernel, [score.query, score.key]);
            for (value, side) in [(score.query, Role::Left), (score.key, Role::Inner)] {
                operands.push(Operand { value, roles: [side, Role::Depth], element });
            }
        }
        for sum in &view.sums {
            values.push(view.score_with_value_of(sum).map_or(operands.len(), |at| 2 * at + 1));
            if values.last() == Some(&operands.len()) {
                let element = narrow_type(kernel, &[sum.value]).unwrap_or(DType::F32);
                let roles = [Role::Inner, Role::Right];
                operands.push(Operand { value: sum.value, roles, element });
            }
        }

        // What belongs to one row or one column is shared by several weights, and costs little.
        let stored = view.weight_stores().flat_map(|store| store.operands());
        let mut own = kernel.slice(view.sums.iter().map(|sum| sum.weight).chain(stored));
        let (dependence, sides) = (kernel.dependence(), [Role::Left, Role::Inner]);
        own.retain(|id| {
            sides.iter().all(|&it| dependence[id.index()].intersects(kernel.axes_with(it)))
        });
        let [batches, rows, columns, depth, features] =
            [Role::Outer, Role::Left, Role::Inner, Role::Depth, Role::Right]
                .map(|role| kernel.extent(role));
        Self {
            view,
            operands,
            values,
            batches,
            rows,
            columns,
            depth,
            features,
            weight_cost: cost::operations(kernel, own.iter().copied()),
            max_unroll: 2 * cost::max_unroll(kernel, own),
            skipped: None,
        }
    }

    /// `element` is `f32` or the operand's own.
    pub fn source(&self, operand: usize, element: DType) -> Source<'a> {
        let Operand { value, roles, .. } = self.operands[operand];
        Source::new(self.kernel, value, element, roles)
    }

    /// The chain's mask, if there is no store to do where it leaves no weight.
    pub fn skippable_mask(&self) -> Option<ChainMask> {
        // The greatest logit varies along the queries, so only a mask can add the keys.
        let is_masked = |mask: &ChainMask| {
            let axes = axes_beside_scores(self.kernel, [mask.exponential]);
            [Role::Left, Role::Inner]
                .iter()
                .all(|&side| axes.intersects(self.kernel.axes_with(side)))
        };
        self.mask().filter(|mask| is_masked(mask) && self.weight_stores().next().is_none())
    }

    /// `None` if no tile is skipped.
    pub fn empty_tiles(&self, staging: &Staging) -> Option<EmptyTiles<'a>> {
        (self.skipped.is_some() && staging.iterations(self) > 1).then(|| EmptyTiles {
            kernel: self.kernel,
            operands: self.operands.iter().map(|it| (it.value, it.roles)).collect(),
            roots: self.sums.iter().map(|sum| sum.weight).collect(),
            tile: [staging.rows, staging.columns],
            key_tiles: staging.iterations(self),
            start: 0,
        })
    }

    /// The type in which the tensor cores take a sum's operands. Weights that are `f32` become TF32
    /// even beside 16-bit values: `f16` would lose a gradient's range, and `bf16` its precision.
    pub fn sum_element(&self, sum: usize) -> DType {
        let of_values = self.operands[self.values[sum]].element;
        let is_alike = narrow_type(self.kernel, &[self.sums[sum].weight]) == Some(of_values);
        if is_alike { of_values } else { DType::F32 }
    }
}
