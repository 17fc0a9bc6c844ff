//! Sets of a kernel's axes, as bits.

/// A set of a kernel's axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AxisSet(u128);

impl AxisSet {
    pub const EMPTY: Self = Self(0);

    /// The most axes that a kernel can have.
    pub const CAPACITY: usize = u128::BITS as usize;

    pub fn of(axis: usize) -> Self {
        Self(1 << axis)
    }

    pub fn contains(self, axis: usize) -> bool {
        self.intersects(Self::of(axis))
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The members, in rising order.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        (0..(u128::BITS - self.0.leading_zeros()) as usize).filter(move |&axis| self.contains(axis))
    }
}

impl std::ops::BitOr for AxisSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl FromIterator<usize> for AxisSet {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        axes.into_iter().fold(Self::EMPTY, |set, axis| set | Self::of(axis))
    }
}
