//! A region's control-flow graph and places, as one function of its arguments and a context.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, StackSlotData, StackSlotKind, Value};
use cranelift_frontend::Variable;
use rexla_ir::DType;
use rexla_ir::region::{Place, PlaceId, Region, Statement, Terminator};
use rexla_runtime::{Address, Result};

use super::access::Storage;
use super::jit::{self, Assembler, Convention};
use super::nest;
use super::ops::scalar_type;
use crate::emit::Pages;

const WORD: usize = size_of::<Address>();

pub(super) fn compile(region: &Region) -> Result<Option<Pages>> {
    jit::compile(Convention::C, (&[I64, I64], None), |asm, parameters| {
        let declare = |place: &Place| match *place {
            Place::Registers { dtype, elements } => {
                (0..elements).map(|_| asm.builder().declare_var(scalar_type(dtype))).collect()
            }
            _ => Vec::new(),
        };
        let variables = region.places.iter().map(declare).collect();
        Writer { asm, region, arguments: parameters[0], context: parameters[1], variables }.write();
    })
}

struct Writer<'a, 'f> {
    asm: &'a Assembler<'f>,
    region: &'a Region,
    arguments: Value,
    context: Value,
    /// Those of each place.
    variables: Vec<Vec<Variable>>,
}

impl Writer<'_, '_> {
    fn write(&self) {
        let (asm, region) = (self.asm, self.region);
        for (position, &place) in (region.buffers + 1..).zip(&region.received) {
            let Place::Registers { dtype, .. } = region.place(place) else { continue };
            asm.set(self.variables[place.index()][0], asm.low_bits(self.argument(position), dtype));
        }
        let labels: Vec<_> = region.blocks.iter().map(|_| asm.block()).collect();
        ins!(asm, jump(labels[0], &[]));
        for (block, &label) in region.blocks.iter().zip(&labels) {
            asm.builder().switch_to_block(label);
            if block.is_cold {
                asm.builder().set_cold_block(label);
            }
            block.statements.iter().for_each(|statement| self.statement(statement));
            match block.terminator {
                Terminator::Jump(to) => ins!(asm, jump(labels[to.index()], &[])),
                Terminator::Branch { flag, then, otherwise } => {
                    let [then, otherwise] = [then, otherwise].map(|to| labels[to.index()]);
                    // Cranelift lays out the second target first, and `then` is a loop's body.
                    let flag = self.scalar(flag);
                    let is_clear = ins!(asm, icmp(IntCC::Equal, flag, asm.like(flag, 0)));
                    ins!(asm, brif(is_clear, otherwise, &[], then, &[]))
                }
                Terminator::Return => ins!(asm, return_(&[])),
            };
        }
    }

    fn argument(&self, position: usize) -> Value {
        let flags = MemFlagsData::trusted().with_readonly().with_can_move();
        ins!(self.asm, load(I64, flags, self.arguments, (position * WORD) as i32))
    }

    fn scalar(&self, register: PlaceId) -> Value {
        self.asm.get(self.variables[register.index()][0])
    }

    fn storage(&self, place: PlaceId) -> Storage<'_> {
        let (asm, frame) = (self.asm, || self.argument(self.region.buffers));
        let (start, offset, is_constant) = match self.region.place(place) {
            Place::Registers { dtype, .. } => {
                return Storage::Registers(dtype, &self.variables[place.index()]);
            }
            Place::Argument { position, written } => (self.argument(position), 0, !written),
            Place::Frame { offset } => (frame(), offset as i64, false),
            Place::Indirect { offset } => (ins!(asm, iadd(frame(), self.scalar(offset))), 0, false),
        };
        Storage::Memory { start, offset, is_constant }
    }

    fn statement(&self, statement: &Statement) {
        match statement {
            Statement::Inline { kernel, places } => {
                let buffers: Vec<_> = places.iter().map(|&place| self.storage(place)).collect();
                nest::emit(self.asm, kernel, &buffers);
            }
            Statement::Call { program, places } => self.call(*program, places),
        }
    }

    fn call(&self, program: usize, places: &[PlaceId]) {
        let (asm, bytes) = (self.asm, (places.len() * WORD) as u32);
        let slot = StackSlotData::new(StackSlotKind::ExplicitSlot, bytes, WORD.ilog2() as u8);
        let slot = asm.builder().create_sized_stack_slot(slot);
        let list = ins!(asm, stack_addr(I64, slot, 0));
        for (at, &place) in places.iter().enumerate() {
            let Storage::Memory { start, offset, .. } = self.storage(place) else {
                unreachable!("a call takes only memory")
            };
            let address = ins!(asm, iadd(start, asm.word(offset)));
            ins!(asm, store(MemFlagsData::trusted(), address, list, (at * WORD) as i32));
        }
        let args = [self.context, asm.word(program as i64), list, asm.word(places.len() as i64)];
        let has_run = asm.call(Convention::C, super::call as _, &args, I32);
        let [next, failed] = [(); 2].map(|()| asm.block());
        asm.builder().set_cold_block(failed);
        ins!(asm, brif(has_run, next, &[], failed, &[]));
        asm.enter(failed);
        ins!(asm, return_(&[]));
        asm.enter(next);
    }
}

impl Assembler<'_> {
    fn low_bits(&self, word: Value, dtype: DType) -> Value {
        match dtype.bytes() {
            8 => self.bitcast(word, DType::U64, dtype),
            _ => self.bitcast(ins!(self, ireduce(I32, word)), DType::U32, dtype),
        }
    }
}
