//! Loads and stores, which become vector accesses wherever that is provably the same.
//!
//! A caller hands over all the elements that a thread wants at once. Those that form a whole,
//! aligned vector under one guard move together, so no access covers an element not asked for.

use rexla_ir::{DType, Index};
use rustc_hash::FxHashMap;

use super::value::{Class, Reg};
use super::{Builder, Guard, Name, Operand, Val, list};
use crate::Argument;
use crate::index::is_multiple;

/// The widest access.
pub const VECTOR_BYTES: i64 = 16;

/// Addresses in a block's own shared memory are below this.
pub(super) const SHARED_WINDOW: i64 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Space {
    Global,
    /// Global memory that the launch both reads and writes.
    Updated,
    Shared,
}

/// Elements in memory, aligned for the widest access.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub(super) space: Space,
    pub(super) base: Val,
    pub dtype: DType,
}

impl Array {
    /// The address of the first element.
    pub fn start(self) -> Val {
        self.base
    }

    pub fn starting_at(self, base: Val) -> Self {
        Self { base, ..self }
    }

    /// The same global array, for a launch that reads elements and then writes them.
    pub fn updated(self) -> Self {
        Self { space: Space::Updated, ..self }
    }
}

/// An element's position, and the condition under which it is touched.
pub type Place = (Index, Guard);

/// A loaded element, and its first bit if it shares its register with others.
#[derive(Clone, Copy)]
pub struct Packed {
    word: Val,
    position: Option<u32>,
}

impl Builder {
    /// The array at the address `argument`. One launch either reads it or writes it, never both.
    pub fn buffer_parameter(&self, argument: Argument, dtype: DType) -> Array {
        let base = self.op("cvta.to.global.u64", DType::U64, &[&self.parameter(argument)]);
        Array { space: Space::Global, base, dtype }
    }

    /// The start of the block's shared memory. All such arrays overlap, and each may reach
    /// [`Builder::shared_limit`].
    pub fn shared_array(&self, dtype: DType, elements: i64) -> Array {
        let base = self.op("mov.u32", DType::S32, &[&Name("scratch")]);
        let mut state = self.state.borrow_mut();
        state.shared_bytes = state.shared_bytes.max(elements * dtype.bytes() as i64);
        Array { space: Space::Shared, base, dtype }
    }

    /// The element at each place, or zero bits where its guard fails.
    pub fn load(&self, array: Array, places: &[Place]) -> Vec<Val> {
        self.load_with(array, places, |element| self.unpack(element))
    }

    /// [`Builder::load`], which leaves narrow elements in their words, where they take fewer registers.
    pub fn load_packed(&self, array: Array, places: &[Place]) -> Vec<Packed> {
        self.load_with(array, places, |element| element)
    }

    pub fn unpack(&self, Packed { word, position }: Packed) -> Val {
        position.map_or(word, |position| self.extract(word, position, word.dtype))
    }

    fn load_with<T: Copy>(
        &self,
        array: Array,
        places: &[Place],
        finish: impl Fn(Packed) -> T,
    ) -> Vec<T> {
        let mut loaded = FxHashMap::default();
        for vector in vectors(array.dtype, places) {
            let elements = self.load_vector(array, &places[vector[0]], vector.len());
            loaded.extend(
                vector.iter().map(|&at| &places[at]).zip(elements.into_iter().map(&finish)),
            );
        }
        places.iter().map(|place| loaded[place]).collect()
    }

    /// Writes each value to its place, where the guard holds.
    pub fn store(&self, array: Array, places: &[Place], values: &[Val]) {
        for vector in vectors(array.dtype, places) {
            let (index, guard) = &places[vector[0]];
            let Words { suffix, per_word, .. } = Words::new(array.dtype, vector.len());
            let pack = |word: &[usize]| {
                self.register(self.pack(&word.iter().map(|&at| values[at]).collect::<Vec<_>>()))
            };
            let words = braced(&vector.chunks(per_word).map(pack).collect::<Vec<_>>());
            let (pointer, offset) = self.address(array, index);
            let space = if array.space == Space::Shared { "shared" } else { "global" };
            let guard = prefix(*guard);
            self.line(format_args!("{guard}st.{space}.{suffix} [{pointer}+{offset}], {words}"));
        }
    }

    fn load_vector(&self, array: Array, (index, guard): &Place, width: usize) -> Vec<Packed> {
        let dtype = array.dtype;
        let Words { suffix, count, per_word } = Words::new(dtype, width);
        let (pointer, offset) = self.address(array, index);
        let emit = |opcode: &str| {
            let class = Class::of(dtype);
            let words: Vec<Reg> = (0..count).map(|_| self.fresh(class)).collect();
            if guard.is_some() {
                words
                    .iter()
                    .for_each(|word| self.line(format_args!("mov.{} {word}, 0", class.name())));
            }
            let (guard, targets) = (prefix(*guard), braced(&words));
            self.line(format_args!("{guard}{opcode}.{suffix} {targets}, [{pointer}+{offset}]"));
            words
        };
        let words = match array.space {
            Space::Shared => emit("ld.shared"),
            Space::Updated => emit("ld.global"),
            // A buffer that is read never changes during the kernel.
            Space::Global => {
                let mut operands: Vec<&dyn Operand> = vec![&pointer];
                operands.extend(guard.iter().map(|guard| guard as &dyn Operand));
                self.shared(&format!("ld.{suffix} +{offset}"), &operands, || emit("ld.global.nc"))
            }
        };
        let element = |elem: usize| {
            let word = Val::in_register(dtype, words[elem / per_word]);
            let position = (elem % per_word) as u32 * dtype.bits();
            Packed { word, position: (per_word > 1).then_some(position) }
        };
        (0..width).map(element).collect()
    }

    /// A register and a byte offset, so that neighbouring accesses share the register.
    pub(super) fn address(&self, array: Array, index: &Index) -> (Val, i32) {
        let size = array.dtype.bytes() as i64;
        let (rest, offset) = match i32::try_from(index.offset() * size) {
            Ok(offset) => (index.clone() + -index.offset(), offset),
            Err(_) => (index.clone(), 0),
        };
        if rest.as_constant() == Some(0) {
            return (array.base, offset);
        }
        if array.space == Space::Shared {
            // As one sum, of which a loop adds only the terms that change.
            let pointer = self.index(&(rest * size + self.variable(array.base, SHARED_WINDOW)));
            return (self.resize(pointer, DType::S32), offset);
        }
        let at = self.index(&rest);
        let pointer = match at.dtype {
            DType::S32 => self.op("mad.wide.s32", DType::S64, &[&at, &at.like(size), &array.base]),
            _ => self.mul_add(at, at.like(size), array.base),
        };
        (pointer, offset)
    }
}

/// How a vector of elements travels in registers.
struct Words {
    suffix: String,
    count: usize,
    per_word: usize,
}

impl Words {
    fn new(dtype: DType, width: usize) -> Self {
        let per_word = (4 / dtype.bytes()).clamp(1, width);
        let (count, bits) = (width / per_word, per_word as u32 * dtype.bits());
        // A narrow load extends as its type says, which is how a register holds one element.
        let sign = if width == 1 && dtype.is_signed_int() { 's' } else { 'u' };
        let suffix = if count == 1 { format!("{sign}{bits}") } else { format!("v{count}.u{bits}") };
        Self { suffix, count, per_word }
    }
}

/// Covers the places with vectors, each a list of positions in `places` in the order of memory.
/// Of equal places only one is listed.
fn vectors(dtype: DType, places: &[Place]) -> Vec<Vec<usize>> {
    let mut waiting: FxHashMap<&Place, usize> = places.iter().zip(0..).collect();
    let mut vectors = Vec::new();
    for place @ (index, guard) in places {
        let widths = [16, 8, 4, 2, 1].into_iter();
        let widths = widths.filter(|width| width * dtype.bytes() as i64 <= VECTOR_BYTES);
        if !waiting.contains_key(place) {
            continue;
        }
        let mut candidates = widths.filter_map(|width| {
            let first = index.clone() + -index.offset().rem_euclid(width);
            let members =
                (0..width).map(|elem| waiting.get(&(first.clone() + elem, *guard)).copied());
            is_multiple(&first, width).then(|| members.collect::<Option<Vec<usize>>>()).flatten()
        });
        let vector = candidates.next().expect("one element is a vector");
        for &at in &vector {
            waiting.remove(&places[at]);
        }
        vectors.push(vector);
    }
    vectors
}

pub(super) fn prefix(guard: Guard) -> String {
    guard.map(|condition| format!("@{condition} ")).unwrap_or_default()
}

pub(super) fn braced(words: &[Reg]) -> String {
    if words.len() == 1 { list(words) } else { format!("{{{}}}", list(words)) }
}
