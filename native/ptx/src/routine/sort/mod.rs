//! Stable argsort and top-k of unsigned keys.
//!
//! | row | method |
//! | --- | --- |
//! | very short | rank sort: each key counts those that go before it |
//! | up to a tile | one block sorts it by radix, in registers and shared memory |
//! | longer | LSD radix sort, with two launches for each digit |
//! | longer, few positions wanted | radix select in each tile, until what is left is one tile |

mod long;
mod select;
mod short;
mod tile;

use rexla_ir::DType;
use rexla_ir::routine::Call;

use super::number::Int;
use super::{Sequence, THREADS, Thread, UNUSED};
use crate::builder::{Array, Pred};
use crate::{Argument, Error};

/// The most keys that one block holds. Guessed.
const MAX_TILE: i64 = 16 * THREADS;

/// Rank sort is quadratic. Measured on an H100: 37 ns for a row of 251, where radix sort takes 21
/// for 1,000.
const MAX_RANK_SORT: i64 = 128;

/// A digit has a value for each thread of a block.
const DIGIT_BITS: i64 = THREADS.ilog2() as i64;

/// Rows of keys.
#[derive(Clone)]
pub struct Keys {
    pub array: Argument,
    pub dtype: DType,
    pub rows: i64,
    pub length: i64,
}

/// Keys, each with the position that it had at the start.
#[derive(Clone)]
struct Records {
    keys: Keys,
    /// Unused while the keys are still where they were.
    positions: Argument,
    position_type: DType,
    /// A key above this counts as this, so its higher digits need no pass.
    ceiling: u64,
}

/// The first `count` positions of each row.
#[derive(Clone)]
struct Results {
    array: Argument,
    count: i64,
}

pub fn emit(sequence: &mut Sequence, call: &Call, count: i64) -> Result<(), Error> {
    let ty = &call.args[0];
    let length = ty.dims[ty.rank() - 1];
    let keys =
        Keys { array: Argument::Buffer(0), dtype: ty.dtype, rows: ty.elements() / length, length };
    let (position_type, ceiling) = (call.results[0].dtype, u64::MAX >> (64 - ty.dtype.bits()));
    let mut records = Records { keys, positions: UNUSED, position_type, ceiling };
    while records.keys.length > MAX_TILE && count <= MAX_TILE / 4 {
        records = select::least_of_each_tile(sequence, &records, count)?;
    }
    sort(sequence, records, Results { array: Argument::Buffer(1), count })
}

/// Writes all the positions of `keys`, of which those above `ceiling` count as that.
pub fn argsort(
    sequence: &mut Sequence,
    keys: Keys,
    ceiling: u64,
    (array, position_type): (Argument, DType),
) -> Result<(), Error> {
    let results = Results { array, count: keys.length };
    sort(sequence, Records { keys, positions: UNUSED, position_type, ceiling }, results)
}

fn sort(sequence: &mut Sequence, records: Records, results: Results) -> Result<(), Error> {
    match records.keys.length {
        ..=MAX_RANK_SORT => short::by_ranking(sequence, &records, &results),
        length if length <= MAX_TILE => short::by_radix(sequence, &records, &results),
        _ => long::by_radix(sequence, records, &results),
    }
}

impl Records {
    /// The bits in which keys can differ.
    fn bits(&self) -> i64 {
        i64::from(self.ceiling.ilog2()) + 1
    }

    /// Working memory for rows of `length` such records.
    fn scratch(&self, sequence: &mut Sequence, length: i64) -> Self {
        let Keys { dtype, rows, .. } = self.keys;
        let keys = Keys { array: sequence.scratch(dtype, rows * length), dtype, rows, length };
        Self { keys, positions: sequence.scratch(self.position_type, rows * length), ..*self }
    }

    fn open<'a>(&self, thread: Thread<'a>) -> Source<'a> {
        let b = thread.b;
        Source {
            keys: b.buffer_parameter(self.keys.array.clone(), self.keys.dtype),
            positions: b.buffer_parameter(self.positions.clone(), self.position_type),
            has_positions: thread.extent((self.positions != UNUSED).into()).ne(0),
            length: thread.extent(self.keys.length),
            ceiling: Int::new(b, b.scalar_parameter(self.ceiling as i64)).to(self.keys.dtype),
        }
    }
}

/// [`Records`] as a thread sees them.
#[derive(Clone, Copy)]
struct Source<'a> {
    keys: Array,
    positions: Array,
    has_positions: Pred,
    length: Int<'a>,
    ceiling: Int<'a>,
}

impl<'a> Source<'a> {
    /// Past the end of the row it is the greatest key, which a stable sort leaves there.
    fn key(self, row: Int<'a>, at: Int<'a>) -> Int<'a> {
        let key = self.clamped(row, at).read(self.keys, None);
        key.min(self.ceiling).or_unless(at.lt(self.length), self.ceiling)
    }

    /// Past the end of the row it means nothing.
    fn position(self, row: Int<'a>, at: Int<'a>) -> Int<'a> {
        let stored = self.clamped(row, at).read(self.positions, self.has_positions);
        stored.or_unless(self.has_positions, at.to(self.positions.dtype))
    }

    /// With a guard for each load instead, `ptxas` would wait for one before the next.
    fn clamped(self, row: Int<'a>, at: Int<'a>) -> Int<'a> {
        row * self.length + at.min(self.length - 1)
    }
}

impl Results {
    /// Gives a thread the means to write the position that has some rank in a row.
    fn open<'a>(
        &self,
        thread: Thread<'a>,
        dtype: DType,
    ) -> impl Fn(Int<'a>, Int<'a>, Int<'a>) + use<'a> {
        let array = thread.b.buffer_parameter(self.array.clone(), dtype);
        let count = thread.extent(self.count);
        move |row, rank, position| (row * count + rank).write(array, rank.lt(count), position)
    }
}

/// The digit that starts at bit `shift`, as an `s32`.
fn digit<'a>(key: Int<'a>, shift: Int<'a>) -> Int<'a> {
    key.shifted(shift).to(DType::S32) & (THREADS - 1)
}
