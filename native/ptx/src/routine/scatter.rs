//! Deterministic scatter in place, by a sort and a segmented reduction. It needs no atomics, and
//! its time follows the updates and not the buffer.
//!
//! The positions are sorted, which puts the updates of a row together and in their order. A put
//! then writes the last of each run. For a sum, a thread adds up a chunk of the sorted updates, and
//! adds each run that ends there to its row. What is left of an unfinished run is an update of the
//! next launch, which has a chunk's length times fewer. So one launch touches a row at most once.

use rexla_ir::routine::Call;
use rexla_ir::{DType, ReduceOp};

use super::number::Int;
use super::prefix::{Monoid, select};
use super::sort::{Keys, argsort};
use super::{Sequence, THREADS, Thread, UNUSED};
use crate::builder::{Pred, VECTOR_BYTES, Val};
use crate::index::{div_ceil, power_dividing};
use crate::{Argument, Error};

/// Updates that a thread puts, or adds up. All their loads are in flight together. Guessed.
const PUT_CHUNK: i64 = 2;
const SUM_CHUNK: i64 = 8;

/// The table, and how its rows are moved.
#[derive(Clone, Copy)]
struct Table {
    rows: i64,
    /// Vectors in a row.
    vectors: i64,
    width: i64,
    dtype: DType,
    add: bool,
}

/// Updates with their `s64` positions.
struct Updates {
    count: i64,
    positions: Argument,
    values: Argument,
}

pub fn emit(sequence: &mut Sequence, call: &Call, add: bool) -> Result<(), Error> {
    let table = Table::new(call, add);
    let count = call.args[1].dims[0];
    let mut updates =
        Updates { count, positions: Argument::Buffer(0), values: Argument::Buffer(1) };
    let mut order = UNUSED;
    if count > 1 {
        order = sequence.scratch(sequence.index, count);
        // A negative position is a huge key, so all that are outside become `rows`.
        let keys = Keys { array: Argument::Buffer(0), dtype: DType::U64, rows: 1, length: count };
        argsort(sequence, keys, table.rows as u64, (order.clone(), sequence.index))?;
    }
    loop {
        let chunks = div_ceil(updates.count, table.chunk());
        let is_last = !add || chunks == 1;
        let mut scratch = |dtype, each: i64| {
            if is_last { UNUSED } else { sequence.scratch(dtype, chunks * each) }
        };
        let left = Updates {
            count: chunks,
            positions: scratch(DType::S64, 1),
            values: scratch(table.dtype, table.vectors * table.width),
        };
        sequence.launch("scatter", div_ceil(chunks * table.vectors, THREADS), |thread| {
            table.apply(thread, &updates, order, &left);
        })?;
        if is_last {
            return Ok(());
        }
        (updates, order) = (left, UNUSED);
    }
}

impl Table {
    /// A put only moves bits, so it takes the widest words that a row is made of.
    fn new(call: &Call, add: bool) -> Self {
        let ty = &call.args[0];
        let row_bytes = ty.dims[1] * ty.dtype.bytes() as i64;
        let vector = power_dividing(row_bytes).min(VECTOR_BYTES);
        let dtype = match vector {
            _ if add => ty.dtype,
            1 => DType::U8,
            2 => DType::U16,
            _ => DType::U32,
        };
        let width = vector / dtype.bytes() as i64;
        Self { rows: ty.dims[0], vectors: row_bytes / vector, width, dtype, add }
    }

    fn chunk(self) -> i64 {
        if self.add { SUM_CHUNK } else { PUT_CHUNK }
    }

    /// A thread takes one column of vectors in one chunk. `order` sorts the updates, if it is used.
    fn apply(self, thread: Thread, updates: &Updates, order: Argument, left: &Updates) {
        let (b, index) = (thread.b, thread.block.dtype());
        let is_ordered = thread.extent((order != UNUSED).into()).ne(0);
        let order = b.buffer_parameter(order, index);
        let table = b.buffer_parameter(Argument::Buffer(2), self.dtype).updated();
        let arrays = |updates: &Updates| {
            let positions = b.buffer_parameter(updates.positions.clone(), DType::U64);
            (positions, b.buffer_parameter(updates.values.clone(), self.dtype))
        };
        let (positions, values) = arrays(updates);
        let [rows, vectors, count] =
            [self.rows, self.vectors, updates.count].map(|n| thread.extent(n));
        let (chunk, column) = thread.in_grid().div_rem(vectors);
        let places = |row: Int, guard: Pred| (row * vectors + column).places(self.width, guard);

        // Where each update is, and its row, with one more to tell whether the last run ends.
        let entry = |nth: i64| {
            let at = chunk * self.chunk() + nth;
            let (at, exists) = (at.min(count - 1), at.lt(count));
            let source = at.read(order, is_ordered).or_unless(is_ordered, at);
            let row = source.read(positions, None).min(rows.to(DType::U64)).to(index);
            (source, row.or_unless(exists, rows))
        };
        let entries: Vec<(Int, Int)> = (0..=self.chunk()).map(entry).collect();
        let is_inside = |nth: usize| entries[nth].1.lt(rows);
        let ends = |nth: usize| entries[nth].1.ne(entries[nth + 1].1);
        let is_written = |nth: usize| b.and(is_inside(nth), ends(nth));
        let targets = |nth: usize| places(entries[nth].1, is_written(nth));

        let own = 0..self.chunk() as usize;
        let is_read = |nth| if self.add { is_inside(nth) } else { is_written(nth) };
        let mut terms: Vec<Vec<Val>> =
            own.clone().map(|nth| b.load(values, &places(entries[nth].0, is_read(nth)))).collect();
        if self.add {
            let monoid = Monoid { op: ReduceOp::Sum, dtype: self.dtype };
            let sum = |x: &[Val], y: &[Val]| -> Vec<Val> {
                x.iter().zip(y).flat_map(|(&x, &y)| monoid.join(b, &[x], &[y])).collect()
            };
            let old: Vec<Vec<Val>> = own.clone().map(|nth| b.load(table, &targets(nth))).collect();
            for nth in own.clone().skip(1) {
                terms[nth] =
                    select(b, ends(nth - 1), &terms[nth], &sum(&terms[nth - 1], &terms[nth]));
            }

            let (last, (positions, values)) = (own.end - 1, arrays(left));
            let passes_on =
                b.and(thread.extent(left.count).ne(1), (chunk * self.chunk()).lt(count));
            let row = rows.or_unless(ends(last), entries[last].1);
            chunk.write(positions, b.and(passes_on, column.eq(0)), row);
            b.store(values, &places(chunk, row.lt(rows)), &terms[last]);
            terms = old.iter().zip(&terms).map(|(old, terms)| sum(old, terms)).collect();
        }
        own.for_each(|nth| b.store(table, &targets(nth), &terms[nth]));
    }
}
