//! A typed builder of one PTX function, from SSA values and structured control flow.
//!
//! It does value numbering and loop-invariant code motion as it goes: a computation without side
//! effects is emitted once, outside every loop that it does not vary in. Schedules therefore ask
//! for what they need where they need it, and a value that two points or two passes share stays in
//! its register. Nothing moves out of a branch, which may guard a load or hide a slow path.

mod control;
mod hopper;
mod instruction;
mod memory;
mod module;
mod tensor;
mod value;
mod warp;

use std::cell::RefCell;
use std::fmt::{Display, Write};

use rexla_ir::DType;
use rustc_hash::FxHashMap;

use crate::gpu::Isa;
use crate::{Argument, Gpu, Options};

pub use hopper::{DEADLOCK_TIMEOUT, Descriptor, Factor, RegisterSplit, WARPGROUP, WARPGROUP_WARPS};
pub use instruction::{count, tree};
pub use memory::{Array, Packed, Place, VECTOR_BYTES};
use value::{Class, Reg};
pub use value::{Guard, Operand, Pred, Val, suffix};

pub const WARP: i64 = 32;

/// A linear launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: i64,
    pub threads: i64,
}

#[derive(Default)]
struct Scope {
    code: String,
    /// The results of each computation in `code`, by its text.
    known: FxHashMap<String, Vec<Reg>>,
    is_loop: bool,
}

struct State {
    /// The function's body, then each open branch or loop.
    scopes: Vec<Scope>,
    registers: [u32; Class::ALL.len()],
    labels: u32,
    arguments: Vec<Argument>,
    shared_bytes: i64,
    resident_blocks: Option<u32>,
    /// The registers that `setmaxnreg` assumes each thread starts with.
    starting_registers: Option<u32>,
    /// The launches that the grid is cut into, and the parameter with a launch's first block.
    launch_split: Option<(u64, Val)>,
    isa: Isa,
    /// The values that indices refer to.
    variables: Vec<Val>,
    variable_ids: FxHashMap<Val, u32>,
    /// The `f32` that each 16-bit float was rounded from, so that two can be rounded at once.
    unrounded: FxHashMap<Val, Val>,
    /// The word and the bit that each narrow element was taken from.
    extracted: FxHashMap<Val, (Val, u32)>,
}

pub struct Builder {
    pub gpu: Gpu,
    pub options: Options,
    state: RefCell<State>,
}

impl Builder {
    pub fn new(gpu: Gpu, options: Options) -> Self {
        let state = State {
            scopes: vec![Scope::default()],
            registers: Default::default(),
            labels: 0,
            arguments: Vec::new(),
            shared_bytes: 0,
            resident_blocks: None,
            starting_registers: None,
            launch_split: None,
            isa: Isa::BASE,
            variables: Vec::new(),
            variable_ids: FxHashMap::default(),
            unrounded: FxHashMap::default(),
            extracted: FxHashMap::default(),
        };
        Self { gpu, options, state: RefCell::new(state) }
    }

    /// Whether the card has these instructions. If so, the module's header will ask for them.
    pub fn enable(&self, isa: Isa) -> bool {
        let available =
            isa.runs_on(&self.gpu) && (!self.options.portable || isa.target == Isa::BASE.target);
        if available {
            let mut state = self.state.borrow_mut();
            state.isa = state.isa.join(isa);
        }
        available
    }

    /// Asks `ptxas` to use few enough registers for this many blocks on a multiprocessor.
    pub fn min_blocks_per_sm(&self, blocks: u32) {
        self.state.borrow_mut().resident_blocks = Some(blocks);
    }

    /// Spreads the grid over about so many launches. Comes before any use of the block's number.
    pub fn split_launch(&self, launches: u64) {
        let first = self.parameter(Argument::FirstBlock).retyped(DType::S64);
        self.state.borrow_mut().launch_split = Some((launches, first));
    }

    pub fn is_launch_split(&self) -> bool {
        self.state.borrow().launch_split.is_some()
    }

    /// The number of the thread's block in the whole grid.
    pub fn block_number(&self) -> Val {
        let (own, launch_split) = (self.special("%ctaid.x"), self.state.borrow().launch_split);
        launch_split.map_or(own, |(_, first)| self.add(own, self.resize(first, own.dtype)))
    }

    /// A parameter, which keeps `value` out of the PTX.
    pub fn scalar_parameter(&self, value: i64) -> Val {
        self.parameter(Argument::Scalar(value as u64)).retyped(DType::S64)
    }

    /// A number for `value`, the same each time, by which an index can refer to it.
    pub fn intern(&self, value: Val) -> u32 {
        let State { variables, variable_ids, .. } = &mut *self.state.borrow_mut();
        *variable_ids.entry(value).or_insert_with(|| {
            variables.push(value);
            variables.len() as u32 - 1
        })
    }

    pub fn interned(&self, id: u32) -> Val {
        self.state.borrow().variables[id as usize]
    }

    /// The result of `emit`, which has no side effect and reads only `operands`.
    pub fn once(&self, name: &str, operands: &[Val], emit: impl FnOnce() -> Val) -> Val {
        let dtype = operands[0].dtype;
        let operands: Vec<&dyn Operand> = operands.iter().map(|value| value as _).collect();
        let name = format!("{name} of {dtype}");
        Val::in_register(dtype, self.shared(&name, &operands, || vec![self.register(emit())])[0])
    }

    /// A parameter, as a `u64`.
    pub fn parameter(&self, argument: Argument) -> Val {
        let at = self.state.borrow().arguments.len();
        self.state.borrow_mut().arguments.push(argument);
        self.op("ld.param.u64", DType::U64, &[&Name(&format!("[p{at}]"))])
    }

    fn fresh(&self, class: Class) -> Reg {
        let mut state = self.state.borrow_mut();
        let number = state.registers[class as usize];
        state.registers[class as usize] += 1;
        Reg { class, number, depth: state.scopes.len() - 1 }
    }

    fn append(&self, text: impl Display) {
        let mut state = self.state.borrow_mut();
        let scope = state.scopes.last_mut().expect("the function's scope is never closed");
        write!(scope.code, "{text}").expect("writing to a string cannot fail");
    }

    fn line(&self, instruction: impl Display) {
        self.append(format_args!("\t{instruction};\n"));
    }

    /// The registers that `emit` fills, from an earlier call if one is in scope.
    fn shared(
        &self,
        name: &str,
        operands: &[&dyn Operand],
        emit: impl FnOnce() -> Vec<Reg>,
    ) -> Vec<Reg> {
        let key = format!("{name} {}", list(operands));
        let mut state = self.state.borrow_mut();
        if let Some(known) = state.scopes.iter().find_map(|scope| scope.known.get(&key)) {
            return known.clone();
        }
        let branch = state.scopes.iter().rposition(|scope| !scope.is_loop).unwrap_or(0);
        let depth = operands.iter().map(|operand| operand.depth()).fold(branch, usize::max);
        let inner = state.scopes.split_off(depth + 1);
        drop(state);

        let results = emit();
        let mut state = self.state.borrow_mut();
        state.scopes[depth].known.insert(key, results.clone());
        state.scopes.extend(inner);
        results
    }
}

/// An operand that is the same throughout a thread, such as a special register.
struct Name<'a>(&'a str);

impl Display for Name<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

impl Operand for Name<'_> {
    fn depth(&self) -> usize {
        0
    }
}

fn list<T: Display>(items: &[T]) -> String {
    items.iter().map(T::to_string).collect::<Vec<_>>().join(", ")
}
