//! Index algebra: quasi-affine expressions over a kernel's axes, with range analysis, so that
//! chains of movement ops fold into plain strides.
//!
//! An [`Index`] is a constant plus a sum of scaled [`Atom`]s. It is kept in one normal form (terms
//! sorted, none repeated, none zero), so equal expressions usually compare equal. Division and
//! remainder appear only where ranges could not remove them, and their dividend is never negative.

use std::fmt;
use std::ops::{Add, Mul};
use std::sync::Arc;

use smallvec::SmallVec;

pub use crate::axis_set::AxisSet;
use crate::kernel::ValueId;
use crate::limits::MAX_ELEMENTS;

/// A part of an index that is not a sum. No atom is negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// The position along a kernel's axis, in `0..extent`.
    Axis { axis: usize, extent: i64 },
    /// An `s64` value of the kernel's body, which the body has clamped to `0..extent`.
    Value { value: ValueId, extent: i64 },
    /// A quotient. The dividend is never negative and the divisor is at least 2.
    Div(Arc<Index>, i64),
    /// A remainder, on the same terms.
    Mod(Arc<Index>, i64),
}

impl Atom {
    /// The least and greatest value.
    pub fn range(&self) -> (i64, i64) {
        match self {
            Self::Axis { extent, .. } | Self::Value { extent, .. } => (0, extent - 1),
            Self::Div(dividend, divisor) => {
                let (least, greatest) = dividend.range();
                (least / divisor, greatest / divisor)
            }
            Self::Mod(_, divisor) => (0, divisor - 1),
        }
    }
}

/// An `i64` expression; see the module's text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    terms: SmallVec<[(Atom, i64); 2]>,
    offset: i64,
}

impl From<i64> for Index {
    fn from(offset: i64) -> Self {
        Self { terms: SmallVec::new(), offset }
    }
}

impl From<Atom> for Index {
    fn from(atom: Atom) -> Self {
        match atom.range() {
            (least, greatest) if least == greatest => least.into(),
            _ => Self { terms: [(atom, 1)].into_iter().collect(), offset: 0 },
        }
    }
}

impl Index {
    pub fn axis(axis: usize, extent: i64) -> Self {
        Atom::Axis { axis, extent }.into()
    }

    /// The atoms with their coefficients, which may be negative.
    pub fn terms(&self) -> &[(Atom, i64)] {
        &self.terms
    }

    pub fn offset(&self) -> i64 {
        self.offset
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.offset)
    }

    /// Bounds on the value, both inclusive. They may be wider than the truth, never narrower.
    pub fn range(&self) -> (i64, i64) {
        self.terms.iter().fold((self.offset, self.offset), |(least, greatest), (atom, scale)| {
            let (low, high) = atom.range();
            let (low, high) = (low * scale, high * scale);
            (least + low.min(high), greatest + low.max(high))
        })
    }

    /// Whether every term, partial sum and dividend fits an `i32`, whatever the order of adding.
    pub fn fits_i32(&self) -> bool {
        let dividend_fits = |(atom, _): &(Atom, i64)| match atom {
            Atom::Div(inner, _) | Atom::Mod(inner, _) => inner.fits_i32(),
            _ => true,
        };
        self.terms.iter().all(dividend_fits) && self.magnitude() <= i32::MAX.into()
    }

    /// A bound on every partial sum of the terms.
    fn magnitude(&self) -> i64 {
        self.terms.iter().fold(self.offset.abs(), |sum, (atom, scale)| {
            sum.saturating_add(atom.range().1.saturating_mul(scale.abs()))
        })
    }

    /// Calls `visit` on every atom, those inside quotients and remainders too.
    pub fn visit(&self, visit: &mut impl FnMut(&Atom)) {
        for (atom, _) in &self.terms {
            visit(atom);
            if let Atom::Div(inner, _) | Atom::Mod(inner, _) = atom {
                inner.visit(visit);
            }
        }
    }

    /// The number of atoms at any depth.
    pub fn size(&self) -> usize {
        let mut size = 0;
        self.visit(&mut |_| size += 1);
        size
    }

    /// The axes that appear. Axes that only a `Value` atom depends on are not among them.
    pub fn axes(&self) -> AxisSet {
        let mut axes = AxisSet::EMPTY;
        self.visit(&mut |atom| {
            if let Atom::Axis { axis, .. } = atom {
                axes = axes | AxisSet::of(*axis);
            }
        });
        axes
    }

    /// The change for one step along `axis`, or `None` if a quotient or remainder involves that
    /// axis. `Value` atoms count as fixed: see [`crate::Kernel::stride`].
    pub fn stride(&self, axis: usize) -> Option<i64> {
        let mut stride = 0;
        for (atom, scale) in &self.terms {
            match atom {
                Atom::Axis { axis: other, .. } if *other == axis => stride = *scale,
                Atom::Div(inner, _) | Atom::Mod(inner, _) if inner.axes().contains(axis) => {
                    return None;
                }
                _ => {}
            }
        }
        Some(stride)
    }

    /// The value at one point, given the position along each axis and the body's values.
    pub fn evaluate(&self, point: &[i64], value_of: &impl Fn(ValueId) -> i64) -> i64 {
        self.terms.iter().fold(self.offset, |sum, (atom, scale)| {
            let atom = match atom {
                Atom::Axis { axis, .. } => point[*axis],
                Atom::Value { value, .. } => value_of(*value),
                Atom::Div(inner, divisor) => inner.evaluate(point, value_of) / divisor,
                Atom::Mod(inner, divisor) => inner.evaluate(point, value_of) % divisor,
            };
            sum + atom * scale
        })
    }

    /// Replaces each `Axis` and `Value` atom, and simplifies what results.
    pub fn substitute(&self, replace: &impl Fn(&Atom) -> Index) -> Index {
        let sum = self.terms.iter().fold(Index::from(self.offset), |sum, (atom, scale)| {
            let atom = match atom {
                Atom::Div(inner, divisor) => inner.substitute(replace).quotient(*divisor),
                Atom::Mod(inner, divisor) => inner.substitute(replace).modulo(*divisor),
                leaf => replace(leaf),
            };
            sum + atom * *scale
        });
        sum.recombined()
    }

    /// The position of `coordinates` in a row-major tensor with the extents `dims`.
    pub fn linearize(coordinates: &[Index], dims: &[i64]) -> Index {
        let parts = coordinates.iter().zip(dims);
        parts.fold(Index::default(), |sum, (at, &dim)| (sum * dim + at.clone()).recombined())
    }

    /// The inverse of [`Index::linearize`], for positions inside the tensor.
    pub fn delinearize(&self, dims: &[i64]) -> Vec<Index> {
        let outermost = dims.iter().position(|&dim| dim > 1);
        let mut rest = self.clone();
        let mut coordinates = vec![Index::default(); dims.len()];
        for (axis, &dim) in dims.iter().enumerate().rev() {
            if Some(axis) == outermost {
                coordinates[axis] = rest;
                break;
            }
            coordinates[axis] = rest.modulo(dim);
            rest = rest.quotient(dim);
        }
        coordinates
    }

    /// The quotient by a positive divisor, rounded down.
    pub fn quotient(&self, divisor: i64) -> Index {
        let (whole, rest) = self.split_multiples(divisor);
        if rest.range().1 < divisor {
            return whole;
        }
        if let Some((factor, coarse, _)) = rest.split_factor(divisor) {
            return whole + coarse.quotient(divisor / factor);
        }
        match rest.terms() {
            [(Atom::Div(inner, first), 1)] if rest.offset == 0 => {
                whole + inner.quotient(first * divisor)
            }
            _ => whole + Index::from(Atom::Div(Arc::new(rest), divisor)),
        }
    }

    /// The remainder by a positive divisor, in `0..divisor`.
    pub fn modulo(&self, divisor: i64) -> Index {
        let (_, rest) = self.split_multiples(divisor);
        if rest.range().1 < divisor {
            return rest;
        }
        if let Some((factor, coarse, fine)) = rest.split_factor(divisor) {
            return coarse.modulo(divisor / factor) * factor + fine;
        }
        match rest.terms() {
            [(Atom::Mod(inner, first), 1)] if rest.offset == 0 && first % divisor == 0 => {
                inner.modulo(divisor)
            }
            _ => Atom::Mod(Arc::new(rest), divisor).into(),
        }
    }

    /// Writes `self` as `whole * divisor + rest`, where the least `rest` is in `0..divisor`.
    fn split_multiples(&self, divisor: i64) -> (Index, Index) {
        let (mut whole, mut rest) = (Index::default(), Index::from(self.offset));
        for (atom, scale) in &self.terms {
            if scale % divisor == 0 {
                whole.terms.push((atom.clone(), scale / divisor));
            } else {
                rest.terms.push((atom.clone(), *scale));
            }
        }
        whole.offset = rest.range().0.div_euclid(divisor);
        rest.offset -= whole.offset * divisor;
        (whole, rest)
    }

    /// Writes `self` as `coarse * factor + fine` with `fine` in `0..factor`, for the largest
    /// proper factor of `divisor` that allows it.
    fn split_factor(&self, divisor: i64) -> Option<(i64, Index, Index)> {
        let factors = self.terms.iter().map(|(_, scale)| gcd(scale.abs(), divisor));
        factors
            .filter(|&factor| factor > 1)
            .map(|factor| {
                let (coarse, fine) = self.split_multiples(factor);
                (factor, coarse, fine)
            })
            .filter(|(factor, _, fine)| fine.range().1 < *factor)
            .max_by_key(|(factor, ..)| *factor)
    }

    /// Rewrites `(x / d) * d + x % d` as `x` wherever that shortens the expression.
    ///
    /// Where the quotient has another scale, as after a transpose, that leaves two terms that nearly
    /// cancel. They can reach the square of the tensor's size, so only small ones are accepted.
    fn recombined(mut self) -> Index {
        const SMALL: i64 = 1 << 24;
        loop {
            let shorter = self.terms.iter().find_map(|(atom, scale)| {
                let Atom::Mod(inner, divisor) = atom else { return None };
                let reach = inner.range().1.saturating_mul(scale.abs());
                if reach > SMALL && reach / 2 > self.magnitude() {
                    return None;
                }
                let parts = inner.quotient(*divisor) * *divisor + Index::from(atom.clone());
                let joined = self.clone() + (Index::clone(inner) + parts * -1) * *scale;
                (joined.size() < self.size()).then_some(joined)
            });
            match shorter {
                Some(joined) => self = joined,
                None => return self,
            }
        }
    }
}

pub fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Add for Index {
    type Output = Index;

    fn add(mut self, other: Index) -> Index {
        self.offset += other.offset;
        for (atom, scale) in other.terms {
            match self.terms.binary_search_by(|(known, _)| known.cmp(&atom)) {
                Ok(at) => self.terms[at].1 += scale,
                Err(at) => self.terms.insert(at, (atom, scale)),
            }
        }
        self.terms.retain(|(_, scale)| *scale != 0);
        self
    }
}

impl Add<i64> for Index {
    type Output = Index;

    fn add(mut self, offset: i64) -> Index {
        self.offset += offset;
        self
    }
}

impl Mul<i64> for Index {
    type Output = Index;

    fn mul(mut self, factor: i64) -> Index {
        if factor == 0 {
            return Index::default();
        }
        self.offset *= factor;
        self.terms.iter_mut().for_each(|(_, scale)| *scale *= factor);
        self
    }
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for (atom, scale) in &self.terms {
            match atom {
                Atom::Axis { axis, .. } => write!(f, "{separator}i{axis}")?,
                Atom::Value { value, .. } => write!(f, "{separator}{value}")?,
                Atom::Div(inner, divisor) => write!(f, "{separator}({inner})/{divisor}")?,
                Atom::Mod(inner, divisor) => write!(f, "{separator}({inner})%{divisor}")?,
            }
            if *scale != 1 {
                write!(f, "*{scale}")?;
            }
            separator = " + ";
        }
        if self.offset != 0 || self.terms.is_empty() {
            write!(f, "{separator}{}", self.offset)?;
        }
        Ok(())
    }
}

/// The condition `0 <= index < limit`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Bound {
    pub index: Index,
    pub limit: i64,
}

impl Bound {
    /// Whether the condition holds everywhere or nowhere, if ranges can tell.
    pub fn decided(&self) -> Option<bool> {
        let (least, greatest) = self.index.range();
        if least >= 0 && greatest < self.limit {
            Some(true)
        } else if greatest < 0 || least >= self.limit {
            Some(false)
        } else {
            None
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0 <= {} < {}", self.index, self.limit)
    }
}

// A kernel's axes have two elements or more, whatever the rank of its tensors, and they span one
// result and one reduction.
const _: () = assert!(2 * MAX_ELEMENTS.ilog2() <= AxisSet::CAPACITY as u32);
