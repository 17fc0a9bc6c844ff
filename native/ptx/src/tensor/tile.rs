//! The swizzled layout of an operand in shared memory, from which `ldmatrix` and `wgmma` read
//! without bank conflicts.
//!
//! A tile is lines of elements, cut into panels up to 128 bytes wide. Within a panel the index of
//! each 16-byte chunk is XORed with the line's number, so that eight lines hold any one chunk in
//! different banks. This is the swizzle that TMA and `wgmma` use, so one layout serves all
//! families.

use rexla_ir::{DType, Index};

use super::step;
use crate::builder::{Array, Builder, Descriptor, VECTOR_BYTES, Val};
use crate::index::{power_dividing, split};

/// The widest line of a panel: one word in each bank.
pub const LINE_BYTES: i64 = 128;

/// Which axis is contiguous in a tile: MN-major (the side) or K-major (the depth).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Major {
    Mn,
    K,
}

impl Major {
    /// Turns a pair for side and depth into one for across the lines and along them, or back.
    pub fn orient<T>(self, [side, depth]: [T; 2]) -> [T; 2] {
        match self {
            Self::K => [side, depth],
            Self::Mn => [depth, side],
        }
    }
}

/// One or more stages of an operand, one after another.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub element: DType,
    pub major: Major,
    /// Along the side, a multiple of 16, and along the depth, a multiple of a step.
    pub extents: [i64; 2],
    /// The byte of shared memory where the first stage starts: a multiple of 128, or for Hopper's
    /// instructions of 1,024.
    pub start: i64,
    pub stages: i64,
}

/// A stage is `[panels, lines, line_length]` elements, before the swizzle.
pub struct Shape {
    pub panels: i64,
    pub lines: i64,
    pub line_length: i64,
}

impl Tile {
    pub fn stage_bytes(&self) -> i64 {
        self.extents[0] * self.extents[1] * self.size()
    }

    /// The byte after the last stage.
    pub fn end(&self) -> i64 {
        self.start + self.stages * self.stage_bytes()
    }

    /// The same memory, with the side and the depth exchanged.
    pub fn transposed(&self) -> Self {
        let major = if self.major == Major::K { Major::Mn } else { Major::K };
        Self { major, extents: [self.extents[1], self.extents[0]], ..*self }
    }

    /// The array that cells are elements of.
    pub fn array(&self, b: &Builder) -> Array {
        b.shared_array(self.element, self.end() / self.size())
    }

    pub fn shape(&self) -> Shape {
        let [lines, length] = self.major.orient(self.extents);
        let line_length = power_dividing(length).min(LINE_BYTES / self.size());
        Shape { panels: length / line_length, lines, line_length }
    }

    /// Where the element at a position along the side and the depth is.
    pub fn cell(&self, b: &Builder, stage: &Index, position: [Index; 2]) -> Index {
        let (chunk, line_length) = (VECTOR_BYTES / self.size(), self.shape().line_length);
        let chunks = line_length / chunk;
        let [line, along] = self.major.orient(position.clone());
        let key = line.quotient(LINE_BYTES / VECTOR_BYTES / chunks).modulo(chunks);
        let swizzled = xor(b, &along.modulo(line_length).quotient(chunk), &key, chunks);
        self.line_start(stage, position) + swizzled * chunk + along.modulo(chunk)
    }

    /// The first cell of the line of the panel that holds a position.
    pub fn line_start(&self, stage: &Index, position: [Index; 2]) -> Index {
        let Shape { panels, lines, line_length } = self.shape();
        let [line, along] = self.major.orient(position);
        ((stage.clone() * panels + along.quotient(line_length)) * lines + line) * line_length
            + self.start / self.size()
    }

    /// For `wgmma`: the step at a position, which is at a multiple of 8 lines. Lines must be 128 bytes.
    pub fn descriptor(&self, b: &Builder, stage: &Index, position: [Index; 2]) -> Descriptor {
        let Shape { lines, line_length, .. } = self.shape();
        let [_, along] = self.major.orient(position.clone());
        let cell = self.line_start(stage, position) + along.modulo(line_length);
        b.descriptor(self.array(b), &cell, (self.major == Major::Mn).then(|| lines * LINE_BYTES))
    }

    /// The left fragment of `mma` for 16 rows of one step, from `corner` on.
    pub fn left(&self, b: &Builder, stage: &Index, corner: [Index; 2], lane: &Index) -> [Val; 4] {
        self.quarters(b, stage, corner, lane, Major::Mn)
    }

    /// The two right fragments for 16 columns of one step, from `corner` on.
    pub fn right(
        &self,
        b: &Builder,
        stage: &Index,
        corner: [Index; 2],
        lane: &Index,
    ) -> [[Val; 2]; 2] {
        let [p, q, r, s] = self.quarters(b, stage, corner, lane, Major::K);
        [[p, q], [r, s]]
    }

    /// The four quarters of a block of 16 by one step, of which the first two lie along `order`.
    fn quarters(
        &self,
        b: &Builder,
        stage: &Index,
        [side, depth]: [Index; 2],
        lane: &Index,
        order: Major,
    ) -> [Val; 4] {
        let half = step(self.element) / 2;
        let read = |down: Index, deep: Index| {
            self.cell(b, stage, [side.clone() + down, depth.clone() + deep])
        };
        let words = if self.element == DType::F32 && self.major == Major::Mn {
            // `ldmatrix` transposes only 16-bit elements. Four neighbouring lines hold eight words in
            // sixteen banks between them, so odd lanes take the deeper half of the step first.
            let [g, t] = split(lane, [8, 4]);
            let odd = t.modulo(2);
            let halves = [odd.clone(), odd.clone() * -1 + 1];
            let pairs = [0, 8].map(|down| {
                let cell = |which: &Index| read(g.clone() + down, t.clone() + which.clone() * half);
                let loaded = b.load(self.array(b), &halves.each_ref().map(|it| (cell(it), None)));
                [0, 1].map(|at| b.select(b.below(&odd, 1), loaded[at], loaded[1 - at]))
            });
            [[0, 0], [0, 1], [1, 0], [1, 1]].map(|nth| {
                let [down, deep] = order.orient(nth);
                pairs[down][deep]
            })
        } else {
            let [slow, fast, row] = split(lane, [2, 2, 8]);
            let [down, deep] = order.orient([slow, fast]);
            let [more_down, more_deep] = self.major.orient([row, 0.into()]);
            let cell = read(down * 8 + more_down, deep * half + more_deep);
            b.ldmatrix(self.array(b), &cell, self.major == Major::Mn)
        };
        words.map(|word| if self.element == DType::F32 { b.round_to_tf32(word) } else { word })
    }

    fn size(&self) -> i64 {
        self.element.bytes() as i64
    }
}

/// `x ^ y`, both of which are below `extent`, a power of two.
pub(super) fn xor(b: &Builder, x: &Index, y: &Index, extent: i64) -> Index {
    let [x, y] = [x, y].map(|index| b.materialize(b.resize(b.index(index), DType::S32)));
    b.variable(b.bitwise("xor", &[x, y]), extent)
}
