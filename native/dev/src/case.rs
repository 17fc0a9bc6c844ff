//! A module with its inputs, what running it gives, and the text form of both together.
//!
//! The text is the module's own, with a comment `# input N: VALUES` for any of its inputs.

use std::fmt;
use std::sync::Arc;

use fastrand::Rng;
use rexla_ir::{Literal, Module, TensorType};

use crate::data::{self, Values};
use crate::evaluate::{Element, evaluate};
use crate::tensor::{point_at, stored_dims};
use crate::{Subject, Tensor};

#[derive(Clone)]
pub struct Case {
    pub module: Arc<Module>,
    pub inputs: Vec<Tensor>,
}

/// All that can be seen of a run.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome<T = Literal> {
    pub outputs: Vec<Tensor<T>>,
    pub calls: Vec<Call<T>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call<T = Literal> {
    pub id: u32,
    pub args: Vec<Tensor<T>>,
}

/// The host's answer to a run's call number `ordinal`.
pub(crate) fn host_results(ordinal: usize, types: &[TensorType]) -> Vec<Tensor> {
    let mut rng = Rng::with_seed(ordinal as u64);
    types.iter().map(|ty| data::tensor(&mut rng, ty, Values::Small)).collect()
}

impl Case {
    /// `module` with seeded inputs.
    pub fn new(module: Module, values: Values) -> Self {
        let mut rng = Rng::with_seed(1);
        let types = module.entry().types(module.entry().parameters());
        let inputs = types.iter().map(|ty| data::tensor(&mut rng, ty, values)).collect();
        Self { module: Arc::new(module), inputs }
    }

    /// Reads the text form. An input's numbers repeat to fill it, and one without any gets `values`.
    pub fn parse(text: &str, values: Values) -> Result<Self, String> {
        let mut case = Self::new(rexla_ir::syntax::parse(text).map_err(|error| error.0)?, values);
        for line in text.lines().filter_map(|line| line.trim().strip_prefix("# input ")) {
            let malformed = || format!("`# input {line}` is not an input's position and numbers");
            let (position, numbers) = line.split_once(':').ok_or_else(malformed)?;
            let input = position.parse().ok().and_then(|at: usize| case.inputs.get_mut(at));
            let input = input.ok_or_else(malformed)?;
            let literals = data::parse(input.ty.dtype, numbers).ok_or_else(malformed)?;
            *input = Tensor::cycling(&input.ty, &literals);
        }
        Ok(case)
    }

    pub fn expected(&self) -> Result<Outcome<Element>, String> {
        evaluate(&self.module, &self.inputs)
    }

    /// Runs on each subject, and names the first that disagrees with the evaluator.
    pub fn check(&self, subjects: &[Subject]) -> Result<Outcome<Element>, String> {
        let expected = self.expected()?;
        for subject in subjects {
            subject.check(self, &expected).map_err(|error| format!("{}: {error}", subject.name))?;
        }
        Ok(expected)
    }
}

impl fmt::Display for Case {
    /// A precision, as in `{:.8}`, limits the numbers shown of each input.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = f.precision().unwrap_or(usize::MAX);
        for (at, input) in self.inputs.iter().enumerate() {
            write!(f, "# input {at}:")?;
            input.elements.iter().take(shown).try_for_each(|x| write!(f, " {}", x.number()))?;
            writeln!(f, "{}", if input.elements.len() > shown { " ..." } else { "" })?;
        }
        write!(f, "{}", self.module)
    }
}

impl<T> Outcome<T> {
    /// The outputs, then the arguments of each call.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor<T>> {
        self.outputs.iter().chain(self.calls.iter().flat_map(|call| &call.args))
    }
}

impl Outcome<Element> {
    /// Fails, naming the first difference, unless `found` is one of the outcomes that this allows.
    pub fn admit(&self, found: &Outcome) -> Result<(), String> {
        let ids: Vec<u32> = found.calls.iter().map(|call| call.id).collect();
        let wanted: Vec<u32> = self.calls.iter().map(|call| call.id).collect();
        if ids != wanted {
            return Err(format!("the host calls are {ids:?}, not {wanted:?}"));
        }
        for (at, (wanted, found)) in self.calls.iter().zip(&found.calls).enumerate() {
            admit_all(&format!("call {at}, argument"), &wanted.args, &found.args)?;
        }
        admit_all("output", &self.outputs, &found.outputs)
    }

    /// The share of a tensor's elements for which `holds` is true, as a mean over the tensors.
    pub fn share(&self, holds: impl Fn(&Element) -> bool) -> f64 {
        let shares = self.tensors().map(|tensor| {
            tensor.elements.iter().filter(|x| holds(x)).count() as f64
                / tensor.elements.len() as f64
        });
        shares.sum::<f64>() / self.tensors().count().max(1) as f64
    }
}

fn admit_all(kind: &str, wanted: &[Tensor<Element>], found: &[Tensor]) -> Result<(), String> {
    if wanted.len() != found.len() {
        return Err(format!("{kind}s: there are {}, not {}", found.len(), wanted.len()));
    }
    for (at, (wanted, found)) in wanted.iter().zip(found).enumerate() {
        let (ty, count) = (&wanted.ty, wanted.elements.len());
        if found.ty != *ty || found.elements.len() != count {
            let elements = found.elements.len();
            return Err(format!(
                "{kind} {at} is a {} of {elements} elements, not a {ty}",
                found.ty
            ));
        }
        let mut wrong = (0..count).filter(|&i| !wanted.elements[i].admits(found.elements[i]));
        if let Some(first) = wrong.next() {
            return Err(format!(
                "{kind} {at} at {:?} is {}, not {} ({} of {ty} wrong)",
                point_at(first as i64, &stored_dims(ty)),
                found.elements[first].number(),
                wanted.elements[first],
                wrong.count() + 1,
            ));
        }
    }
    Ok(())
}
