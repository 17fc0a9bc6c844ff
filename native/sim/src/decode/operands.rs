//! Checks operands against the types that an instruction expects, and finds their rows.

use super::Decoder;
use crate::exec::program::{Action, Address, Preset};
use crate::exec::registers::{Slot, Width};
use crate::ptx::Checked;
use crate::ptx::ast::Literal;
use crate::ptx::flat::{Arg, Place, Storage};
use crate::ptx::types::{Kind, Space, Type};

impl Decoder<'_> {
    fn register(&mut self, id: usize, ty: Type, written: bool) -> Checked<Slot> {
        let wider = matches!(self.name, "ld" | "ldu" | "st" | "cvt");
        if !ty.accepts(self.body.registers[id], wider) {
            return self.refuse("operand type mismatch");
        }
        Ok(self.rows.register(id, written))
    }

    pub(super) fn constant(&mut self, bits: u64, ty: Type) -> Slot {
        self.rows.preset(Preset::Constant(ty.extend(bits)), Width::of(ty.bits))
    }

    pub(super) fn source(&mut self, arg: &Arg, ty: Type) -> Checked<Slot> {
        match *arg {
            Arg::Register(id) => self.register(id, ty, false),
            Arg::Not(id) if ty == Type::PRED => {
                let (source, negation) =
                    (self.register(id, ty, false)?, self.rows.scratch(Width::Pred));
                self.emit((negation, ty), &[(source, ty)], Box::new(|[a, ..]| !a));
                Ok(negation)
            }
            Arg::Literal(literal) => match literal.bits(ty) {
                Some(bits) => Ok(self.constant(bits, ty)),
                None => self.refuse("operand type mismatch in a constant"),
            },
            Arg::Special(name) => self.special(name, ty),
            _ => self.refuse("expected a register or a constant"),
        }
    }

    pub(super) fn sources(&mut self, args: &[Arg], types: &[Type]) -> Checked<Vec<(Slot, Type)>> {
        args.iter().zip(types).map(|(arg, &ty)| Ok((self.source(arg, ty)?, ty))).collect()
    }

    pub(super) fn target(&mut self, arg: &Arg, ty: Type) -> Checked<Slot> {
        match *arg {
            Arg::Register(id) => self.register(id, ty, true),
            Arg::Sink => Ok(self.rows.scratch(Width::of(ty.bits))),
            Arg::Special(name) => self.refuse(&format!("{name} is not a declared register")),
            _ => self.refuse("the destination is not a register"),
        }
    }

    /// A constant that must be one of `choices`.
    pub(super) fn immediate(&self, arg: &Arg, choices: &[i64]) -> Checked<i64> {
        match *arg {
            Arg::Literal(Literal::Integer(bits)) if choices.contains(&(bits as i64)) => {
                Ok(bits as i64)
            }
            _ => self.refuse(&format!("expected a constant among {choices:?}")),
        }
    }

    /// An address in the `named` space, of something that can only be in the `needed` one.
    pub(super) fn place(&mut self, arg: &Arg, named: Space, needed: Space) -> Checked<Address> {
        let (space, base, offset) = self.address(arg, named)?;
        match space {
            _ if needed == Space::Generic => {
                Ok(Address { space: needed, base, offset: offset.wrapping_add(space.window()) })
            }
            _ if space == needed || space == Space::Generic => Ok(Address { space, base, offset }),
            _ => self.refuse("the variable is in another state space"),
        }
    }

    fn special(&mut self, name: &str, ty: Type) -> Checked<Slot> {
        let (stem, axis) = match name.split_once('.') {
            Some((stem, axis)) => (stem, ["x", "y", "z"].iter().position(|&known| known == axis)),
            None => (name, None),
        };
        let preset =
            match (stem, axis) {
                ("%tid", Some(axis)) => Some(Preset::Thread(axis)),
                ("%ntid", Some(axis)) => Some(Preset::BlockSize(axis)),
                ("%ctaid", Some(axis)) => Some(Preset::Block(axis)),
                ("%nctaid", Some(axis)) => Some(Preset::GridSize(axis)),
                _ => match name {
                    "%laneid" => Some(Preset::Lane),
                    "%warpid" => Some(Preset::Warp),
                    "%lanemask_lt" => Some(Preset::LaneMask([true, false, false])),
                    "%lanemask_le" => Some(Preset::LaneMask([true, true, false])),
                    "%lanemask_eq" => Some(Preset::LaneMask([false, true, false])),
                    "%lanemask_ge" => Some(Preset::LaneMask([false, true, true])),
                    "%lanemask_gt" => Some(Preset::LaneMask([false, false, true])),
                    "%dynamic_smem_size" => Some(Preset::DynamicShared),
                    "%smid" => Some(Preset::Constant(0)),
                    "%clock" | "%clock64" | "%globaltimer" | "%globaltimer_hi" => None,
                    _ => return self.refuse(&format!(
                        "{name} is not declared, or is a special register that is not implemented"
                    )),
                },
            };
        if !matches!(self.name, "mov" | "cvt") {
            return self.refuse(&format!("{name} can be read only by mov and cvt"));
        }
        let own = if matches!(name, "%clock64" | "%globaltimer") { Type::U64 } else { Type::U32 };
        if !ty.accepts(own, axis.is_some() || self.name == "cvt") {
            return self.refuse("operand type mismatch");
        }
        Ok(match preset {
            Some(preset) => self.rows.preset(preset, Width::Word),
            None => {
                let slot = self.rows.scratch(Width::Double);
                self.push(if name == "%globaltimer_hi" {
                    Action::Ticks(slot)
                } else {
                    Action::Clock(slot)
                });
                slot
            }
        })
    }

    /// The memory that holds a variable, and its address there.
    pub(super) fn locate(&self, place: Place) -> (Space, u64) {
        match place.storage {
            Storage::Own => (place.space, place.address),
            Storage::Frame => (Space::Local, place.address),
            Storage::Dynamic => {
                (Space::Shared, place.address.wrapping_add(self.body.layout.dynamic_shared_at))
            }
        }
    }

    /// Decodes `[base+offset]` in the space that the instruction names, into the space to access.
    pub(super) fn address(&mut self, arg: &Arg, space: Space) -> Checked<(Space, Slot, u64)> {
        let Arg::Address(base, offset) = arg else {
            return self.refuse("expected an address in brackets");
        };
        match **base {
            Arg::Variable(place)
                if space == place.space
                    || (space == Space::Generic && place.space != Space::Param) =>
            {
                let (space, address) = self.locate(place);
                Ok((space, self.constant(0, Type::U64), address.wrapping_add(*offset)))
            }
            Arg::Variable(_) => self.refuse("the variable is in another state space"),
            Arg::Register(id) => {
                let ty = self.body.registers[id];
                let needs_64 = matches!(space, Space::Global | Space::Generic | Space::Const);
                if matches!(ty.kind, Kind::Float(_)) || ty.bits < if needs_64 { 64 } else { 32 } {
                    return self.refuse("operand type mismatch in the address");
                }
                Ok((space, self.rows.register(id, false), *offset))
            }
            _ => Ok((space, self.source(base, Type::U64)?, *offset)),
        }
    }
}
