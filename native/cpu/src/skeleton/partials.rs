//! Pairwise summation across tiles: combines a reduction's partial results in a tree, so that the
//! rounding error of a sum grows with the logarithm of its length.

use rexla_runtime::Result;
use smallvec::SmallVec;

use crate::arena::Arena;
use crate::simd::{CHUNK, Direction, ReduceArgs, ReduceFn, View};

/// Partial results that are combined at a time. Guessed. Changing it changes how sums round.
const RADIX: usize = 8;

/// A counter in base [`RADIX`], each digit of which is that many rows of partial results. A row has
/// a lane for each result. The last digit is one row: the total.
pub(super) struct Partials {
    rows: View,
    digits: SmallVec<[usize; 8]>,
    combine: ReduceFn,
}

impl Partials {
    /// For up to `lanes` results of `bytes` each, which each come in `tiles` parts.
    pub fn new(
        combine: ReduceFn,
        tiles: usize,
        lanes: usize,
        bytes: usize,
        scratch: &mut Arena,
    ) -> Result<Self> {
        let below_total = (tiles - 1).checked_ilog(RADIX).map_or(0, |log| log as usize + 1);
        let row = lanes.next_multiple_of(CHUNK) * bytes;
        let rows = View::new(scratch.take((below_total * RADIX + 1) * row)?, row, bytes);
        Ok(Self { rows, digits: SmallVec::from_elem(0, below_total), combine })
    }

    fn next_row(&self, digit: usize) -> *mut u8 {
        self.rows.at(digit * RADIX + self.digits.get(digit).unwrap_or(&0), 0)
    }

    /// Where the next tile's results go.
    pub fn next(&self) -> *mut u8 {
        self.next_row(0)
    }

    /// Where the total is, after the last tile.
    pub fn total(&self) -> *mut u8 {
        self.next_row(self.digits.len())
    }

    /// Takes in the `lanes` results at [`Partials::next`]. After the last it is ready to start over.
    ///
    /// # Safety
    /// The processor has the level of `combine`, and the counts are within those given to `new`.
    pub unsafe fn push(&mut self, lanes: usize, is_last: bool) {
        for digit in 0..self.digits.len() {
            self.digits[digit] += 1;
            if self.digits[digit] < RADIX && !is_last {
                return;
            }
            let args = ReduceArgs {
                direction: Direction::Down,
                out: self.next_row(digit + 1),
                operands: [self.rows.from(digit * RADIX, 0); 2],
                rows: std::mem::take(&mut self.digits[digit]),
                lanes,
            };
            // SAFETY: rows are padded to chunks, and a digit is carried before it overflows.
            unsafe { (self.combine)(&args) };
        }
    }
}
