//! One memory access of a warp: each lane's address, and its bytes on the way to or from registers.
//!
//! The common paths are always inlined, and so compiled with their caller's vector features.

use super::fault::{Step, fault};
use super::program::{Access, Atomic};
use super::registers::{Registers, Width};
use super::scene::{describe, violated};
use super::shared::Violation;
use super::{LANES, lanes};
use crate::status::Status;

#[derive(Clone, Copy)]
pub enum Direction<'a> {
    Load,
    Store,
    Update(&'a Atomic),
}

/// One access of `N` bytes a lane.
pub struct Transfer<'a, const N: usize> {
    pub access: &'a Access,
    pub direction: Direction<'a>,
    pub addresses: [u64; LANES],
    pub values: [[u8; N]; LANES],
    /// The lanes of `values` that are initialised.
    pub defined: u32,
}

impl<const N: usize> Transfer<'_, N> {
    /// Adds the offset to the base addresses, and checks their alignment.
    #[inline(always)]
    pub fn locate(&mut self, mask: u32) -> Step {
        let significant =
            if self.access.base.width == Width::Double { u64::MAX } else { u32::MAX.into() };
        let mut low_bits = 0;
        for address in &mut self.addresses {
            *address = address.wrapping_add(self.access.offset) & significant;
            low_bits |= *address;
        }
        let misaligned = |address: u64| !address.is_multiple_of(N as u64);
        if misaligned(low_bits)
            && let Some(lane) = lanes(mask).find(|&lane| misaligned(self.addresses[lane]))
        {
            let space = format!("{:?}", self.access.space).to_lowercase();
            return fault(
                Status::MISALIGNED_ADDRESS,
                lane,
                format!("misaligned {}", self.describe(lane, &space)),
            );
        }
        Ok(())
    }

    #[inline(always)]
    pub fn gather(&mut self, registers: &Registers) {
        let size = self.access.element.bytes() as usize;
        for (index, &slot) in self.access.values.iter().enumerate() {
            self.defined &= registers.defined(slot);
            if size >= 4 {
                for half in 0..size / 4 {
                    for (value, word) in
                        self.values.iter_mut().zip(registers.words(slot.row + half as u32))
                    {
                        value.as_chunks_mut().0[index * size / 4 + half] = word.to_le_bytes();
                    }
                }
            } else {
                for (value, word) in self.values.iter_mut().zip(registers.words(slot.row)) {
                    let part = u128::from(word & ((1 << (8 * size)) - 1)) << (8 * size * index);
                    *value = bytes(number(*value) | part);
                }
            }
        }
    }

    #[inline(always)]
    pub fn scatter(&self, registers: &mut Registers, mask: u32) {
        let element = self.access.element;
        for (index, &slot) in self.access.values.iter().enumerate() {
            if element.bits == 32 && slot.width == Width::Word {
                let mut words = [0; LANES];
                for (word, value) in words.iter_mut().zip(&self.values) {
                    *word = u32::from_le_bytes(value.as_chunks().0[index]);
                }
                registers.set_words(slot.row, mask, &words);
            } else {
                let mut numbers = [0; LANES];
                for (extended, &value) in numbers.iter_mut().zip(&self.values) {
                    *extended =
                        element.extend((number(value) >> (index as u32 * element.bits)) as u64);
                }
                registers.write(slot, mask, &numbers);
            }
            registers.define(slot, mask, self.defined);
        }
    }

    #[cold]
    pub fn describe(&self, lane: usize, space: &str) -> String {
        let verb = match self.direction {
            Direction::Load => "load",
            Direction::Store => "store",
            Direction::Update(_) => "atomic",
        };
        describe(space, verb, N, self.addresses[lane])
    }

    #[cold]
    pub fn violated(&self, lane: usize, space: &str, violation: Violation) -> Step {
        violated(lane, self.describe(lane, space), violation)
    }
}

#[inline(always)]
pub fn number<const N: usize>(bytes: [u8; N]) -> u128 {
    let mut all = [0; 16];
    all[..N].copy_from_slice(&bytes);
    u128::from_le_bytes(all)
}

#[inline(always)]
pub fn bytes<const N: usize>(number: u128) -> [u8; N] {
    number.to_le_bytes()[..N].try_into().expect("at most 16 bytes")
}
