//! The meaning of a graph: every node, used or not, in order, one element at a time.

mod accumulate;
mod complex;
mod element;
mod ops;
mod routine;

use rexla_ir::{Graph, Module, Op};

pub use element::Element;
pub(crate) use ops::apply;

use crate::case::host_results;
use crate::{Call, Outcome, Tensor};

/// Iterations of all loops together, past which a module is taken never to end.
const MAX_ITERATIONS: usize = 100_000;

/// The results and host calls that running `module` must give. Fails if a loop does not end, or if
/// the path through the module depends on how a sum rounds.
pub fn evaluate(module: &Module, inputs: &[Tensor]) -> Result<Outcome<Element>, String> {
    let mut evaluator = Evaluator { module, calls: Vec::new(), iterations: 0 };
    let outputs = evaluator.graph(module.entry(), &exact(inputs))?;
    Ok(Outcome { outputs, calls: evaluator.calls })
}

fn exact(tensors: &[Tensor]) -> Vec<Tensor<Element>> {
    tensors.iter().map(|tensor| tensor.map(Element::Exact)).collect()
}

struct Evaluator<'a> {
    module: &'a Module,
    calls: Vec<Call<Element>>,
    iterations: usize,
}

type Values = Vec<Tensor<Element>>;

impl Evaluator<'_> {
    fn graph(&mut self, graph: &Graph, inputs: &[Tensor<Element>]) -> Result<Values, String> {
        // Most nodes have one result.
        let mut results: Vec<Values> = Vec::new();
        for (_, node) in graph.nodes() {
            let args = || node.args.iter().map(|arg| &results[arg.index()][0]);
            results.push(match &node.op {
                Op::Parameter(position) => vec![inputs[*position].clone()],
                Op::Result(position) => vec![results[node.args[0].index()][*position].clone()],
                op if op.is_control() => self.control(op, args().cloned().collect())?,
                Op::Routine(routine) if routine.has_several_results() => {
                    let types =
                        routine.result_types(&args().map(|arg| &arg.ty).collect::<Vec<_>>());
                    let unknown = |ty| Tensor::cycling(ty, &[Element::Unknown]);
                    types.map_err(|error| error.0)?.iter().map(unknown).collect()
                }
                Op::Custom(custom) => return Err(format!("{} has no reference", custom.entry)),
                op => vec![apply(op, &node.ty, &args().collect::<Vec<_>>())],
            });
        }
        Ok(graph.outputs().iter().map(|id| results[id.index()][0].clone()).collect())
    }

    fn control(&mut self, op: &Op, mut args: Values) -> Result<Values, String> {
        let module = self.module;
        match *op {
            Op::While { test, body } => {
                while is_true(&self.graph(module.graph(test), &args)?[0])? {
                    self.iterations += 1;
                    if self.iterations > MAX_ITERATIONS {
                        return Err(format!("the loops run more than {MAX_ITERATIONS} iterations"));
                    }
                    args = self.graph(module.graph(body), &args)?;
                }
                Ok(args)
            }
            Op::Cond { then, otherwise } => {
                let branch = if is_true(&args[0])? { then } else { otherwise };
                self.graph(module.graph(branch), &args[1..])
            }
            Op::HostCall { id, ref results } => {
                let results = host_results(self.calls.len(), results);
                self.calls.push(Call { id, args });
                Ok(exact(&results))
            }
            _ => unreachable!("{} is not a control op", op.name()),
        }
    }
}

fn is_true(flag: &Tensor<Element>) -> Result<bool, String> {
    let flag = flag.at(&[]).exact().ok_or("a branch depends on a value that devices may vary")?;
    Ok(flag.bits != 0)
}
