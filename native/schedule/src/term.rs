//! A value that a [`crate::Relayout`] packs, and the shape that it takes for given lanes.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, ValueId};
use rexla_ir::{Index, Kernel};

use crate::slide::Slide;

pub(crate) struct Term {
    pub value: ValueId,
    pub axes: AxisSet,
    /// No two have an axis in common.
    slides: Vec<Slide>,
}

/// What one or two axes of a packed term stand for.
#[derive(Clone, Copy)]
pub(crate) enum Dimension {
    Axis(usize),
    Slide(Slide),
}

impl Term {
    /// `axes` are those that the value depends on.
    pub fn new(kernel: &Kernel, value: ValueId, axes: AxisSet) -> Self {
        let (inner, slice) = (kernel.axes_with(Role::Inner), kernel.slice([value]));
        let indices: Vec<&Index> =
            slice.iter().flat_map(|&id| kernel.value(id).scalar.indices()).collect();
        let mut slides: Vec<Slide> = Vec::new();
        for kept in axes.without(inner).iter() {
            let mut taps = inner.iter().filter(|&tap| slides.iter().all(|it| it.axes[1] != tap));
            let slide = taps.find_map(|tap| Slide::of(kernel, &indices, [kept, tap]));
            slides.extend(slide);
        }
        Self { value, axes, slides }
    }

    pub fn elements(&self, kernel: &Kernel, lanes: &[usize]) -> i64 {
        let extent = |dimension| match dimension {
            Dimension::Axis(axis) => kernel.axes[axis].extent,
            Dimension::Slide(slide) => slide.span(),
        };
        self.dimensions(lanes).into_iter().map(extent).product()
    }

    /// The slowest first. They have all of the lanes or none, and only the first lane keeps its slide.
    pub fn dimensions(&self, lanes: &[usize]) -> Vec<Dimension> {
        let all: AxisSet = lanes.iter().copied().collect();
        let slide_of = |axis: usize| {
            let is_kept = |it: &&Slide| !lanes.iter().skip(1).any(|lane| it.axes.contains(lane));
            self.slides.iter().filter(is_kept).find(|it| it.axes.contains(&axis))
        };
        let lanes = if self.axes.intersects(all) { lanes } else { &[] };
        let axes = self.axes.without(all).iter().chain(lanes.iter().copied());
        let dimension = |axis: usize| match slide_of(axis) {
            None => Some(Dimension::Axis(axis)),
            Some(slide) if all.contains(axis) => Some(Dimension::Slide(slide.led_by(axis))),
            Some(&slide) => (slide.axes[0] == axis && !all.contains(slide.axes[1]))
                .then_some(Dimension::Slide(slide)),
        };
        axes.filter_map(dimension).collect()
    }
}
