//! Gives each place of a draft its storage, and turns copies and moves into kernels.
//!
//! A tiny place that is only used at constant indices becomes registers. A large one that takes part
//! in a move becomes indirect, so that the move trades two offsets and no bytes: double buffering.
//! State that is only updated in place stays in its argument.

use std::collections::{BTreeMap, BTreeSet};

use rexla_ir::DType;
use rexla_ir::kernel::Scalar;
use rexla_ir::region::{BasicBlock, Place, PlaceId, Region, Statement};

use super::draft::{Action, Cell, Draft, Origin};
use super::holdings::MAX_TINY_BYTES;
use super::{glue, unroll};
use crate::kernel::stored_as;

/// Derived: a 4×4 matrix, and as many as an x86-64 core has registers for.
const MAX_REGISTERS: u64 = 16;

/// That of a buffer.
const ALIGNMENT: u64 = 256;

pub(super) fn assign(
    draft: Draft,
    buffers: usize,
    received: Vec<PlaceId>,
    is_bounded: bool,
) -> Region {
    let uses = Uses::of(&draft);
    let mut layout = Layout {
        places: Vec::new(),
        bytes: draft.cells.iter().map(|cell| cell.bytes).collect(),
        frame_bytes: ALIGNMENT,
        offsets: Vec::new(),
        saved: BTreeMap::new(),
        statements: Vec::new(),
    };
    layout.places.resize(draft.cells.len(), Place::Frame { offset: 0 });
    for (at, &Cell { origin, bytes }) in draft.cells.iter().enumerate() {
        layout.places[at] = match origin {
            Origin::Argument { position, written } => Place::Argument { position, written },
            Origin::ResumePoint => Place::Frame { offset: 0 },
            Origin::Register(dtype) => Place::Registers { dtype: stored_as(dtype), elements: 1 },
            _ if let Some(registers) = uses.registers(at, bytes) => registers,
            _ if uses.is_traded[at] => layout.indirect(bytes),
            Origin::State(argument) => layout.places[argument.index()],
            Origin::Temporary => Place::Frame { offset: layout.reserve(bytes) },
        };
    }
    let block = |block: super::draft::Block| {
        block.actions.into_iter().for_each(|action| layout.perform(action));
        let statements = std::mem::take(&mut layout.statements);
        BasicBlock { statements, terminator: block.terminator, is_cold: block.is_cold }
    };
    let blocks = draft.blocks.into_iter().map(block).collect();
    let Layout { places, frame_bytes, .. } = layout;
    Region { places, blocks, buffers, frame_bytes, received, is_bounded }
}

/// What a draft does with each place.
struct Uses {
    needs_memory: Vec<bool>,
    is_traded: Vec<bool>,
    /// A union-find forest of the places that are copied to each other.
    parents: Vec<usize>,
    /// For the root of each tree, the types in which kernels use its places.
    dtypes: Vec<Vec<DType>>,
}

impl Uses {
    fn of(draft: &Draft) -> Self {
        let count = draft.cells.len();
        let mut uses = Self {
            needs_memory: vec![false; count],
            is_traded: vec![false; count],
            parents: (0..count).collect(),
            dtypes: vec![Vec::new(); count],
        };
        let actions = || draft.blocks.iter().flat_map(|block| &block.actions);
        for action in actions() {
            let (&Action::Copy { from, to } | &Action::Move { from, to }) = action else {
                continue;
            };
            if draft.cell(from).bytes <= MAX_TINY_BYTES {
                let [a, b] = [from, to].map(|place| uses.root(place.index()));
                uses.parents[a.max(b)] = a.min(b);
            } else if matches!(action, Action::Move { .. }) {
                (uses.is_traded[from.index()], uses.is_traded[to.index()]) = (true, true);
            }
        }
        (0..count).for_each(|at| uses.parents[at] = uses.parents[uses.parents[at]]);
        for (at, cell) in draft.cells.iter().enumerate() {
            if let Origin::Register(dtype) = cell.origin {
                uses.dtypes[uses.parents[at]].push(stored_as(dtype));
            }
        }
        for action in actions() {
            if let Action::Run(statement) = action {
                uses.note(statement);
            }
        }
        uses
    }

    fn root(&self, mut at: usize) -> usize {
        while self.parents[at] != at {
            at = self.parents[at];
        }
        at
    }

    fn note(&mut self, statement: &Statement) {
        let (kernel, places) = match statement {
            Statement::Inline { kernel, places } => (kernel, places),
            Statement::Call { places, .. } => {
                return places.iter().for_each(|place| self.needs_memory[place.index()] = true);
            }
        };
        let loads = kernel.values.iter().filter_map(|value| match &value.scalar {
            Scalar::Load { buffer, index, bounds } => Some((*buffer, index, bounds.is_empty())),
            _ => None,
        });
        let stores = kernel.stores.iter().map(|store| (store.buffer, &store.index, true));
        for (buffer, index, is_plain) in loads.chain(stores) {
            let (at, declared) = (places[buffer].index(), kernel.buffers[buffer]);
            let is_fixed =
                index.as_constant().is_some_and(|it| (0..declared.elements).contains(&it));
            self.needs_memory[at] |= !(is_plain && is_fixed);
            let dtypes = &mut self.dtypes[self.parents[at]];
            dtypes.extend((!dtypes.contains(&declared.dtype)).then_some(declared.dtype));
        }
    }

    fn registers(&self, at: usize, bytes: u64) -> Option<Place> {
        let dtypes = &self.dtypes[self.parents[at]];
        let dtype = *dtypes.first()?;
        let elements = bytes / dtype.bytes() as u64;
        let fits = elements <= MAX_REGISTERS && dtypes.iter().all(|it| it.bytes() == dtype.bytes());
        let elements = elements as usize;
        (fits && !self.needs_memory[at]).then_some(Place::Registers { dtype, elements })
    }
}

struct Layout {
    places: Vec<Place>,
    bytes: Vec<u64>,
    frame_bytes: u64,
    /// The register of each indirect place, and its first value.
    offsets: Vec<(PlaceId, u64)>,
    /// Where registers wait between launches.
    saved: BTreeMap<PlaceId, PlaceId>,
    /// Those of the block so far.
    statements: Vec<Statement>,
}

impl Layout {
    fn add(&mut self, place: Place, bytes: u64) -> PlaceId {
        self.places.push(place);
        self.bytes.push(bytes);
        PlaceId(self.places.len() as u32 - 1)
    }

    fn reserve(&mut self, bytes: u64) -> u64 {
        let end = self.frame_bytes.saturating_add(bytes.next_multiple_of(ALIGNMENT));
        std::mem::replace(&mut self.frame_bytes, end)
    }

    fn offset_register(&mut self) -> PlaceId {
        self.add(Place::Registers { dtype: DType::S64, elements: 1 }, size_of::<i64>() as u64)
    }

    fn indirect(&mut self, bytes: u64) -> Place {
        let (offset, first) = (self.offset_register(), self.reserve(bytes));
        self.offsets.push((offset, first));
        Place::Indirect { offset }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Run(statement) => self.statements.push(statement),
            Action::Move { from, to }
                if let [Place::Indirect { offset: a }, Place::Indirect { offset: b }] =
                    [from, to].map(|place| self.places[place.index()]) =>
            {
                let spare = self.offset_register();
                [(a, spare), (b, a), (spare, b)].into_iter().for_each(|(a, b)| self.copy(a, b));
            }
            Action::Copy { from, to } | Action::Move { from, to } => self.copy(from, to),
            Action::Begin => {
                for &(register, first) in &self.offsets {
                    let kernel = glue::scalar(&[], |body, _| body.int(DType::S64, first as i64));
                    let (kernel, places) = (kernel.into(), vec![register]);
                    self.statements.push(Statement::Inline { kernel, places });
                }
            }
            Action::Save(live) => self.kept(live).into_iter().for_each(|[a, b]| self.copy(a, b)),
            Action::Restore(live) => self.kept(live).into_iter().for_each(|[a, b]| self.copy(b, a)),
        }
    }

    /// The registers among `live` and those of all offsets, each with its place in the frame.
    fn kept(&mut self, live: Vec<PlaceId>) -> Vec<[PlaceId; 2]> {
        let is_register = |it: &PlaceId| matches!(self.places[it.index()], Place::Registers { .. });
        let offsets = self.offsets.iter().map(|(register, _)| *register);
        let registers: BTreeSet<_> = live.into_iter().filter(is_register).chain(offsets).collect();
        let pair = |register: PlaceId| {
            if !self.saved.contains_key(&register) {
                let bytes = self.bytes[register.index()];
                let offset = self.reserve(bytes);
                let home = self.add(Place::Frame { offset }, bytes);
                self.saved.insert(register, home);
            }
            [register, self.saved[&register]]
        };
        registers.into_iter().map(pair).collect()
    }

    fn copy(&mut self, from: PlaceId, to: PlaceId) {
        let kernel = match [from, to].map(|place| self.places[place.index()]) {
            [a @ Place::Argument { .. }, b] if a == b => return,
            [Place::Registers { dtype, elements }, _]
            | [_, Place::Registers { dtype, elements }] => {
                unroll::unrolled(&glue::copy(dtype, elements as i64))
            }
            _ => {
                let bytes = self.bytes[from.index()];
                let divides = |dtype: &DType| bytes.is_multiple_of(dtype.bytes() as u64);
                let dtype = [DType::U32, DType::U16].into_iter().find(divides).unwrap_or(DType::U8);
                glue::copy(dtype, (bytes / dtype.bytes() as u64) as i64)
            }
        };
        self.statements.push(Statement::Inline { kernel: kernel.into(), places: vec![from, to] });
    }
}
