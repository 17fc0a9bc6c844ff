//! An `Attention` kernel as a batch of heads, and how its work is cut into blocks.

use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_ir::{DType, Kernel, Precision};

use super::logit::Logit;
use crate::Gpu;
use crate::access::Span;
use crate::builder::Grid;
use crate::index::div_ceil;
use crate::tensor::{Source, narrow};

/// Positions in every list of three operands.
pub const QUERY: usize = 0;
pub const KEY: usize = 1;
pub const VALUE: usize = 2;

/// The side and the depth of each operand in its product.
const ROLES: [[Role; 2]; 3] =
    [[Role::Left, Role::Depth], [Role::Inner, Role::Depth], [Role::Right, Role::Inner]];

/// A shorter part of a tiled schedule would not pay for the launch that joins it.
const SHORTEST_TILED_PART: i64 = 512;
const MOST_PARTS: i64 = 128;

pub struct Problem<'a> {
    pub kernel: &'a Kernel,
    pub attend: ValueId,
    pub operands: [ValueId; 3],
    pub logit: Logit,
    /// Whether both products may round `f32` operands.
    pub may_round: bool,
    pub batches: i64,
    /// The queries of one batch entry. Heads that share their keys and values count together.
    pub rows: i64,
    pub keys: i64,
    /// The features of a query and a key, and those of a value.
    pub depth: i64,
    pub features: i64,
}

/// What one block does.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub threads: i64,
    pub rows: i64,
    /// The keys of one trip through its loop.
    pub keys: i64,
    pub trips: i64,
    /// The blocks that share the keys of its rows.
    pub parts: i64,
}

impl<'a> Problem<'a> {
    pub fn new(kernel: &'a Kernel) -> Self {
        let passes = kernel.passes();
        let (score, attend) = (passes[0][0], passes[1][0]);
        let (
            &Scalar::Score { query, key, precision: first },
            &Scalar::Attend { logit, value, precision: second },
        ) = (&kernel.value(score).scalar, &kernel.value(attend).scalar)
        else {
            unreachable!("attention takes one score, and then one weighted sum")
        };
        Self {
            kernel,
            attend,
            operands: [query, key, value],
            logit: Logit::new(kernel, score, logit),
            may_round: [first, second] == [Precision::Default; 2],
            batches: kernel.extent(Role::Outer),
            rows: kernel.extent(Role::Left),
            keys: kernel.extent(Role::Inner),
            depth: kernel.extent(Role::Depth),
            features: kernel.extent(Role::Right),
        }
    }

    pub fn span(&self, role: Role) -> Span {
        Span::of(self.kernel, role)
    }

    pub fn all_rows(&self) -> i64 {
        self.batches * self.rows
    }

    pub fn multiplications(&self) -> i64 {
        self.all_rows().saturating_mul(self.keys).saturating_mul(self.depth + self.features)
    }

    /// The 16-bit type that all three operands were widened from.
    pub fn narrow_type(&self) -> Option<DType> {
        let types = self.operands.map(|it| Some(self.kernel.value(narrow(self.kernel, it)?).dtype));
        types[0].filter(|_| types == [types[0]; 3])
    }

    /// `element` is `f32` or [`Problem::narrow_type`].
    pub fn sources(&self, element: DType) -> [Source<'a>; 3] {
        [QUERY, KEY, VALUE]
            .map(|at| Source::new(self.kernel, self.operands[at], element, ROLES[at]))
    }

    /// The blocks of so many rows that cover the queries.
    pub fn tiles(&self, rows: i64) -> i64 {
        self.batches * div_ceil(self.rows, rows)
    }

    /// The parts that come near to `blocks` blocks of so many rows, with `shortest` keys or more.
    pub fn parts(&self, rows: i64, blocks: i64, shortest: i64) -> i64 {
        (blocks / self.tiles(rows)).min(self.keys / shortest).clamp(1, MOST_PARTS)
    }

    /// The parts for a schedule that fills a multiprocessor with eight warps.
    pub fn tiled_parts(&self, rows: i64, warps: i64, gpu: &Gpu) -> i64 {
        let blocks = i64::from(gpu.multiprocessors) * (8 / warps).max(1);
        self.parts(rows, blocks, SHORTEST_TILED_PART)
    }

    /// Into at most `parts` parts, none of them empty.
    pub fn cut(&self, threads: i64, [rows, keys]: [i64; 2], parts: i64) -> Cut {
        let trips = div_ceil(self.keys, keys * parts);
        Cut { threads, rows, keys, trips, parts: div_ceil(self.keys, keys * trips) }
    }
}

impl Cut {
    pub fn grid(&self, problem: &Problem) -> Grid {
        Grid { blocks: problem.tiles(self.rows) * self.parts, threads: self.threads }
    }
}

/// The kernel with heads that share their keys and values as more rows of one head, which reads those
/// once. Its axes may no longer be sorted by role, which no schedule here needs.
pub fn with_groups_as_rows(kernel: &Kernel) -> Kernel {
    let (operands, dependence) = (Problem::new(kernel).operands, kernel.dependence());
    let used = dependence[operands[KEY].index()] | dependence[operands[VALUE].index()];
    let mut grouped = kernel.clone();
    for axis in kernel.axes_with(Role::Outer).without(used).iter() {
        grouped.axes[axis].role = Role::Left;
    }
    grouped
}
