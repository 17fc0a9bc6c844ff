//! The rules of `rules.txt`, whose results are written out, on the evaluator and on every device.

use rexla_dev::data::{self, Values};
use rexla_dev::evaluate::Element;
use rexla_dev::{Outcome, Tensor, devices};
use rexla_ir::{DType, TensorType};

use crate::{assert_none, case, graph};

fn tensor(text: &str) -> Tensor {
    let (ty, numbers) = text.trim().split_once(' ').unwrap();
    let (dtype, dims) = ty.split_once('[').map_or((ty, None), |(dtype, dims)| (dtype, Some(dims)));
    let dtype = DType::from_name(dtype).unwrap();
    let elements = data::parse(dtype, numbers).unwrap();
    let count = (elements.len() * dtype.real().bytes() / dtype.bytes()) as i64;
    let dims = dims.map_or(vec![count], |dims| {
        dims.trim_end_matches(']').split_terminator(',').map(|dim| dim.parse().unwrap()).collect()
    });
    let ty = TensorType::new(dtype, &dims);
    assert_eq!(ty.elements(), count, "{text}");
    Tensor { ty, elements }
}

fn constant(tensor: &Tensor) -> String {
    let bytes: String = tensor.to_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("const value=0x{bytes} : {}", tensor.ty)
}

#[test]
fn each_rule_holds_for_inputs_and_for_constants() {
    let devices = devices();
    let rules = include_str!("rules.txt").lines().filter(|l| !l.is_empty() && !l.starts_with('#'));
    assert_none(rules.flat_map(|rule| {
        let (left, result) = rule.split_once(" -> ").unwrap();
        let (mut parts, result) = (left.split('|'), tensor(result));
        let statement = parts.next().unwrap();
        let (op, attributes) = statement.split_once(' ').unwrap_or((statement, ""));
        let operands: Vec<_> = parts.map(tensor).collect();

        let apply =
            |names: Vec<String>| format!("{op} {} {attributes} : {}", names.join(", "), result.ty);
        let mut statements: Vec<_> = operands.iter().map(constant).collect();
        statements.push(apply((0..operands.len()).map(|at| format!("%{at}")).collect()));
        statements.push(apply(('a'..).take(operands.len()).map(|at| format!("%{at}")).collect()));
        let types: Vec<_> = operands.iter().map(|operand| operand.ty.to_string()).collect();
        let mut case = case(&graph(&types, &statements), Values::Small);
        case.inputs = operands.clone();

        let outputs = operands.iter().chain([&result, &result]).map(|x| x.map(Element::Exact));
        let wanted = Outcome { outputs: outputs.collect(), calls: Vec::new() };
        let evaluated = case.expected().unwrap().outputs.pop().unwrap().elements;
        let agrees = |(x, wanted): (&Element, _)| {
            x.exact().is_some_and(|x| Element::Exact(wanted).admits(x))
        };
        let evaluator = (!evaluated.iter().zip(result.elements.iter().copied()).all(agrees))
            .then(|| format!("{rule}\nthe evaluator gives {evaluated:?}"));
        let device = devices.iter().find_map(|device| {
            device
                .check(&case, &wanted)
                .err()
                .map(|error| format!("{rule}\n{}: {error}", device.name))
        });
        [evaluator, device].into_iter().flatten()
    }));
}
