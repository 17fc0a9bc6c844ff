//! Skips the tiles of scores in which a mask leaves no weight, and changes no result.
//!
//! As on the CPU, the operands' magnitudes bound every score, and a logit is monotonic in its score. So
//! its values at the two ends of that range tell whether it can have a weight, whatever form the mask
//! has. One launch finds the magnitudes, and a second flags each tile. A block then narrows its loop to
//! the first and the last flagged tile, so the loop itself has no test, and loads nothing that it skips.

mod exponents;
mod flags;
mod magnitudes;

use std::ops::Range;

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, ValueId};
use rexla_ir::{CompareOp, DType, Index, Kernel};
use rexla_schedule::Span;

pub use self::exponents::{of_attention, of_chain};
use self::flags::Sample;
use super::scores::ByRow;
use super::softmax::butterfly;
use crate::body::{Body, Point};
use crate::builder::{Array, Builder, VECTOR_BYTES, Val, WARP};
use crate::index::{div_ceil, padded};
use crate::{Argument, Emitted, Error, Family, Gpu, Options};

/// The flags of one kernel's tiles, and what they are made from.
pub struct EmptyTiles<'a> {
    pub kernel: &'a Kernel,
    /// The query and the key of each score, and then any values, each with its two sides.
    pub operands: Vec<(ValueId, [Role; 2])>,
    /// The values that decide whether a tile is empty.
    pub roots: Vec<ValueId>,
    /// The rows and the keys of a tile, and the tiles along the keys.
    pub tile: [i64; 2],
    pub key_tiles: i64,
    /// The bytes of scratch memory that are taken.
    pub start: i64,
}

/// Whether the two launches cost little beside what they may save, since a bias alone saves nothing.
pub fn pays(kernel: &Kernel, family: Family, options: Options) -> bool {
    // Derived: reading the operands once more, and two launches, then each take about a tenth of the
    // family's time, or less.
    let (min_side, min_flops) = match family {
        Family::Fma => (256, 1 << 31),
        Family::Mma => (1024, 1 << 33),
        Family::Wgmma => (2048, 1 << 35),
    };
    let side = kernel.extent(Role::Left).min(kernel.extent(Role::Inner));
    options.always_skips || (side >= min_side && kernel.flops() >= min_flops)
}

/// The axes along which `roots` would vary if the scores did not.
pub fn axes_beside_scores(kernel: &Kernel, roots: impl IntoIterator<Item = ValueId>) -> AxisSet {
    let needed = kernel.slice(roots).into_iter();
    let indices = needed.flat_map(|id| kernel.value(id).scalar.indices());
    indices.fold(AxisSet::EMPTY, |all, index| all | index.axes())
}

impl EmptyTiles<'_> {
    /// Puts the launches that write the flags before those of `emitted`. `exponents` gives, for each
    /// score of a sample, numbers that the logarithm of its weight cannot all exceed.
    pub fn prepend(
        &self,
        emitted: &mut Emitted,
        gpu: &Gpu,
        options: Options,
        exponents: impl Fn(&Sample) -> Vec<ByRow>,
    ) -> Result<(), Error> {
        let [first, second] = [(); 2].map(|()| Builder::new(*gpu, options));
        let grid = magnitudes::emit(&Body::new(&first, self.kernel), self);
        let magnitudes = first.finish("rexla_attention_magnitudes".into(), grid)?;
        let grid = flags::emit(&Body::new(&second, self.kernel), self, exponents);
        let flags = second.finish("rexla_attention_flags".into(), grid)?;
        emitted.launches.splice(..0, [magnitudes, flags]);
        emitted.scratch_bytes =
            4 * (self.first_flag() + self.counts().iter().product::<i64>()) as u64;
        Ok(())
    }

    /// Of so many tiles along the keys from `corner` on, those from the first to the last that is not
    /// empty, or else just the last. It is the same in all threads.
    pub fn trim(
        &self,
        body: &Body,
        batch: &Point,
        [row_tile, first_tile]: [Index; 2],
        count: i64,
        thread: &Index,
    ) -> Range<Index> {
        let (b, entries, scratch) = (body.b, self.entries(), self.scratch(body.b));
        let axes = entries.axes.iter().zip(&entries.dims).map(|(&at, &dim)| Index::axis(at, dim));
        let entry = body.locate(batch, &Index::linearize(&axes.collect::<Vec<_>>(), &entries.dims));
        let row =
            Index::linearize(&[entry, row_tile, first_tile], &self.counts()) + self.first_flag();
        let none = [count - 1, 0].map(|it| Val::int(DType::S32, it));
        let ends = b.fold(div_ceil(count, WARP), &none, |round, ends| {
            let (tile, _) = b.clamp(&(round * WARP + thread.modulo(WARP)), count);
            let flag = b.load(scratch, &[(row + tile.clone(), None)])[0];
            let is_live = b.compare(CompareOp::NotEqual, flag, flag.like(0));
            let tile = b.resize(b.index(&tile), DType::S32);
            let widen = |(end, name)| b.select(is_live, b.extreme(name, end, tile), end);
            ends.into_iter().zip(["min", "max"]).map(widen).collect()
        });
        let [first, last] = [(ends[0], "min"), (ends[1], "max")]
            .map(|(end, name)| butterfly(b, 1..WARP, end, |x, y| b.extreme(name, x, y)));
        let [first, last] =
            [first, b.extreme("max", first, last)].map(|end| b.variable(b.uniform(end), count));
        first..last + 1
    }

    /// The `Outer` axes that have flags of their own. Heads mostly share a mask.
    fn entries(&self) -> Span {
        let (outer, used) = (
            self.kernel.axes_with(Role::Outer),
            axes_beside_scores(self.kernel, self.roots.clone()),
        );
        Span::new(self.kernel, outer.without(outer.without(used)))
    }

    /// The shape of the flags.
    fn counts(&self) -> [i64; 3] {
        let row_tiles = div_ceil(self.kernel.extent(Role::Left), self.tile[0]);
        [self.entries().extent(), row_tiles, self.key_tiles]
    }

    /// All scratch memory as words. The magnitudes come first, and then the flags.
    fn scratch(&self, b: &Builder) -> Array {
        b.buffer_parameter(Argument::Scratch(0), DType::U32)
    }

    fn first_magnitude(&self) -> i64 {
        padded(self.start, VECTOR_BYTES) / 4
    }

    fn first_flag(&self) -> i64 {
        self.first_magnitude() + magnitudes::blocks(self) * self.operands.len() as i64
    }
}
