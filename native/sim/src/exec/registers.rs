//! A warp's register file: rows of 32 words, one word for each lane.
//!
//! A 64-bit register is two neighbouring rows, low half first. A predicate is a lane mask in the
//! first word of its row. Bits above a narrow register's width are arbitrary. Each register also
//! has a mask of the lanes in which it is initialised.

use super::{ALL_LANES, LANES, each_lane};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Width {
    Pred,
    Word,
    Double,
}

impl Width {
    pub fn of(bits: u32) -> Width {
        match bits {
            1 => Width::Pred,
            64 => Width::Double,
            _ => Width::Word,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    pub row: u32,
    pub width: Width,
}

impl Slot {
    /// Rows 0 and 1 are always zero and initialised.
    pub const ZERO: Slot = Slot { row: 0, width: Width::Word };
    /// Row 2 takes results that nothing reads.
    pub const DISCARD: Slot = Slot { row: 2, width: Width::Word };
    pub const RESERVED_ROWS: u32 = 3;
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Row([u32; LANES]);

pub struct Registers {
    rows: Vec<Row>,
    defined: Vec<u32>,
}

impl Registers {
    pub fn new(rows: usize) -> Registers {
        Registers { rows: vec![Row([0; LANES]); rows], defined: vec![0; rows] }
    }

    /// Marks every register as uninitialised.
    pub fn forget(&mut self) {
        self.defined.fill(0);
        self.defined[Slot::ZERO.row as usize] = ALL_LANES;
    }

    #[inline(always)]
    pub fn defined(&self, slot: Slot) -> u32 {
        self.defined[slot.row as usize]
    }

    /// Sets, within `mask`, which lanes are initialised.
    #[inline(always)]
    pub fn define(&mut self, slot: Slot, mask: u32, defined: u32) {
        let old = &mut self.defined[slot.row as usize];
        *old = *old & !mask | defined & mask;
    }

    #[inline(always)]
    pub fn words(&self, row: u32) -> &[u32; LANES] {
        &self.rows[row as usize].0
    }

    #[inline(always)]
    pub fn set_words(&mut self, row: u32, mask: u32, words: &[u32; LANES]) {
        let old = &mut self.rows[row as usize].0;
        if mask == ALL_LANES {
            *old = *words;
        } else {
            for lane in 0..LANES {
                old[lane] = if mask & 1 << lane != 0 { words[lane] } else { old[lane] };
            }
        }
    }

    #[inline(always)]
    pub fn predicate(&self, slot: Slot) -> u32 {
        self.words(slot.row)[0]
    }

    #[inline(always)]
    pub fn set_predicate(&mut self, slot: Slot, mask: u32, bits: u32) {
        let old = &mut self.rows[slot.row as usize].0[0];
        *old = *old & !mask | bits & mask;
    }

    #[inline(always)]
    pub fn read(&self, slot: Slot) -> [u64; LANES] {
        let low = self.words(slot.row);
        match slot.width {
            Width::Pred => each_lane(|lane| (low[0] >> lane & 1).into()),
            Width::Word => each_lane(|lane| low[lane].into()),
            Width::Double => {
                let high = self.words(slot.row + 1);
                each_lane(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane]))
            }
        }
    }

    #[inline(always)]
    pub fn write(&mut self, slot: Slot, mask: u32, values: &[u64; LANES]) {
        if slot.width == Width::Pred {
            let bits = (0..LANES).fold(0, |bits, lane| bits | (values[lane] as u32 & 1) << lane);
            return self.set_predicate(slot, mask, bits);
        }
        self.set_words(slot.row, mask, &each_lane(|lane| values[lane] as u32));
        if slot.width == Width::Double {
            self.set_words(slot.row + 1, mask, &each_lane(|lane| (values[lane] >> 32) as u32));
        }
    }

    /// Writes values that are initialised.
    pub fn assign(&mut self, slot: Slot, mask: u32, values: &[u64; LANES]) {
        self.write(slot, mask, values);
        self.define(slot, mask, ALL_LANES);
    }
}
