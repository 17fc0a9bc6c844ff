//! Learns from measured times that a plan's runs on the host are short, where its estimate cannot
//! promise that.
//!
//! An estimate must hold for a slow core without vectors, so it is often a hundred times too long. But
//! handing a run to another thread and back costs about 50 µs. So a plan whose time hardly depends on
//! its data is judged by how long its last runs took.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rexla_ir::kernel::Scalar;
use rexla_ir::plan::Step;
use rexla_ir::routine::Routine;
use rexla_ir::{BinaryOp, Kernel, Plan, UnaryOp};

/// Scalar operations that take about 200 µs on one slow core. Guessed.
pub(crate) const BRIEF_WORK: u64 = 1 << 17;

/// What a short run may take if none of the threads that usually help it is free. Guessed.
pub const SHORT_RUN: Duration = Duration::from_millis(1);

/// The most bytes that it may use. Memory that is not in a cache takes longer, and new pages longer
/// still. Guessed.
const MAX_BYTES: u64 = 16 << 20;
const MAX_NEW_BYTES: u64 = 8 << 20;

/// The short runs in a row that it takes to be trusted, and to be so again after a bad surprise.
/// Guessed.
const PROOFS: u32 = 2;
const PROOFS_AFTER_A_SURPRISE: u32 = 64;

pub(crate) struct RunHistory {
    /// Short runs that are still to be seen. Callers may race for it, and then one run is not counted.
    owed: AtomicU32,
}

impl RunHistory {
    /// `None` if one run says little about the next.
    pub fn of(plan: &Plan) -> Option<Self> {
        let new = || rexla_compile::peak_bytes(plan);
        let given = plan.inputs.iter().map(|input| input.ty.bytes());
        let given = given.chain(plan.constants.iter().map(|data| data.len() as u64));
        let room = MAX_BYTES.checked_sub(given.fold(0, u64::saturating_add))?;
        let is_steady = erratic_work(plan) <= BRIEF_WORK && new() <= room.min(MAX_NEW_BYTES);
        is_steady.then(|| Self { owed: PROOFS.into() })
    }

    pub fn is_short(&self) -> bool {
        self.owed.load(Ordering::Relaxed) == 0
    }

    /// `time` is that of all threads together.
    pub fn note(&self, time: Duration) {
        let owed = self.owed.load(Ordering::Relaxed);
        let left = match owed {
            _ if time <= SHORT_RUN => owed.saturating_sub(1),
            0 if time > 2 * SHORT_RUN => PROOFS_AFTER_A_SURPRISE,
            _ => owed.max(PROOFS),
        };
        // Not writing keeps the line in every core's cache.
        if left != owed {
            self.owed.store(left, Ordering::Relaxed);
        }
    }
}

/// The work of those steps that some data makes many times slower, or that data decides on.
fn erratic_work(plan: &Plan) -> u64 {
    let of_kernel = |kernel: &Kernel| if has_slow_path(kernel) { kernel.work() } else { 0 };
    let kernels: Vec<u64> = plan.kernels.iter().map(|fused| of_kernel(&fused.kernel)).collect();
    let of_step = |step: &Step| match *step {
        Step::Launch { kernel, .. } => kernels[kernel],
        Step::Routine { routine, .. } => match plan.routines[routine].as_routine() {
            Some(call) if is_iterative(call.routine) => call.work(),
            Some(_) => 0,
            None => u64::MAX,
        },
        Step::While { .. } | Step::Cond { .. } | Step::HostCall { .. } => u64::MAX,
        _ => 0,
    };
    plan.steps().map(of_step).fold(0, u64::saturating_add)
}

fn has_slow_path(kernel: &Kernel) -> bool {
    kernel.values.iter().any(|value| match value.scalar {
        Scalar::Unary(op, _) => matches!(op, UnaryOp::Sin | UnaryOp::Cos | UnaryOp::Tan),
        Scalar::Binary(op, ..) => op == BinaryOp::Remainder && value.dtype.is_float(),
        _ => false,
    })
}

fn is_iterative(routine: Routine) -> bool {
    matches!(routine, Routine::Argsort { .. } | Routine::Eigh | Routine::Svd { .. })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Target;

    fn history(ty: &str, body: &str) -> Option<RunHistory> {
        let text = format!("graph main(%x: {ty}) {{\n{body}\nreturn %y\n}}");
        let module = rexla_ir::syntax::parse(&text).unwrap();
        RunHistory::of(&rexla_compile::compile(&module, &Target::CPU).unwrap())
    }

    #[test]
    fn only_a_plan_whose_time_its_data_cannot_change_is_judged_by_its_runs() {
        for (ty, body, is_judged) in [
            ("f32[100000]", "%y = exp %x", true),
            ("f32[100000]", "%y = tan %x", false),
            ("f32[100]", "%y = tan %x", true),
            ("f32[100000]", "%y = remainder %x, %x", false),
            ("f32[100000]", "%y = sort %x", false),
            ("f32[5000000]", "%y = sum %x", false),
            ("f32[]", "%y = broadcast %x : f32[3000000]", false),
            ("f32[9]", "%call = host_call %x id=0\n%y = exp %x", false),
        ] {
            assert_eq!(history(ty, body).is_some(), is_judged, "{body} of {ty}");
        }
    }

    #[test]
    fn trust_takes_short_runs_in_a_row_and_ends_with_one_long_run() {
        let history = history("f32[100000]", "%y = exp %x").unwrap();
        let after = |micros: &[u64]| {
            micros.iter().for_each(|&time| history.note(Duration::from_micros(time)));
            history.is_short()
        };
        assert!(!after(&[]) && !after(&[1000, 1001, 1000]) && after(&[1000]));
        assert!(!after(&[1200, 10]) && after(&[10]));
        assert!(!after(&[5000]) && !after(&[10; 63]) && after(&[10]));
    }
}
