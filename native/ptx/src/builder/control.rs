//! Branches, loops and barriers. Values pass in and out of them as arguments and results.

use std::ops::Range;

use rexla_ir::{CompareOp, Index};

use super::memory::prefix;
use super::value::Class;
use super::{Builder, Guard, Pred, Scope, Val, suffix};

impl Builder {
    /// The results of `body` where `guard` holds, and `otherwise` elsewhere.
    pub fn when(
        &self,
        guard: Guard,
        otherwise: &[Val],
        body: impl FnOnce() -> Vec<Val>,
    ) -> Vec<Val> {
        let Some(condition) = guard else {
            return body();
        };
        let (results, end) = (self.copies(otherwise), self.label());
        self.line(format_args!("@!{condition} bra {end}"));
        self.nested(false, || self.assign(&results, &body()));
        self.append(format_args!("{end}:\n"));
        results
    }

    /// Runs `body` where `guard` holds.
    pub fn only_if(&self, guard: Guard, body: impl FnOnce()) {
        self.when(guard, &[], || {
            body();
            Vec::new()
        });
    }

    /// Runs `yes` where `condition` holds, and `no` elsewhere.
    pub fn either(&self, condition: Pred, yes: impl FnOnce(), no: impl FnOnce()) {
        let end = self.label();
        self.only_if(Some(condition), || {
            yes();
            self.line(format_args!("bra {end}"));
        });
        self.without_hoisting(no);
        self.append(format_args!("{end}:\n"));
    }

    /// Runs `body`, and hoists nothing out of it. What it computes then holds no register while
    /// earlier code runs.
    pub fn without_hoisting(&self, body: impl FnOnce()) {
        self.nested(false, body);
    }

    /// Applies `step` to the state once, and again for as long as it says so.
    pub fn iterate(
        &self,
        start: &[Val],
        step: impl FnOnce(Vec<Val>) -> (Vec<Val>, Pred),
    ) -> Vec<Val> {
        let (state, top) = (self.copies(start), self.label());
        self.append(format_args!("{top}:\n"));
        self.nested(true, || {
            // Schedules have unrolled as far as their budget allows.
            self.line(".pragma \"nounroll\"");
            let (next, again) = step(self.copies(&state));
            self.assign(&state, &next);
            self.line(format_args!("@{again} bra {top}"));
        });
        state
    }

    /// Applies `step` to the state for each index in `0..iterations`, which is not empty.
    pub fn fold(
        &self,
        iterations: i64,
        start: &[Val],
        step: impl FnOnce(Index, Vec<Val>) -> Vec<Val>,
    ) -> Vec<Val> {
        self.fold_range(&(0.into()..iterations.into()), start, step)
    }

    /// [`Builder::fold`] over a range that may be known only at run time.
    pub fn fold_range(
        &self,
        range: &Range<Index>,
        start: &[Val],
        step: impl FnOnce(Index, Vec<Val>) -> Vec<Val>,
    ) -> Vec<Val> {
        let capacity = range.end.range().1;
        if capacity == 1 {
            return step(0.into(), start.to_vec());
        }
        let limit = self.index(&range.end);
        let first = match range.start.as_constant() {
            Some(first) => limit.like(first),
            None => self.resize(self.index(&range.start), limit.dtype),
        };
        let mut state = self.iterate(&[&[first], start].concat(), |mut state| {
            let counter = state.remove(0);
            let mut state = step(self.variable(counter, capacity), state);
            state.insert(0, self.add(counter, counter.like(1)));
            let again = self.compare(CompareOp::Less, state[0], limit);
            (state, again)
        });
        state.split_off(1)
    }

    /// Waits for the whole block, and orders its accesses to shared memory. Every thread of the
    /// block must reach it.
    pub fn barrier(&self) {
        self.line("bar.sync 0");
    }

    /// Puts a label here. No value may be computed between a jump and its label, and used after that.
    pub fn mark(&self, label: &str) {
        self.append(format_args!("{label}:\n"));
    }

    pub fn jump(&self, guard: Guard, label: &str) {
        self.line(format_args!("{}bra {label}", prefix(guard)));
    }

    pub fn label(&self) -> String {
        let mut state = self.state.borrow_mut();
        state.labels += 1;
        format!("$L{}", state.labels)
    }

    pub(super) fn nested(&self, is_loop: bool, body: impl FnOnce()) {
        self.state.borrow_mut().scopes.push(Scope { is_loop, ..Scope::default() });
        body();
        let scope = self.state.borrow_mut().scopes.pop().expect("pushed above");
        self.append(scope.code);
    }

    /// Registers of their own, which nothing else has been derived from.
    pub fn copies(&self, values: &[Val]) -> Vec<Val> {
        let fresh = |value: &Val| Val::in_register(value.dtype, self.fresh(Class::of(value.dtype)));
        let copies: Vec<Val> = values.iter().map(fresh).collect();
        self.assign(&copies, values);
        copies
    }

    pub fn assign(&self, targets: &[Val], values: &[Val]) {
        assert_eq!(targets.len(), values.len());
        for (target, value) in targets.iter().zip(values) {
            self.line(format_args!("mov.{} {target}, {value}", suffix(value.dtype)));
        }
    }
}
