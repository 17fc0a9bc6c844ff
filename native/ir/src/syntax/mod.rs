//! Graphs as they arrive from outside: flat lists of [`Statement`]s, in text or as Erlang terms.
//!
//! Both forms go through [`build`], so there is one vocabulary, which `docs/graphs.md` lists. It is
//! wider than [`crate::Op`]: elementwise statements broadcast, and some stand for several nodes.

mod attributes;
mod composite;
mod parse;
mod print;
mod statement;

pub use parse::parse;

use crate::error::{Result, bail, ensure};
use crate::graph::Builder;
use crate::{GraphId, Module, NodeId, Number, TensorType};

/// The value of a statement's attribute.
#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    Number(Number),
    /// A name from a fixed set, such as a precision.
    Word(String),
    Bytes(Vec<u8>),
    Type(TensorType),
    /// Holds no lists.
    List(Vec<Attribute>),
}

/// One operation. Its position in its function is its id.
#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    pub op: String,
    /// Positions of earlier statements.
    pub args: Vec<usize>,
    pub attributes: Vec<(String, Attribute)>,
    /// The result's type. Ops that cannot infer it need it; for the others it is checked.
    pub ty: Option<TensorType>,
}

/// One graph. Its parameters are its `parameter` statements, in order. Control statements name
/// earlier functions by their position in the module.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Function {
    pub statements: Vec<Statement>,
    pub outputs: Vec<usize>,
}

/// Builds and verifies a module, whose entry is the last function.
pub fn build(functions: &[Function]) -> Result<Module> {
    build_located(functions, |_, _| None)
}

/// As [`build`], with `line_of(function, statement)` to place errors in a text.
fn build_located(
    functions: &[Function],
    line_of: impl Fn(usize, usize) -> Option<usize>,
) -> Result<Module> {
    let mut builder = Builder::default();
    let mut graphs = Vec::with_capacity(functions.len());
    for (position, function) in functions.iter().enumerate() {
        let mut ids = Vec::with_capacity(function.statements.len());
        for (at, statement) in function.statements.iter().enumerate() {
            let id = add(&mut builder, statement, &ids, &graphs).map_err(|error| {
                let error = error.at(&statement.op);
                match line_of(position, at) {
                    Some(line) => error.at(format_args!("line {line}")),
                    None => error,
                }
            })?;
            ids.push(id);
        }
        graphs.push(builder.close(resolve(&function.outputs, &ids)?)?);
    }
    builder.finish()
}

fn add(
    builder: &mut Builder,
    statement: &Statement,
    ids: &[NodeId],
    graphs: &[GraphId],
) -> Result<NodeId> {
    statement.ty.iter().try_for_each(TensorType::verify)?;
    let id = statement::add(builder, statement, &resolve(&statement.args, ids)?, graphs)?;
    if let Some(declared) = &statement.ty {
        let found = builder.tensor(id)?;
        ensure!(found == declared, "gives {found}, not the declared {declared}");
    }
    Ok(id)
}

fn resolve(positions: &[usize], ids: &[NodeId]) -> Result<Vec<NodeId>> {
    let find = |&at: &usize| match ids.get(at) {
        Some(&id) => Ok(id),
        None => bail!("statement {at} is not defined before its use"),
    };
    positions.iter().map(find).collect()
}
