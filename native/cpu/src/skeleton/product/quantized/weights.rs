//! Takes the expression of a quantised weight apart: into its codes, the parameters of its group, and
//! its rounding.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Reindexing, Scalar, ValueId};
use rexla_ir::{BinaryOp, DType, Kernel, Literal, Number};
use rexla_schedule::widened_from;

use super::codes::{Layout, layout};
use crate::Level;
use crate::simd::{Format, UNIT};

pub(super) struct Weights {
    /// The map, whose last axes are now those of a unit.
    pub kernel: Kernel,
    pub format: Format,
    /// The codes' buffer, and the byte where they start.
    pub codes: (usize, usize),
    /// The scale, and if the format is affine the zero point and the offset.
    pub parameters: Vec<ValueId>,
    /// The parameters depend on no more than this many of the first axes.
    pub group_axes: usize,
}

impl Weights {
    /// `map` stores the weights one after another. `None` if the microkernels cannot compute them.
    pub fn of(mut map: Kernel, level: Level) -> Option<Self> {
        let unit = split_unit(&mut map)?;
        let (dependence, stored) = (map.dependence(), map.stores[0].value);
        let narrow = widened_from(&map, stored).unwrap_or(stored);
        let (mut value, rounding) = match (&map.value(narrow).scalar, map.value(narrow).dtype) {
            (&Scalar::Convert(wide), dtype) if dtype.is_narrow_float() => (wide, dtype),
            (_, DType::F32) => (stored, DType::F32),
            _ => return None,
        };
        let is_parameter = |id: ValueId| !dependence[id.index()].intersects(unit);
        let mut peel = |wanted: BinaryOp, takes_constant: bool| {
            let Scalar::Binary(op, mut a, mut b) = map.value(value).scalar else { return None };
            if op != BinaryOp::Subtract && is_parameter(a) {
                std::mem::swap(&mut a, &mut b);
            }
            let is_constant = matches!(map.value(b).scalar, Scalar::Const(_));
            (op == wanted && is_parameter(b) && (takes_constant || !is_constant)).then(|| {
                value = a;
                b
            })
        };
        let offset = peel(BinaryOp::Add, true);
        let scale = peel(BinaryOp::Multiply, true);
        // A constant is part of the codes' values, which costs less.
        let zero = peel(BinaryOp::Subtract, false);
        let Layout { codes, buffer, start } = layout(&map, level, value, unit)?;

        let given = [scale, zero, offset].into_iter().flatten();
        let group_axes =
            given.flat_map(|id| dependence[id.index()].iter()).max().map_or(0, |it| it + 1);
        let is_affine = zero.or(offset).is_some();
        let parameters = [(scale, 1.0), (zero, 0.0), (offset, -0.0)].map(|(id, neutral)| {
            let neutral = Scalar::Const(Literal::new(DType::F32, Number::Float(neutral)));
            id.unwrap_or_else(|| map.push(DType::F32, neutral))
        });
        Some(Self {
            kernel: map,
            format: Format { codes, is_affine, rounding },
            codes: (buffer, start),
            parameters: parameters[..if is_affine { 3 } else { 1 }].to_vec(),
            group_axes,
        })
    }
}

/// Makes the last axes span exactly a unit, and gives them.
fn split_unit(map: &mut Kernel) -> Option<AxisSet> {
    let (mut first, mut missing) = (map.axes.len(), UNIT as i64);
    while missing > 1 {
        first = first.checked_sub(1)?;
        let extent = map.axes[first].extent;
        if missing % extent == 0 {
            missing /= extent;
        } else if extent % missing == 0 {
            Reindexing::split(&map.axes, first, missing).apply_to(map);
            (first, missing) = (first + 1, 1);
        } else {
            return None;
        }
    }
    Some((first..map.axes.len()).collect())
}
