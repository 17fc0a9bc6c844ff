//! The instructions of `sm_90a`: mbarriers, TMA, `setmaxnreg` and `wgmma`.
//!
//! A barrier is an element of a shared `u64` array. Its phase ends when it has had its count of
//! arrivals and all the bytes that those announced. All four warps of a warpgroup must reach each
//! `wgmma` instruction; warp `w` holds rows `16w..16w + 16`, laid out as for `mma`.

use std::time::Duration;

use rexla_ir::{CompareOp, DType, Index};

use super::memory::{SHARED_WINDOW, prefix};
use super::tensor::factor;
use super::value::Class;
use super::{Array, Builder, Guard, Name, Pred, Val, WARP, count, list};
use crate::gpu::Isa;
use crate::{Argument, TensorMap};

/// The threads that perform a `wgmma` together.
pub const WARPGROUP: i64 = 128;
pub const WARPGROUP_WARPS: i64 = WARPGROUP / WARP;
/// The registers of a multiprocessor, for each thread of one warpgroup.
const WARPGROUP_REGISTERS: i64 = 512;

/// A wait gives up once the upper half of the card's nanosecond timer has advanced this far, which
/// takes 8.6 to 12.9 s. Guessed: a sound wait takes microseconds, but time slicing and sanitizers
/// stretch it.
const TIMEOUT_TICKS: i64 = 3;

/// A kernel that gave up on a barrier has run for at least this long.
pub const DEADLOCK_TIMEOUT: Duration = Duration::from_nanos((TIMEOUT_TICKS as u64 - 1) << 32);

/// Registers per thread in a warp-specialised kernel: at launch, and after `setmaxnreg`.
pub struct RegisterSplit {
    pub initial: i64,
    pub producer: i64,
    pub consumer: i64,
}

impl RegisterSplit {
    /// The `consumers` warpgroups share what the one producer gives up, in multiples of 8.
    pub fn new(resident_blocks: i64, consumers: i64, producer: i64) -> Self {
        let initial = WARPGROUP_REGISTERS / (resident_blocks * (consumers + 1)) / 8 * 8;
        Self { initial, producer, consumer: (initial + (initial - producer) / consumers) / 8 * 8 }
    }
}

/// The registers that `wgmma` adds to. Unlike a [`Val`] they change, and behind the thread's back:
/// even a move between a `wgmma` and its wait makes `ptxas` run them one by one.
pub struct Accumulators(Vec<Val>);

/// A matrix in shared memory, of swizzled 128-byte lines.
#[derive(Clone, Copy)]
pub struct Descriptor {
    bits: Val,
    /// Whether a line runs along the matrix's side and not its depth. Not for TF32.
    transposed: bool,
}

/// The left operand of a `wgmma`.
#[derive(Clone, Copy)]
pub enum Factor {
    Shared(Descriptor),
    Registers([Val; 4]),
}

impl Builder {
    /// True in one lane, of a warp that all gets here. `ptxas` knows that it is just one.
    pub fn elect(&self) -> Pred {
        let (lane, elected) = (self.fresh(Class::B32), self.fresh(Class::Pred));
        self.line(format_args!("elect.sync {lane}|{elected}, 0xffffffff"));
        Pred(elected)
    }

    pub fn init_barrier(&self, barriers: Array, at: &Index, arrivals: i64) {
        self.enable(Isa::HOPPER);
        let barrier = self.in_brackets(barriers, at);
        self.line(format_args!("mbarrier.init.shared.b64 {barrier}, {arrivals}"));
    }

    pub fn arrive(&self, barriers: Array, at: &Index, guard: Guard) {
        let barrier = self.in_brackets(barriers, at);
        self.line(format_args!("{}mbarrier.arrive.shared.b64 _, {barrier}", prefix(guard)));
    }

    /// Arrives, and announces the bytes of the boxes that are about to be copied.
    pub fn arrive_expecting(&self, barriers: Array, at: &Index, bytes: i64) {
        let barrier = self.in_brackets(barriers, at);
        self.line(format_args!("mbarrier.arrive.expect_tx.shared.b64 _, {barrier}, {bytes}"));
    }

    /// Arrives once the thread's copies by [`Builder::cp_async`] are done, without waiting.
    pub fn cp_async_arrive(&self, barriers: Array, at: &Index) {
        let barrier = self.in_brackets(barriers, at);
        self.line(format_args!("cp.async.mbarrier.arrive.noinc.shared.b64 {barrier}"));
    }

    /// Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
    ///
    /// A card with no display never ends a deadlocked kernel, so the wait has a timeout. The timer is
    /// read only after a first try has failed, which itself waits for a while.
    pub fn wait_for_phase(&self, barriers: Array, at: &Index, parity: Val) {
        let barrier = self.in_brackets(barriers, at);
        let (again, done) = (self.label(), self.label());
        let [ended, in_time] = [(); 2].map(|()| self.fresh(Class::Pred));
        let [start, now] = [(); 2].map(|()| self.fresh(Class::B32));
        let try_wait = || {
            let wait = "mbarrier.try_wait.parity.shared.b64";
            self.line(format_args!("{wait} {ended}, {barrier}, {parity}"));
            self.line(format_args!("@{ended} bra {done}"));
        };
        try_wait();
        self.line(format_args!("mov.u32 {start}, %globaltimer_hi"));
        self.append(format_args!("{again}:\n"));
        self.line(".pragma \"nounroll\"");
        self.line(format_args!("mov.u32 {now}, %globaltimer_hi"));
        try_wait();
        self.line(format_args!("sub.s32 {now}, {now}, {start}"));
        self.line(format_args!("setp.lt.s32 {in_time}, {now}, {TIMEOUT_TICKS}"));
        self.line(format_args!("@{in_time} bra {again}"));
        self.line(if self.options.exits_on_deadlock { "exit" } else { "trap" });
        self.append(format_args!("{done}:\n"));
    }

    /// Makes the ordinary writes that this thread has seen visible to the async proxy: `wgmma` and
    /// TMA.
    pub fn fence_proxy(&self) {
        self.line("fence.proxy.async.shared::cta");
    }

    /// The address of a new parameter that holds `map`.
    pub fn tensor_map(&self, map: TensorMap) -> Val {
        self.enable(Isa::HOPPER);
        let name = format!("p{}", self.state.borrow().arguments.len());
        self.state.borrow_mut().arguments.push(Argument::TensorMap(Box::new(map)));
        self.op("cvta.param.u64", DType::U64, &[&self.op("mov.u64", DType::U64, &[&Name(&name)])])
    }

    pub fn prefetch_tensor_map(&self, map: Val) {
        self.line(format_args!("prefetch.tensormap [{map}]"));
    }

    /// Starts a copy of the box of `map` at `corner`, whose bytes count towards a barrier's phase.
    pub fn tma_load(
        &self,
        (shared, cell): (Array, &Index),
        (map, corner): (Val, &[Index]),
        (barriers, at): (Array, &Index),
    ) {
        let (to, barrier) = (self.in_brackets(shared, cell), self.in_brackets(barriers, at));
        let corner: Vec<Val> =
            corner.iter().map(|at| self.resize(self.index(at), DType::S32)).collect();
        self.line(format_args!(
            "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes {to}, [{map}, {}], {barrier}",
            corner.len(),
            self.vector_of(&corner)
        ));
    }

    /// Changes each thread's registers from `had` to `wanted`, for a whole warpgroup. More come only
    /// when another warpgroup of the block has given them up.
    pub fn setmaxnreg(&self, had: i64, wanted: i64) {
        self.state.borrow_mut().starting_registers = Some(had as u32);
        let direction = if wanted > had { "inc" } else { "dec" };
        self.line(format_args!("setmaxnreg.{direction}.sync.aligned.u32 {wanted}"));
    }

    /// The matrix that starts at `cell`, as if nothing were swizzled. If its lines run along its
    /// side, they go on `panel_bytes` further.
    pub fn descriptor(&self, shared: Array, cell: &Index, panel_bytes: Option<i64>) -> Descriptor {
        const SWIZZLE_128: i64 = 1 << 30;
        const EIGHT_LINES: i64 = 1024;
        // Addresses and distances count in 16 bytes, and have 14 bits.
        let base = self.bitwise("and", &[self.shr(shared.base, count(4)), count(0x3fff)]);
        let start = (cell.clone() * shared.dtype.bytes() as i64).quotient(16);
        let leading = panel_bytes.map_or(1, |bytes| bytes / 16);
        let low = self.index(&(self.variable(base, SHARED_WINDOW) + start + (leading << 16)));
        let high = self.materialize(Val::int(DType::U32, SWIZZLE_128 | (EIGHT_LINES / 16)));
        let halves = self.vector_of(&[self.resize(low, DType::S32), high]);
        let bits = self.fresh(Class::B64);
        self.line(format_args!("mov.b64 {bits}, {halves}"));
        Descriptor { bits: Val::in_register(DType::U64, bits), transposed: panel_bytes.is_some() }
    }

    /// Zeros for 64 rows of `columns` sums.
    pub fn accumulators(&self, columns: i64) -> Accumulators {
        self.accumulators_of(&vec![Val::float(DType::F32, 0.0); columns as usize / 2])
    }

    /// Accumulators that start with `sums`, in the order of [`Builder::accumulated`].
    pub fn accumulators_of(&self, sums: &[Val]) -> Accumulators {
        Accumulators(self.copies(sums))
    }

    /// The sums of each 8 columns. No `wgmma` on them may be pending.
    pub fn accumulated(&self, sums: &Accumulators) -> Vec<[Val; 4]> {
        self.copies(&sums.0).as_chunks().0.to_vec()
    }

    /// Issues a group of `wgmma`s, each one step deep, which add to their accumulators in order.
    /// Their operands must stay as they are until [`Builder::wgmma_wait`].
    pub fn wgmma(&self, element: DType, mmas: &[(&Accumulators, Factor, Descriptor)]) {
        self.issue_wgmmas(element, mmas, false);
    }

    /// [`Builder::wgmma`], but the first instruction replaces what its accumulators held.
    pub fn wgmma_overwrite(&self, element: DType, mmas: &[(&Accumulators, Factor, Descriptor)]) {
        self.issue_wgmmas(element, mmas, true);
    }

    fn issue_wgmmas(
        &self,
        element: DType,
        mmas: &[(&Accumulators, Factor, Descriptor)],
        overwrites: bool,
    ) {
        self.enable(Isa::HOPPER);
        let (name, depth) = (factor(element), 32 / element.bytes());
        let truth = |holds: bool| {
            self.compare(CompareOp::Equal, self.materialize(count(0)), count((!holds).into()))
        };
        let mut adds = [truth(!overwrites), truth(true)];
        self.line("wgmma.fence.sync.aligned");
        for &(Accumulators(sums), left, right) in mmas {
            let (left, mut layouts) = match left {
                Factor::Shared(left) => (left.bits.to_string(), vec![left, right]),
                Factor::Registers(words) => (self.vector_of(&words), vec![right]),
            };
            layouts.retain(|_| element != DType::F32);
            let transposes: String =
                layouts.iter().map(|it| format!(", {}", u8::from(it.transposed))).collect();
            self.line(format_args!(
                "wgmma.mma_async.sync.aligned.m64n{}k{depth}.f32.{name}.{name} {{{}}}, {left}, {}, {}, 1, 1{transposes}",
                2 * sums.len(),
                list(sums),
                right.bits,
                adds[0]
            ));
            adds[0] = adds[1];
        }
        self.line("wgmma.commit_group.sync.aligned");
    }

    /// Waits for all but the `pending` latest groups of `wgmma`s.
    pub fn wgmma_wait(&self, pending: i64) {
        self.line(format_args!("wgmma.wait_group.sync.aligned {pending}"));
    }

    fn in_brackets(&self, array: Array, at: &Index) -> String {
        let (pointer, offset) = self.address(array, at);
        format!("[{pointer}+{offset}]")
    }
}
