//! A GEMM operand, and the ways to copy it from global to shared memory: TMA, `cp.async` or
//! registers. The first two are asynchronous, but need a plain load with the right alignment.

use rexla_ir::kernel::{Role, ValueId, values_in};
use rexla_ir::{Atom, Bound, DType, Index, Kernel};
use rexla_schedule::{Gemm, Operand, Span, widened_from};

use super::Major;
use crate::access::Accesses;
use crate::builder::VECTOR_BYTES;
use crate::index::{is_multiple, power_dividing};
use crate::weights::{Footprint, Weights};

/// The least that `cp.async` moves.
const MIN_COPY_BYTES: i64 = 4;

/// How elements travel to shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Path {
    /// By Hopper's tensor memory accelerator.
    Tma,
    /// By `cp.async`.
    CpAsync,
    /// Evaluated in registers and stored, which serves any operand.
    Registers,
}

/// How one operand is copied, and how it then lies in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Transfer {
    pub path: Path,
    pub major: Major,
    /// The vector width: the elements of a line that one thread copies at once.
    pub width: i64,
}

impl Transfer {
    /// Its part of a variant's name, such as `copy8.k`. `side` names the axis that is not contracted.
    pub fn name(self, side: char) -> String {
        let (along, width) = (if self.major == Major::K { 'k' } else { side }, self.width);
        match self.path {
            Path::Tma => format!("tma.{along}"),
            Path::CpAsync => format!("copy{width}.{along}"),
            Path::Registers => format!("load{width}.{along}"),
        }
    }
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

    /// The operand's loads, if it is dequantised from them.
    pub fn quantized(&self) -> Option<Weights<'a>> {
        Some(Weights::new(self.kernel, &[self.value])).filter(Weights::is_quantized)
    }

    /// What a thread loads for one vector of a quantised operand.
    pub fn packed_footprint(&self, Transfer { major, width, .. }: Transfer) -> Option<Footprint> {
        Some(self.quantized()?.footprint(&[(self.along(major), width)]))
    }

    /// The best transfer by [`Path::CpAsync`], if the card has it and one fits, or else by registers.
    pub fn transfer(&self, has_cp_async: bool) -> Transfer {
        let loads = Accesses::loads(self.kernel, self.kernel.slice([self.value]));
        let mut majors = [Major::K, Major::Mn];
        majors.sort_by_key(|&major| loads.traffic(self.along(major)));
        let widest = VECTOR_BYTES / self.element().bytes() as i64;
        let candidates = [8, 4, 2, 1].into_iter().filter(|&width| has_cp_async && width <= widest);
        let mut candidates = candidates
            .flat_map(|width| majors.map(|major| Transfer { path: Path::CpAsync, major, width }));
        candidates.find(|&transfer| self.allows(transfer)).unwrap_or_else(|| {
            let along = self.along(majors[0]);
            let limit = widest.min(power_dividing(along.extent()));
            let width = Weights::new(self.kernel, &[self.value]).vector_width(&loads, along, limit);
            Transfer { path: Path::Registers, major: majors[0], width }
        })
    }

    /// Whether `transfer` gives the right elements.
    pub fn allows(&self, transfer: Transfer) -> bool {
        let bytes = transfer.width * self.element().bytes() as i64;
        let is_whole = self.along(transfer.major).extent() % transfer.width == 0;
        match transfer.path {
            Path::Tma => super::TmaTensor::new(self, transfer.major).is_some(),
            Path::CpAsync => is_whole && bytes >= MIN_COPY_BYTES && self.is_vector(transfer),
            Path::Registers => is_whole,
        }
    }

    /// The span that the lines of a tile run along.
    pub fn along(&self, major: Major) -> &Span {
        major.orient(self.spans.each_ref())[1]
    }

    /// Whether each group of elements is one aligned vector, wholly inside or outside the bounds.
    fn is_vector(&self, Transfer { major, width, .. }: Transfer) -> bool {
        let (Some(Operand { index, bounds, .. }), span) = (self.load(), self.along(major)) else {
            return false;
        };
        if width == 1 {
            return true;
        }
        let dependence = self.kernel.dependence();
        let is_direct = |index: &Index| {
            let moves =
                |id: &ValueId| span.axes.iter().any(|&at| dependence[id.index()].contains(at));
            !values_in(index).iter().any(moves)
        };
        let at_elem = |index: &Index, elem: i64| {
            let group = Index::axis(span.axes[0], span.extent() / width);
            let coordinates = (group * width + elem).delinearize(&span.dims);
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
            let first = at_elem(index, 0);
            is_direct(index)
                && (stride == 0 || is_multiple(&first, width))
                && (1..width).all(|elem| at_elem(index, elem) == first.clone() + elem * stride)
        };
        let is_uniform = |Bound { index, limit }: &Bound| {
            steps_by(index, 0) || (steps_by(index, 1) && limit % width == 0)
        };
        steps_by(index, 1) && bounds.iter().all(is_uniform)
    }
}
