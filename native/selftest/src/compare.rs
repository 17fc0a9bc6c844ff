//! Compares one of the card's results with the CPU's.

use rexla_ir::{DType, Literal, Number};

/// Integers must always be equal, and a NaN matches any NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tolerance {
    /// The same bits, so the sign of a zero counts.
    Bits,
    Absolute(f64),
    /// A share of the largest magnitude in the CPU's result.
    OfLargest(f64),
}

/// Describes how `found` differs from `expected`, if it does by more than `tolerance`.
pub fn difference(
    dtype: DType,
    tolerance: Tolerance,
    found: &[u8],
    expected: &[u8],
) -> Option<String> {
    if found == expected {
        return None;
    }
    let (real, parts) = (dtype.real(), dtype.bytes() / dtype.real().bytes());
    let number = |bytes| Literal::from_bytes(real, bytes).number();
    let magnitude = |bytes| if let Number::Float(x) = number(bytes) { x.abs() } else { 0.0 };
    let bound = match tolerance {
        Tolerance::Bits => None,
        Tolerance::Absolute(bound) => Some(bound),
        Tolerance::OfLargest(share) => {
            let finite = expected.chunks(real.bytes()).map(magnitude).filter(|x| x.is_finite());
            Some(share * finite.fold(0.0, f64::max))
        }
    };
    let agrees = |found, expected| match (number(found), number(expected)) {
        (Number::Float(x), Number::Float(y)) => {
            (x.is_nan() && y.is_nan()) || bound.is_some_and(|bound| (x - y).abs() <= bound)
        }
        _ => false,
    };
    let pairs = found.chunks(real.bytes()).zip(expected.chunks(real.bytes())).enumerate();
    let total = pairs.len();
    let mut wrong = pairs.filter(|&(_, (x, y))| x != y && !agrees(x, y));
    let (at, (x, y)) = wrong.next()?;
    Some(format!(
        "element {} is {} and not {} ({} of {total} numbers differ)",
        at / parts,
        number(x),
        number(y),
        1 + wrong.count()
    ))
}

#[cfg(test)]
mod tests {
    use super::Tolerance::{Absolute, Bits, OfLargest};
    use super::*;

    #[test]
    fn each_tolerance_admits_only_what_it_says() {
        let (nan, infinity) = (f32::NAN, f32::INFINITY);
        for (tolerance, found, expected, agrees) in [
            (Bits, -0.0, 0.0, false),
            (Bits, 1f32.next_up(), 1.0, false),
            (Bits, -nan, nan, true),
            (Absolute(0.0), -0.0, 0.0, true),
            (Absolute(0.0), 1f32.next_up(), 1.0, false),
            (Absolute(9.0), nan, 1.0, false),
            (Absolute(9.0), 1.0, nan, false),
            (OfLargest(0.125), 2.0, 1.0, true),
            (OfLargest(0.125), 2.5, 1.0, false),
            (OfLargest(0.125), 1.0, infinity, false),
        ] {
            let bytes = |x: f32| [8f32.to_le_bytes(), x.to_le_bytes()].concat();
            let difference = difference(DType::F32, tolerance, &bytes(found), &bytes(expected));
            assert_eq!(difference.is_none(), agrees, "{tolerance:?}: {found} for {expected}");
        }
        assert!(difference(DType::U8, Absolute(9.0), &[1], &[2]).is_some());
        assert!(difference(DType::U4, Bits, &[0xF1], &[1]).is_some());
    }
}
