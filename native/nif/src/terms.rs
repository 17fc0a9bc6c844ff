//! Types and programs as terms. `Rexla.Executable` documents their shapes.
//!
//! They come from users, so whatever does not fit is refused with what was expected. Nothing here
//! recurses deeper than a list inside an attribute.

use once_cell::sync::OnceCell;
use rexla_ir::syntax::{self, Attribute, Function, Statement};
use rexla_ir::{DType, Module, Number, TensorType};
use rexla_runtime::host;
use rustler::types::tuple::{get_tuple, make_tuple};
use rustler::{
    Atom, Binary, Decoder, Encoder, Env, MapIterator, NifResult, Resource, ResourceArc, Term,
    TermType,
};

use crate::failure::{Failure, Result, invalid};

/// The most characters of a refused term that a message shows. Guessed.
const SHOWN: usize = 200;

/// Printing takes as long as the term is large, and shared parts can make that exponential. Guessed.
const SHOWN_TERMS: usize = 64;

pub fn refuse(term: Term, wanted: &str) -> Failure {
    let shown = match is_small(term) {
        true => format!("{term:?}").chars().take(SHOWN).collect(),
        false if term.get_type() == TermType::Binary && !term.is_binary() => "a bitstring".into(),
        false => format!("a large {:?}", term.get_type()).to_lowercase(),
    };
    invalid(format!("expected {wanted}, got: {shown}"))
}

fn is_small(term: Term) -> bool {
    let mut pending = vec![term];
    for _ in 0..SHOWN_TERMS {
        let Some(term) = pending.pop() else { return true };
        match term.get_type() {
            TermType::List => pending.extend(term.list_get_cell().iter().flat_map(|c| [c.0, c.1])),
            TermType::Tuple => pending.extend(get_tuple(term).unwrap_or_default()),
            TermType::Map => {
                let pairs = MapIterator::new(term).into_iter().flatten().take(SHOWN_TERMS);
                pending.extend(pairs.flat_map(|(key, value)| [key, value]));
            }
            TermType::Binary if !term.decode().is_ok_and(|b: Binary| b.len() <= SHOWN) => {
                return false;
            }
            TermType::Integer if term.decode::<i128>().is_err() => return false,
            _ => {}
        }
    }
    false
}

fn check<T>(found: NifResult<T>, term: Term, wanted: &str) -> Result<T> {
    found.map_err(|_| refuse(term, wanted))
}

pub fn decode<'a, T: Decoder<'a>>(term: Term<'a>, wanted: &str) -> Result<T> {
    check(term.decode(), term, wanted)
}

pub fn size(term: Term) -> Result<usize> {
    decode(term, "an integer from 0 up")
}

/// The resource behind a reference. `wanted` is its name with an article.
pub fn resource<T: Resource>(term: Term, wanted: &str) -> Result<ResourceArc<T>> {
    term.decode().map_err(|_| not_a_resource(term, wanted))
}

/// As [`resource`], without the cost of taking a share.
pub fn borrowed<'a, T: Resource>(term: Term<'a>, wanted: &str) -> Result<&'a T> {
    term.try_get_resource().ok_or_else(|| not_a_resource(term, wanted))
}

fn not_a_resource(term: Term, wanted: &str) -> Failure {
    if !term.is_ref() {
        return refuse(term, wanted);
    }
    invalid(format!(
        "expected {wanted}, got a reference that is not one in this VM. Such a reference does not \
         survive being sent from another node, or being stored by an earlier VM"
    ))
}

/// Whether `term` is a list of more than `most` items. It looks no further than that.
pub fn is_longer_than(term: Term, most: usize) -> bool {
    (0..=most).try_fold(term, |list, _| list.list_get_cell().map(|cell| cell.1)).is_ok()
}

/// The items of a proper list. Rustler's iterator panics on an improper one.
pub fn list<'a, T>(
    term: Term<'a>,
    wanted: &str,
    item: impl FnMut(Term<'a>) -> Result<T>,
) -> Result<Vec<T>> {
    check(term.list_length().and_then(|_| term.into_list_iterator()), term, wanted)?
        .map(item)
        .collect()
}

/// `None` for `nil`. Rustler would decode that as `Some` term.
pub fn optional(term: Term) -> Option<Term> {
    (rustler::types::atom::nil() != term).then_some(term)
}

fn word(term: Term, wanted: &str) -> Result<String> {
    check(term.atom_to_string(), term, wanted)
}

/// Each type as Nx writes it: `{:f, 8}`, `{:f8_e4m3fn, 8}` or `{:c, 64}`.
fn spellings(env: Env) -> &'static [(DType, (Atom, u32))] {
    static ALL: OnceCell<Vec<(DType, (Atom, u32))>> = OnceCell::new();
    let spell = |&dtype: &DType| {
        let kind = dtype.name().trim_end_matches(|c: char| c.is_ascii_digit());
        (dtype, (Atom::from_str(env, kind).expect("a type's name is a short atom"), dtype.bits()))
    };
    ALL.get_or_init(|| DType::ALL.iter().map(spell).collect())
}

pub fn dtype(term: Term) -> Result<DType> {
    const WANTED: &str = "a type such as {:f, 32}";
    let spelling: (Atom, u32) = decode(term, WANTED)?;
    let known = spellings(term.get_env()).iter().find(|known| known.1 == spelling);
    known.map(|known| known.0).ok_or_else(|| refuse(term, WANTED))
}

pub fn tensor_type(term: Term) -> Result<TensorType> {
    let (element, shape): (Term, Term) = decode(term, "{type, shape}")?;
    let dims = check(get_tuple(shape), shape, "a shape such as {2, 3}")?;
    let dims = dims.into_iter().map(|dim| decode(dim, "an extent")).collect::<Result<_>>()?;
    let ty = TensorType { dtype: dtype(element)?, dims };
    ty.verify()?;
    Ok(ty)
}

/// `{type, shape}`.
pub fn encode_type<'a>(env: Env<'a>, ty: &TensorType) -> Term<'a> {
    let known = spellings(env).iter().find(|known| known.0 == ty.dtype);
    let dims: Vec<Term> = ty.dims.iter().map(|dim| dim.encode(env)).collect();
    (known.expect("every type has a spelling").1, make_tuple(env, &dims)).encode(env)
}

pub fn encode_types<'a, 'b>(
    env: Env<'a>,
    types: impl IntoIterator<Item = &'b TensorType>,
) -> Term<'a> {
    types.into_iter().map(|ty| encode_type(env, ty)).collect::<Vec<_>>().encode(env)
}

pub fn number(term: Term) -> Result<Number> {
    match (term.is_number() || term.is_atom()).then(|| attribute(term)).transpose()? {
        Some(Attribute::Number(number)) => Ok(number),
        _ => Err(refuse(term, "a number")),
    }
}

/// Builds the module of a text or of a list of graphs, which may come in a tuple with a memory budget.
/// A partition may stand for the graphs.
pub fn module(program: Term) -> Result<Module> {
    let Ok((program, budget)) = program.decode::<(Term, Term)>() else { return graphs(program) };
    let mut module = graphs(program)?;
    module.memory_budget = decode(budget, "a number of bytes")?;
    Ok(module)
}

fn graphs(program: Term) -> Result<Module> {
    if let Some(partition) = crate::mesh::partition(program) {
        return Ok(partition.module.clone());
    }
    if program.is_binary() {
        return Ok(syntax::parse(decode(program, "a text in UTF-8")?)?);
    }
    Ok(syntax::build(&list(program, "a text or a list of graphs", function)?)?)
}

fn function(term: Term) -> Result<Function> {
    let (statements, outputs): (Term, Term) = decode(term, "a graph: {statements, outputs}")?;
    let statements = list(statements, "a list of statements", statement)?;
    Ok(Function { statements, outputs: positions(outputs)? })
}

fn positions(term: Term) -> Result<Vec<usize>> {
    list(term, "a list of positions", |item| decode(item, "a statement's position"))
}

fn statement(term: Term) -> Result<Statement> {
    let (op, args, attributes, ty): (Term, Term, Term, Term) =
        decode(term, "a statement: {op, operands, attributes, type}")?;
    let ty = optional(ty).map(tensor_type).transpose()?;
    let attributes = list(attributes, "a keyword list", |pair| {
        let (name, value): (Term, Term) = decode(pair, "an attribute: {name, value}")?;
        let value = match value.is_list() || value.is_empty_list() {
            true => Attribute::List(list(value, "a list", attribute)?),
            false => attribute(value)?,
        };
        Ok((word(name, "an attribute's name")?, value))
    })?;
    Ok(Statement { op: word(op, "an op's name")?, args: positions(args)?, attributes, ty })
}

/// Any attribute but a list.
fn attribute(term: Term) -> Result<Attribute> {
    let float = |value| Attribute::Number(Number::Float(value));
    Ok(match term.get_type() {
        TermType::Integer => Attribute::Number(Number::Int(decode(term, "a 128-bit integer")?)),
        TermType::Float => float(decode(term, "a float")?),
        TermType::Binary => {
            let binary: Binary = decode(term, "whole bytes")?;
            let mut bytes = host::vec_with_capacity(binary.len())?;
            bytes.extend_from_slice(&binary);
            Attribute::Bytes(bytes)
        }
        TermType::Tuple => Attribute::Type(tensor_type(term)?),
        _ => match word(term, "a number, an atom, a binary or {type, shape}")?.as_str() {
            "nan" => float(f64::NAN),
            "infinity" => float(f64::INFINITY),
            "neg_infinity" => float(f64::NEG_INFINITY),
            other => Attribute::Word(other.into()),
        },
    })
}
