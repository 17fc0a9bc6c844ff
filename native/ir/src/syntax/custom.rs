//! The statement `custom_call`.

use std::sync::Arc;

use super::Attribute;
use super::attributes::{Attributes, int};
use crate::custom::{Custom, Format, Guard, LaunchShape, Parameter};
use crate::error::{Result, bail, ensure};
use crate::{Op, TensorType};

pub(super) fn op(operands: Vec<TensorType>, attributes: &mut Attributes) -> Result<Op> {
    let (format, code) = match ["ptx", "cubin", "library"].map(|name| attributes.get(name)) {
        [Some(Attribute::Bytes(code)), None, None] => (Format::Ptx(shape(attributes)?), code),
        [None, Some(Attribute::Bytes(code)), None] => (Format::Cubin(shape(attributes)?), code),
        [None, None, Some(Attribute::Bytes(code))] => (Format::Library, code),
        _ => bail!("needs the bytes of one of `ptx`, `cubin` and `library`"),
    };
    let entry = match attributes.get("entry") {
        Some(Attribute::Word(word)) => word.clone(),
        Some(Attribute::Bytes(bytes)) => String::from_utf8_lossy(bytes).into_owned(),
        _ => bail!("needs an `entry`: a word or bytes"),
    };
    let results = attributes.types("results")?;
    let parameter = |item: &Attribute| match item {
        Attribute::Bytes(bytes) => Ok(Parameter::Value(bytes.clone())),
        _ => int("parameters", item).map(Parameter::Buffer),
    };
    let parameters = match attributes.list("parameters")? {
        Some(items) => items.iter().map(parameter).collect::<Result<_>>()?,
        None => (0..operands.len() + results.len()).map(Parameter::Buffer).collect(),
    };
    let guard = match attributes.optional_int("guard")? {
        Some(bytes) => Some(Guard { bytes, poison: attributes.int("poison")? }),
        None => None,
    };
    let (zeroed, code) = (attributes.optional_ints("zeroed")?.unwrap_or_default(), code.clone());
    let custom = Custom { format, code, entry, operands, results, zeroed, parameters, guard };
    Ok(Op::Custom(Arc::new(custom)))
}

fn shape(attributes: &mut Attributes) -> Result<LaunchShape> {
    let mut extents = |name| {
        let given: Vec<u32> = attributes.optional_ints(name)?.unwrap_or_default();
        ensure!((1..=3).contains(&given.len()), "`{name}` needs one, two or three extents");
        Ok(std::array::from_fn(|axis| given.get(axis).copied().unwrap_or(1)))
    };
    let (grid, block) = (extents("grid")?, extents("block")?);
    let shared_bytes = attributes.optional_int("shared_bytes")?.unwrap_or(0);
    Ok(LaunchShape { grid, block, shared_bytes })
}
