//! The schedule of a GEMM chain on the tensor cores: all that decides its PTX, but for the kernel.
//!
//! Every sum takes the columns a step at a time and in order, so no [`Staging`] changes a result.

use std::{array, fmt};

use rexla_ir::DType;

use super::problem::Problem;
use super::staging::{Route, Staging};
use crate::gpu::Isa;
use crate::index::padded;
use crate::tensor::Generation;
use crate::{Error, Gpu};

/// The verifier's limits: two scores, and three sums that may each have a value of its own.
const MAX_SUMS: usize = 3;
const MAX_OPERANDS: usize = 4 + MAX_SUMS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    pub products: Products,
    pub staging: Staging,
}

/// A chain's GEMMs, with their operands in the order of [`Problem::operands`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Products {
    pub scores: usize,
    routes: [Option<Route>; MAX_OPERANDS],
    sums: [Option<Sum>; MAX_SUMS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sum {
    /// The operand that is its value.
    pub value: u8,
    pub element: DType,
}

impl Products {
    pub fn new(problem: &Problem) -> Self {
        let route = |at: usize| {
            let element = problem.operands.get(at)?.element;
            Some(Route { element, transfer: problem.source(at, element).transfer(true) })
        };
        let sum = |at: usize| {
            Some(Sum { value: *problem.values.get(at)? as u8, element: problem.sum_element(at) })
        };
        Self {
            scores: problem.scores.len(),
            routes: array::from_fn(route),
            sums: array::from_fn(sum),
        }
    }

    pub fn routes(&self) -> Vec<Route> {
        self.routes.into_iter().flatten().collect()
    }

    pub fn sums(&self) -> Vec<Sum> {
        self.sums.into_iter().flatten().collect()
    }

    /// All but how the operands travel.
    fn arithmetic(self) -> impl Eq {
        (self.scores, self.routes.map(|route| route.map(|it| it.element)), self.sums)
    }
}

/// The padded head. Tiles of `f32` have whole lines, and each of several parts has whole subtiles.
pub fn head(problem: &Problem, parts: i64) -> i64 {
    let is_narrow = parts == 1 && problem.operands.iter().all(|it| it.element != DType::F32);
    padded(problem.depth.max(problem.features), if is_narrow { 16 } else { 32 * parts })
}

impl Schedule {
    /// Fails if it was made for another kind of kernel or card, with which it would give wrong results.
    pub fn verify(self, problem: &Problem, gpu: &Gpu) -> Result<Self, Error> {
        let allows =
            |(at, Route { element, transfer })| problem.source(at, element).allows(transfer);
        let misfit = if !Isa::AMPERE.runs_on(gpu) {
            "this card and driver"
        } else if self.products.arithmetic() != Products::new(problem).arithmetic() {
            "the products and their types"
        } else if head(problem, self.staging.parts) != self.staging.head {
            "the size of the heads"
        } else if !self.products.routes().into_iter().enumerate().all(allows) {
            "the operands' layouts"
        } else {
            return Ok(self);
        };
        Err(Error(format!("the variant {self} does not fit {misfit}")))
    }
}

/// For example `chain-mma-64x32-head64-prefetch-bf16.copy8.k-bf16.copy8.k-sum1.mma-tf32`: how each
/// operand arrives, and for each sum its operand and its arithmetic.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Staging { rows, columns, head, parts, prefetches, .. } = self.staging;
        write!(f, "chain-mma-{rows}x{columns}-head{head}")?;
        if parts > 1 {
            write!(f, "-parts{parts}")?;
        }
        if prefetches {
            f.write_str("-prefetch")?;
        }
        for (at, Route { element, transfer }) in self.products.routes().into_iter().enumerate() {
            let is_query = at < 2 * self.products.scores && at % 2 == 0;
            write!(f, "-{element}.{}", transfer.name(if is_query { 'm' } else { 'n' }))?;
        }
        self.products.sums().into_iter().try_for_each(|Sum { value, element }| {
            write!(f, "-sum{value}.{}", Generation::Mma.name(element))
        })
    }
}
