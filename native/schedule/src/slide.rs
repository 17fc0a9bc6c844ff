//! Finds the sliding windows of a reduction's operand, from its indices alone.

use rexla_ir::index::gcd;
use rexla_ir::{Atom, Index, Kernel};

/// Two axes that an operand sees only as `steps[0] * first + steps[1] * second`. One is kept and the
/// other reduced. The steps have no common factor, and the first is positive.
#[derive(Clone, Copy)]
pub(crate) struct Slide {
    pub axes: [usize; 2],
    pub steps: [i64; 2],
    extents: [i64; 2],
}

/// A larger step is a whole row rather than a stride. The limit keeps [`Slide::section`] small.
const MAX_STEP: i64 = 1 << 10;

impl Slide {
    /// `None` unless all of `indices` see the axes so, and the windows overlap.
    pub fn of(kernel: &Kernel, indices: &[&Index], axes: [usize; 2]) -> Option<Self> {
        let mut scales = Vec::new();
        for index in indices {
            scales.push(scales_in(index, axes));
            index.visit(&mut |atom| {
                if let Atom::Div(inner, _) | Atom::Mod(inner, _) = atom {
                    scales.push(scales_in(inner, axes));
                }
            });
        }
        let &[a, b] = scales.iter().find(|[a, b]| *a != 0 && *b != 0)?;
        let steps = [a, b].map(|it| it / gcd(a.abs(), b.abs()) * a.signum());
        let slide = Self { axes, steps, extents: axes.map(|axis| kernel.axes[axis].extent) };
        let is_slide = steps.iter().all(|step| step.abs() <= MAX_STEP)
            && scales.iter().all(|[a, b]| a * steps[1] == b * steps[0]);
        (is_slide && slide.span() < slide.extents[0] * slide.extents[1]).then_some(slide)
    }

    /// The same with `axis`, one of the two, first.
    pub fn led_by(mut self, axis: usize) -> Self {
        if self.axes[1] == axis {
            self.axes.reverse();
            self.extents.reverse();
            self.steps = [self.steps[1].abs(), self.steps[0] * self.steps[1].signum()];
        }
        self
    }

    fn least(self) -> i64 {
        (self.steps[1] * (self.extents[1] - 1)).min(0)
    }

    /// The position that the two axes name, from 0.
    pub fn position(self) -> Index {
        let [first, second] =
            [0, 1].map(|at| Index::axis(self.axes[at], self.extents[at]) * self.steps[at]);
        first + second + -self.least()
    }

    /// The number of positions.
    pub fn span(self) -> i64 {
        self.position().range().1 + 1
    }

    /// Values of the two axes that name a position. They may be out of range, but an index that sees
    /// only their sum cannot tell.
    pub fn section(self, position: Index) -> [Index; 2] {
        let [a, b] = self.steps;
        let beta = (0..a).find(|beta| (1 - b * beta) % a == 0).expect("the steps are coprime");
        [(1 - b * beta) / a, beta].map(|factor| (position.clone() + self.least()) * factor)
    }
}

fn scales_in(index: &Index, axes: [usize; 2]) -> [i64; 2] {
    axes.map(|wanted| {
        let is_wanted = |atom: &Atom| matches!(*atom, Atom::Axis { axis, .. } if axis == wanted);
        index.terms().iter().find(|(atom, _)| is_wanted(atom)).map_or(0, |term| term.1)
    })
}
