//! The scalar operations that graphs and kernels share, with their exact meaning.
//!
//! Every device gives the same bits for each of these, NaN payloads aside. Floats follow IEEE 754
//! with denormals kept, and no multiply is contracted with an add. Integers wrap and never trap.

use crate::{DType, Literal, Number};

/// Declares a closed enum whose variants have names in the text form.
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($text => Some(Self::$variant),)* _ => None }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}
pub(crate) use named_enum;

named_enum! {
    /// The result has the operand's type. `Round` and all after it are defined by `rexla-math`.
    UnaryOp {
        Negate = "negate",
        /// The most negative integer is its own absolute value. A complex number's is real.
        Abs = "abs",
        /// -1, 1, or the operand itself when that is a zero or NaN.
        Sign = "sign",
        Not = "bitwise_not",
        PopulationCount = "population_count",
        CountLeadingZeros = "count_leading_zeros",
        Floor = "floor",
        Ceil = "ceil",
        Sqrt = "sqrt",
        /// Halves round away from zero.
        Round = "round",
        Rsqrt = "rsqrt",
        Cbrt = "cbrt",
        Exp = "exp",
        Expm1 = "expm1",
        Log = "log",
        Log1p = "log1p",
        Sigmoid = "sigmoid",
        Sin = "sin",
        Cos = "cos",
        Tan = "tan",
        Asin = "asin",
        Acos = "acos",
        Atan = "atan",
        Sinh = "sinh",
        Cosh = "cosh",
        Tanh = "tanh",
        Asinh = "asinh",
        Acosh = "acosh",
        Atanh = "atanh",
        Erf = "erf",
        Erfc = "erfc",
        ErfInv = "erf_inv",
    }
}

impl UnaryOp {
    /// Whether it takes tens of instructions.
    pub fn is_costly(self) -> bool {
        self > Self::Round
    }

    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Negate | Self::Abs => true,
            Self::Sign => !dtype.is_complex(),
            Self::Not | Self::PopulationCount | Self::CountLeadingZeros => dtype.is_int(),
            Self::Floor | Self::Ceil | Self::Round | Self::Cbrt => dtype.is_float(),
            Self::Erf | Self::Erfc | Self::ErfInv => dtype.is_float(),
            _ => !dtype.is_int(),
        }
    }
}

named_enum! {
    /// Both operands and the result have one type.
    BinaryOp {
        Add = "add",
        Subtract = "subtract",
        Multiply = "multiply",
        /// Integers truncate. `x / 0` has all bits set, and `MIN / -1` is `MIN`.
        Divide = "divide",
        /// Has the dividend's sign. For integers `x rem 0` is `x`, and `MIN rem -1` is 0.
        Remainder = "remainder",
        /// With a negative integer exponent: 1 for a base of 1, ±1 for -1, else 0.
        Pow = "pow",
        Atan2 = "atan2",
        /// NaN propagates, and -0 is below +0.
        Min = "min",
        /// NaN propagates, and -0 is below +0.
        Max = "max",
        And = "bitwise_and",
        Or = "bitwise_or",
        Xor = "bitwise_xor",
        /// A count that is negative, or the width or more, gives 0.
        ShiftLeft = "left_shift",
        /// Arithmetic for signed types. A count that is negative, or the width or more, gives the
        /// sign fill.
        ShiftRight = "right_shift",
    }
}

impl BinaryOp {
    /// Whether it takes tens of instructions.
    pub fn is_costly(self) -> bool {
        matches!(self, Self::Pow | Self::Atan2 | Self::Remainder)
    }

    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Atan2 => dtype.is_float(),
            Self::And | Self::Or | Self::Xor | Self::ShiftLeft | Self::ShiftRight => dtype.is_int(),
            Self::Remainder | Self::Min | Self::Max => !dtype.is_complex(),
            _ => true,
        }
    }
}

named_enum! {
    /// Both operands have one type, and the result is a `u8` 0 or 1. Only `NotEqual` holds for NaN.
    CompareOp {
        Equal = "equal",
        NotEqual = "not_equal",
        Less = "less",
        LessEqual = "less_equal",
        Greater = "greater",
        GreaterEqual = "greater_equal",
    }
}

named_enum! {
    /// A device picks the order of a reduction from the kernel alone, so runs repeat bit for bit.
    /// Long float sums are blocked or pairwise.
    ReduceOp {
        Sum = "sum",
        Product = "product",
        Min = "reduce_min",
        Max = "reduce_max",
    }
}

impl ReduceOp {
    /// The operation that joins two partial results.
    pub fn combiner(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Product => BinaryOp::Multiply,
            Self::Min => BinaryOp::Min,
            Self::Max => BinaryOp::Max,
        }
    }

    /// The value that a reduction starts from.
    pub fn identity(self, dtype: DType) -> Literal {
        let number = match self {
            Self::Sum => Number::Int(0),
            Self::Product => Number::Int(1),
            Self::Min => Number::Float(f64::INFINITY),
            Self::Max => Number::Float(f64::NEG_INFINITY),
        };
        Literal::new(dtype, number)
    }
}

named_enum! {
    /// Whether a dot or a convolution may trade precision for speed, on hardware that offers the trade.
    Precision {
        Default = "default",
        Highest = "highest",
    }
}
