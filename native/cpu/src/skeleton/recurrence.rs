//! `Loop` kernels, with the loops interchanged: a task takes a few points through all iterations,
//! so that their state stays in registers or in L1.
//!
//! Each load is copied to a register of the task's own first, and the stores are copied from those
//! last. In between, one generated loop runs the iterations where it can, and else the interpreter.

use rexla_host::interrupt::checkpoint;
use rexla_ir::Kernel;
use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_runtime::{Address, Result};
use smallvec::SmallVec;

use super::config::Config;
use crate::address::pointer;
use crate::arena::Arena;
use crate::emit::{self, JitCode, Stream};
use crate::pool::Tasks;
use crate::simd::{self, CHUNK, CopyArgs, CopyFn, View};
use crate::tile::{self, Code, Frame, Request, Shape, Side, Span, TILE_ELEMENTS};

/// Points in a task. Guessed: the interpreter double-buffers their state, which should stay in L1.
const TASK_POINTS: usize = TILE_ELEMENTS / 4;

struct Input {
    value: ValueId,
    buffer: usize,
    bytes: usize,
    /// Whether each point has an element of its own.
    varies: bool,
    copier: CopyFn,
}

enum Engine {
    Generated(JitCode),
    Interpreted(Box<Code>, u64),
}

pub(crate) struct Loop {
    points: usize,
    task_points: usize,
    inputs: Vec<Input>,
    /// The input that takes each of an iteration's results.
    carried: Vec<usize>,
    /// Each written buffer, with the input that ends as its value.
    stores: Vec<(usize, usize)>,
    engine: Engine,
}

impl Loop {
    pub fn new(kernel: &Kernel, config: Config) -> Self {
        let level = config.level;
        let pairs = kernel.recurrence.as_ref().map_or(&[][..], |it| &it.carried);
        let input = |value| {
            let Scalar::Load { buffer, index, .. } = &kernel.value(value).scalar else {
                return None;
            };
            let (bytes, varies) = (kernel.value(value).dtype.bytes(), !index.axes().is_empty());
            Some(Input {
                value,
                buffer: *buffer,
                bytes,
                varies,
                copier: simd::copy_fn(level, bytes),
            })
        };
        let inputs: Vec<Input> = kernel.value_ids().filter_map(input).collect();
        let place = |load| inputs.iter().position(|it| it.value == load).expect("it is a load");
        let stores = kernel.stores.iter().map(|store| {
            let pair = pairs.iter().find(|[_, next]| *next == store.value);
            (store.buffer, place(pair.expect("only state is stored")[0]))
        });

        let (points, axes) = (kernel.extent(Role::Outer) as usize, kernel.axes_with(Role::Outer));
        let task_points = points.min(config.sized(TASK_POINTS));
        let side = Side { axis: axes.iter().next(), length: task_points };
        let request = Request {
            given: inputs.iter().map(|it| (it.value, Span::Full, axes)).collect(),
            results: pairs.iter().map(|[_, next]| *next).collect(),
            ..Request::default()
        };
        let shape = Shape::new(Side::NONE, side);
        let body = emit::is_enabled(level).then(|| tile::recurrence(kernel, shape, &request));
        let engine = match body.flatten().and_then(|body| JitCode::new(&[body])) {
            Some(jit) => Engine::Generated(jit),
            None => Engine::Interpreted(
                Code::new(kernel, level, shape, &request).into(),
                kernel.iterations(),
            ),
        };
        let carried = pairs.iter().map(|[load, _]| place(*load)).collect();
        Self { points, task_points, carried, stores: stores.collect(), inputs, engine }
    }

    pub fn tasks(&self) -> usize {
        self.points.div_ceil(self.task_points)
    }

    /// # Safety
    /// As for [`super::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
        // For each input, its register and a spare one.
        let mut registers = SmallVec::<[[View; 2]; 8]>::new();
        for &Input { bytes, .. } in &self.inputs {
            let size = self.task_points.next_multiple_of(CHUNK) * bytes;
            registers.push(
                [scratch.take(size)?, scratch.take(size)?].map(|it| View::new(it, size, bytes)),
            );
        }
        let (mut frame, workspace) = match &self.engine {
            Engine::Generated(jit) => (None, scratch.take(jit.workspace)?.cast::<Stream>()),
            Engine::Interpreted(code, _) => {
                (Some(Frame::new(code, buffers, scratch)?), std::ptr::null_mut())
            }
        };
        for first in tasks.map(|task| task * self.task_points) {
            checkpoint();
            let lanes = self.task_points.min(self.points - first);
            let padded = lanes.next_multiple_of(CHUNK);
            // SAFETY: the points are this task's, and registers hold whole chunks of them. The kernel
            // promises that a buffer has an element for each point, unless its load is of the first.
            unsafe {
                for (input, &[to, _]) in self.inputs.iter().zip(&registers) {
                    let step = if input.varies { input.bytes } else { 0 };
                    let from = View::new(pointer(buffers[input.buffer]), 0, step).from(0, first);
                    input.copy(to, from, lanes);
                    // Leftovers in the spare lanes could be denormal, and slow every iteration.
                    let last = View { lane_stride: 0, ..from.from(0, lanes - 1) };
                    input.copy(to.from(0, lanes), last, padded - lanes);
                }
                match (&self.engine, &mut frame) {
                    (Engine::Generated(jit), _) => {
                        for (at, [register, _]) in registers.iter().enumerate() {
                            workspace
                                .add(at)
                                .write(Stream { start: register.start, row_stride: 0 });
                        }
                        jit.call(0, workspace, 1, padded);
                    }
                    (Engine::Interpreted(_, iterations), Some(frame)) => {
                        (0..*iterations).for_each(|_| self.iterate(frame, &mut registers, lanes));
                    }
                    (Engine::Interpreted(..), None) => unreachable!("code has a frame"),
                }
                for &(buffer, at) in &self.stores {
                    let to = View::new(pointer(buffers[buffer]), 0, self.inputs[at].bytes);
                    self.inputs[at].copy(to.from(0, first), registers[at][0], lanes);
                }
            }
        }
        Ok(())
    }

    /// A result may be another input as it is, so the next state goes to the spare registers.
    ///
    /// # Safety
    /// The frame is of this loop's code, and the registers hold `lanes` in whole chunks.
    unsafe fn iterate(&self, frame: &mut Frame, registers: &mut [[View; 2]], lanes: usize) {
        self.inputs.iter().zip(&*registers).for_each(|(input, it)| frame.give(input.value, it[0]));
        // SAFETY: the caller's promise. The code evaluates no index, so any point will do.
        unsafe {
            frame.run(&[], 1, lanes);
            for (result, &at) in self.carried.iter().enumerate() {
                registers[at].reverse();
                let padded = lanes.next_multiple_of(CHUNK);
                self.inputs[at].copy(registers[at][0], frame.result(result), padded);
            }
        }
    }
}

impl Input {
    /// # Safety
    /// As for [`CopyFn`], with one row.
    unsafe fn copy(&self, to: View, from: View, lanes: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.copier)(&CopyArgs { to, from, rows: 1, lanes }) }
    }
}
