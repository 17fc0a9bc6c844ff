//! An operand of a product as the kernel computes it, and the ways in which it can reach a tile.

use rexla_ir::kernel::{Role, ValueId, values_in};
use rexla_ir::{Atom, Bound, DType, Index, Kernel};
use rexla_schedule::{Gemm, Operand, Span, widened_from};

use super::Major;
use crate::access::Accesses;
use crate::builder::VECTOR_BYTES;
use crate::index::{is_multiple, power_dividing};

/// The least that `cp.async` moves.
const LEAST_COPY_BYTES: i64 = 4;

/// How elements travel to shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Path {
    /// In boxes, by Hopper's tensor memory accelerator.
    Boxes,
    /// By `cp.async`.
    Copies,
    /// Evaluated in registers and stored, which serves any operand.
    Registers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Feed {
    pub path: Path,
    pub major: Major,
    /// The neighbours along a line that one thread takes at once.
    pub lanes: i64,
}

pub struct Source<'a> {
    pub kernel: &'a Kernel,
    /// The operand in its element type.
    pub value: ValueId,
    /// The side, then the depth.
    pub spans: [Span; 2],
}

impl<'a> Source<'a> {
    /// `element` is `f32`, or the 16-bit type that `operand` was widened from.
    pub fn new(kernel: &'a Kernel, operand: ValueId, element: DType, roles: [Role; 2]) -> Self {
        let value =
            widened_from(kernel, operand).filter(|_| element != DType::F32).unwrap_or(operand);
        Self { kernel, value, spans: roles.map(|role| Span::of(kernel, role)) }
    }

    /// `element` is `f32` or [`Gemm::narrow_type`].
    pub fn of_gemm(gemm: &Gemm<'a>, side: usize, element: DType) -> Self {
        Self::new(gemm.kernel, gemm.operands[side], element, [Gemm::SIDES[side], Role::Inner])
    }

    pub fn element(&self) -> DType {
        self.kernel.value(self.value).dtype
    }

    /// The operand, if it is in memory in its element type.
    pub fn load(&self) -> Option<Operand<'a>> {
        Operand::of(self.kernel, self.value).filter(|it| it.load == self.value)
    }

    /// The best feed by [`Path::Copies`], if the card has them and one fits, or else by registers.
    pub fn feed(&self, has_copies: bool) -> Feed {
        let loads = Accesses::loads(self.kernel, self.kernel.slice([self.value]));
        let mut majors = [Major::Depth, Major::Side];
        majors.sort_by_key(|&major| loads.traffic(self.along(major)));
        let widest = VECTOR_BYTES / self.element().bytes() as i64;
        let copies = [8, 4, 2, 1].into_iter().filter(|&lanes| has_copies && lanes <= widest);
        let mut copies =
            copies.flat_map(|lanes| majors.map(|major| Feed { path: Path::Copies, major, lanes }));
        copies.find(|&feed| self.allows(feed)).unwrap_or_else(|| {
            let along = self.along(majors[0]);
            let lanes = loads.lanes(along, widest.min(power_dividing(along.extent())));
            Feed { path: Path::Registers, major: majors[0], lanes }
        })
    }

    /// Whether `feed` gives the right elements.
    pub fn allows(&self, feed: Feed) -> bool {
        let bytes = feed.lanes * self.element().bytes() as i64;
        let is_whole = self.along(feed.major).extent() % feed.lanes == 0;
        match feed.path {
            Path::Boxes => super::Boxes::new(self, feed.major).is_some(),
            Path::Copies => is_whole && bytes >= LEAST_COPY_BYTES && self.is_vector(feed),
            Path::Registers => is_whole,
        }
    }

    /// The span that the lines of a tile run along.
    pub fn along(&self, major: Major) -> &Span {
        major.orient(self.spans.each_ref())[1]
    }

    /// Whether each group of lanes is one aligned vector, wholly inside or outside the bounds.
    fn is_vector(&self, Feed { major, lanes, .. }: Feed) -> bool {
        let (Some(Operand { index, bounds, .. }), span) = (self.load(), self.along(major)) else {
            return false;
        };
        if lanes == 1 {
            return true;
        }
        let dependence = self.kernel.dependence();
        let is_direct = |index: &Index| {
            let moves =
                |id: &ValueId| span.axes.iter().any(|&at| dependence[id.index()].contains(at));
            !values_in(index).iter().any(moves)
        };
        let at_lane = |index: &Index, lane: i64| {
            let group = Index::axis(span.axes[0], span.extent() / lanes);
            let coordinates = (group * lanes + lane).delinearize(&span.dims);
            index.substitute(&|atom| match atom {
                Atom::Axis { axis, .. }
                    if let Some(at) = span.axes.iter().position(|it| it == axis) =>
                {
                    coordinates[at].clone()
                }
                other => other.clone().into(),
            })
        };
        let steps_by = |index: &Index, stride: i64| {
            let first = at_lane(index, 0);
            is_direct(index)
                && (stride == 0 || is_multiple(&first, lanes))
                && (1..lanes).all(|lane| at_lane(index, lane) == first.clone() + lane * stride)
        };
        let is_uniform = |Bound { index, limit }: &Bound| {
            steps_by(index, 0) || (steps_by(index, 1) && limit % lanes == 0)
        };
        steps_by(index, 1) && bounds.iter().all(is_uniform)
    }
}
