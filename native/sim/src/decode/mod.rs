//! Checks each instruction as an assembler would, and turns it into ops for the interpreter.
//!
//! An instruction's decoder takes the modifiers that it understands. One that is left over is
//! refused, as is an unknown opcode, so nothing is ever silently ignored.

mod asynchronous;
mod bits;
mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod memory;
mod movement;
mod operands;
mod rows;
mod tensor;

use crate::exec::fast;
use crate::exec::program::{Action, Alu, Definedness, Meaning, Op, Program, Scalar};
use crate::exec::registers::{Slot, Width};
use crate::ptx::ast::Function;
use crate::ptx::flat::{Arg, Body, Instruction};
use crate::ptx::isa::{Isa, dotted};
use crate::ptx::types::Type;
use crate::ptx::{Checked, refuse};
use rows::Rows;

pub fn decode(kernel: &Function, body: &Body, isa: Isa) -> Checked<Program> {
    let (mut rows, mut ops) = (Rows::new(body), Vec::new());
    let mut starts = Vec::new();
    for (index, instruction) in body.instructions.iter().enumerate() {
        starts.push(ops.len());
        let mut modifiers: Vec<_> = instruction.opcode.split('.').collect();
        let name = modifiers.remove(0);
        Decoder {
            body,
            isa,
            instruction,
            name,
            modifiers,
            guard: None,
            rows: &mut rows,
            ops: &mut ops,
        }
        .run()?;
        if let Some(first) = ops.get_mut(starts[index]) {
            first.watched = rows.watched(instruction);
        }
        rows.retire(index, instruction);
    }
    starts.push(ops.len());
    ops.push(Op { line: kernel.line, guard: None, watched: Box::default(), action: Action::Exit });
    for op in &mut ops {
        if let Action::Branch(target) = &mut op.action {
            *target = starts[body.labels[*target]];
        }
    }
    let (rows, presets) = rows.finish();
    Ok(Program {
        name: kernel.name.into(),
        isa,
        ops,
        instructions: (starts.windows(2).zip(&body.instructions))
            .map(|(ops, instruction)| (ops[0]..ops[1], instruction.opcode.into()))
            .collect(),
        rows,
        presets,
        layout: body.layout.clone(),
        bounds: kernel.bounds,
        text: Default::default(),
        granted_registers: None,
    })
}

/// The decoding of one instruction.
struct Decoder<'a> {
    body: &'a Body<'a>,
    isa: Isa,
    instruction: &'a Instruction<'a>,
    name: &'a str,
    /// Those not yet taken.
    modifiers: Vec<&'a str>,
    guard: Option<(Slot, bool)>,
    rows: &'a mut Rows,
    ops: &'a mut Vec<Op>,
}

impl<'a> Decoder<'a> {
    fn run(mut self) -> Checked {
        self.decode_guard()?;
        let is_float =
            self.modifiers.iter().any(|name| Type::named(name).and_then(Type::format).is_some());
        match self.name {
            "add" | "sub" | "mul" | "mad" | "div" | "abs" | "neg" | "min" | "max" if is_float => {
                self.float()
            }
            "fma" | "rcp" | "sqrt" | "rsqrt" | "sin" | "cos" | "lg2" | "ex2" | "tanh"
            | "copysign" => self.float(),
            "add" | "sub" | "addc" | "subc" | "mul" | "mad" | "madc" | "mul24" | "mad24" => {
                self.sum_of_products()
            }
            "div" | "rem" | "abs" | "neg" | "min" | "max" | "sad" => self.integer(),
            "dp4a" | "dp2a" => self.packed_dot(),
            "and" | "or" | "xor" | "not" | "cnot" | "lop3" => self.logic(),
            "shl" | "shr" | "shf" => self.shift(),
            "popc" | "clz" | "brev" | "bfind" | "bfe" | "bfi" | "bmsk" | "szext" => {
                self.bit_field()
            }
            "prmt" => self.permute(),
            "setp" | "set" => self.compare(),
            "selp" | "slct" => self.select(),
            "testp" => self.classify(),
            "cvt" => self.convert(),
            "mov" => self.mov(),
            "cvta" | "isspacep" => self.address_space(),
            "ld" | "ldu" | "st" => self.load_or_store(),
            "atom" | "red" => self.atomic(),
            "mma" => self.mma(),
            "ldmatrix" | "stmatrix" => self.matrices(),
            "wgmma" => self.wgmma(),
            "setmaxnreg" => self.set_registers(),
            "cp" => self.copy_async(),
            "mbarrier" => self.mbarrier(),
            "fence" if matches!(self.modifiers.first(), Some(&("proxy" | "mbarrier_init"))) => {
                self.asynchronous_fence()
            }
            "elect" => self.elect(),
            "prefetch" | "membar" | "fence" | "nanosleep" => self.hint(),
            "bra" | "ret" | "exit" | "trap" => self.jump(),
            "bar" | "barrier" => self.barrier(),
            "shfl" => self.shuffle(),
            "vote" | "redux" | "match" | "activemask" => self.vote(),
            _ => self.refuse("the instruction is unknown or not implemented"),
        }?;
        match self.modifiers.first() {
            Some(extra) => self.refuse(&format!(".{extra} is illegal here or not implemented")),
            None => Ok(()),
        }
    }

    fn decode_guard(&mut self) -> Checked {
        let (id, negated) = match self.instruction.guard {
            None => return Ok(()),
            Some(Arg::Register(id)) => (id, false),
            Some(Arg::Not(id)) => (id, true),
            Some(_) => return self.refuse("the guard is not a predicate register"),
        };
        let mut guard = self.source(&Arg::Register(id), Type::PRED)?;
        // An instruction of several ops may overwrite its own guard before the last of them.
        let mut mentioned = false;
        self.instruction
            .args
            .iter()
            .for_each(|arg| arg.each_register(&mut |other| mentioned |= other == id));
        if mentioned {
            let copy = self.rows.scratch(Width::Pred);
            self.copy(copy, guard, Type::PRED);
            guard = copy;
        }
        self.guard = Some((guard, negated));
        Ok(())
    }

    fn refuse<T>(&self, reason: &str) -> Checked<T> {
        refuse(self.instruction.line, format!("{}: {reason}", self.instruction.opcode))
    }

    /// Refuses a module that declares less than this PTX version and target, both times ten.
    fn needs(&self, version: u32, sm: u32) -> Checked {
        if self.isa.sm < sm {
            self.refuse(&format!("needs .target sm_{sm} or higher"))
        } else if self.isa.version < version {
            self.refuse(&format!("needs .version {} or later", dotted(version)))
        } else {
            Ok(())
        }
    }

    /// Takes the first modifier that is among `choices`, which spaces separate.
    fn choice(&mut self, choices: &str) -> Option<&'a str> {
        let index = self
            .modifiers
            .iter()
            .position(|modifier| choices.split_terminator(' ').any(|choice| choice == *modifier))?;
        Some(self.modifiers.remove(index))
    }

    fn flag(&mut self, name: &str) -> bool {
        self.choice(name).is_some()
    }

    /// Takes one of `choices`, which the ISA gained with this version and target.
    fn flag_since(&mut self, choices: &str, version: u32, sm: u32) -> Checked<bool> {
        if self.flag(choices) { self.needs(version, sm).map(|()| true) } else { Ok(false) }
    }

    fn required(&mut self, choices: &str) -> Checked<&'a str> {
        match self.choice(choices) {
            Some(choice) => Ok(choice),
            None => self.refuse(&format!("needs one of .{}", choices.replace(' ', " ."))),
        }
    }

    fn ty(&mut self, choices: &str) -> Checked<Type> {
        Ok(Type::named(self.required(choices)?).expect("the choices are types"))
    }

    fn args(&self, count: usize) -> Checked<&'a [Arg<'a>]> {
        match &self.instruction.args[..] {
            args if args.len() == count => Ok(args),
            args => self.refuse(&format!("takes {count} operands, not {}", args.len())),
        }
    }

    fn push(&mut self, action: Action) {
        let (line, guard) = (self.instruction.line, self.guard);
        self.ops.push(Op { line, guard, watched: Box::default(), action });
    }

    /// Adds an op that computes `scalar` in each lane.
    fn emit(
        &mut self,
        (target, result): (Slot, Type),
        operands: &[(Slot, Type)],
        scalar: Scalar,
    ) -> &mut Alu {
        let sources = std::array::from_fn(|index| {
            operands.get(index).map_or(Slot::ZERO, |operand| operand.0)
        });
        let meaning = Box::new(Meaning {
            result,
            operands: operands.iter().map(|operand| operand.1).collect(),
            scalar,
        });
        self.push(Action::Alu(Alu {
            target,
            sources,
            definedness: Definedness::All,
            kernel: None,
            meaning,
        }));
        match self.ops.last_mut() {
            Some(Op { action: Action::Alu(alu), .. }) => alu,
            _ => unreachable!("the op was just added"),
        }
    }

    /// Adds the one op that is this whole instruction, vectorised if it is a common one.
    fn emit_whole(
        &mut self,
        target: (Slot, Type),
        operands: &[(Slot, Type)],
        scalar: Scalar,
    ) -> &mut Alu {
        let kernel = fast::lookup(self.instruction.opcode)
            .filter(|_| target.0.width == Width::of(target.1.bits));
        let alu = self.emit(target, operands, scalar);
        alu.kernel = kernel;
        alu
    }

    fn copy(&mut self, target: Slot, source: Slot, ty: Type) {
        self.emit((target, ty), &[(source, ty)], Box::new(|[a, ..]| a));
    }

    /// Decodes the common shape `d, a, b, ...`, with operands of these types.
    fn compute(
        &mut self,
        result: Type,
        operands: &[Type],
        scalar: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Checked {
        self.compute_boxed(result, operands, Box::new(scalar)).map(drop)
    }

    fn compute_boxed(
        &mut self,
        result: Type,
        operands: &[Type],
        scalar: Scalar,
    ) -> Checked<&mut Alu> {
        let args = self.args(1 + operands.len())?;
        let operands = self.sources(&args[1..], operands)?;
        let target = self.target(&args[0], result)?;
        Ok(self.emit_whole((target, result), &operands, scalar))
    }
}
