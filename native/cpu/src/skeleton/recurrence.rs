//! `Loop` kernels: a task takes a run of points through all trips.
//!
//! Each load is copied to a register of the task's own first, and the stores are copied from those
//! last. In between, one generated loop does the trips where it can, and else the interpreter.

use rexla_ir::Kernel;
use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_runtime::{Address, Result};
use smallvec::SmallVec;

use super::Config;
use crate::device::pointer;
use crate::emit::{self, Loops, Stream};
use crate::pool::Tasks;
use crate::scratch::Scratch;
use crate::simd::{self, CHUNK, Copier, Transfer, View};
use crate::tile::{self, Code, Frame, LANES, Request, Shape, Side, Span};

/// Points in a task. Its state is doubled while it is interpreted, and should stay in the first cache.
const POINTS: usize = LANES / 4;

struct Input {
    value: ValueId,
    buffer: usize,
    bytes: usize,
    /// Whether each point has an element of its own.
    varies: bool,
    copier: Copier,
}

enum Trips {
    Generated(Loops),
    Interpreted(Box<Code>, u64),
}

pub(crate) struct Loop {
    points: usize,
    task_points: usize,
    inputs: Vec<Input>,
    /// The input that takes each of a trip's results.
    carried: Vec<usize>,
    /// Each written buffer, with the input that ends as its value.
    stores: Vec<(usize, usize)>,
    trips: Trips,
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
                copier: simd::copier(level, bytes),
            })
        };
        let inputs: Vec<Input> = kernel.value_ids().filter_map(input).collect();
        let place = |load| inputs.iter().position(|it| it.value == load).expect("it is a load");
        let stores = kernel.stores.iter().map(|store| {
            let pair = pairs.iter().find(|[_, next]| *next == store.value);
            (store.buffer, place(pair.expect("only state is stored")[0]))
        });

        let (points, axes) = (kernel.extent(Role::Outer) as usize, kernel.axes_with(Role::Outer));
        let task_points = points.min(config.sized(POINTS));
        let side = Side { axis: axes.iter().next(), length: task_points };
        let request = Request {
            given: inputs.iter().map(|it| (it.value, Span::Full, axes)).collect(),
            results: pairs.iter().map(|[_, next]| *next).collect(),
            ..Request::default()
        };
        let shape = Shape::new(Side::NONE, side);
        let body = emit::is_enabled(level).then(|| tile::recurrence(kernel, shape, &request));
        let trips = match body.flatten().and_then(|body| Loops::new(&[body])) {
            Some(loops) => Trips::Generated(loops),
            None => {
                Trips::Interpreted(Code::new(kernel, level, shape, &request).into(), kernel.trips())
            }
        };
        let carried = pairs.iter().map(|[load, _]| place(*load)).collect();
        Self { points, task_points, carried, stores: stores.collect(), inputs, trips }
    }

    pub fn tasks(&self) -> usize {
        self.points.div_ceil(self.task_points)
    }

    /// # Safety
    /// As for [`super::Schedule::run`].
    pub unsafe fn run(
        &self,
        buffers: &[Address],
        tasks: Tasks,
        scratch: &mut Scratch,
    ) -> Result<()> {
        // For each input, its register and a spare one.
        let mut registers = SmallVec::<[[View; 2]; 8]>::new();
        for &Input { bytes, .. } in &self.inputs {
            let size = self.task_points.next_multiple_of(CHUNK) * bytes;
            registers.push(
                [scratch.take(size)?, scratch.take(size)?].map(|it| View::new(it, size, bytes)),
            );
        }
        let (mut frame, workspace) = match &self.trips {
            Trips::Generated(loops) => (None, scratch.take(loops.workspace)?.cast::<Stream>()),
            Trips::Interpreted(code, _) => {
                (Some(Frame::new(code, buffers, scratch)?), std::ptr::null_mut())
            }
        };
        for first in tasks.map(|task| task * self.task_points) {
            let lanes = self.task_points.min(self.points - first);
            let padded = lanes.next_multiple_of(CHUNK);
            // SAFETY: the points are this task's, and registers hold whole chunks of them. The kernel
            // promises that a buffer has an element for each point, unless its load is of the first.
            unsafe {
                for (input, &[to, _]) in self.inputs.iter().zip(&registers) {
                    let step = if input.varies { input.bytes } else { 0 };
                    let from = View::new(pointer(buffers[input.buffer]), 0, step).from(0, first);
                    input.copy(to, from, lanes);
                    // Leftovers in the spare lanes could be denormal, and slow every trip.
                    let last = View { lane_stride: 0, ..from.from(0, lanes - 1) };
                    input.copy(to.from(0, lanes), last, padded - lanes);
                }
                match (&self.trips, &mut frame) {
                    (Trips::Generated(loops), _) => {
                        for (at, [register, _]) in registers.iter().enumerate() {
                            workspace.add(at).write(Stream { start: register.start, row: 0 });
                        }
                        loops.call(0, workspace, 1, padded);
                    }
                    (Trips::Interpreted(_, trips), Some(frame)) => {
                        (0..*trips).for_each(|_| self.trip(frame, &mut registers, lanes));
                    }
                    (Trips::Interpreted(..), None) => unreachable!("code has a frame"),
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
    unsafe fn trip(&self, frame: &mut Frame, registers: &mut [[View; 2]], lanes: usize) {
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
    /// As for [`Copier`], with one row.
    unsafe fn copy(&self, to: View, from: View, lanes: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.copier)(&Transfer { to, from, rows: 1, lanes }) }
    }
}
