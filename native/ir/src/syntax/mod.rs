//! Graphs as they arrive from outside: flat lists of [`Statement`]s, in text or as Erlang terms.
//!
//! Both forms go through one `Assembler`, so there is one vocabulary, which `docs/internals/graphs.md` lists. It is
//! wider than [`crate::Op`]: elementwise statements broadcast, and some stand for several nodes.

mod attributes;
mod composite;
mod custom;
mod parse;
mod print;
mod statement;

pub use composite::is_extreme;
pub use parse::parse;

use crate::error::{Result, bail, ensure};
use crate::graph::{Builder, Size};
use crate::limits::MAX_ITEMS;
use crate::{Error, GraphId, Module, NodeId, Number, TensorType};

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
    let mut assembler = Assembler::default();
    let add = |function: &Function| {
        function.statements.iter().try_for_each(|statement| assembler.add(statement))?;
        assembler.close(&function.outputs)
    };
    functions.iter().try_for_each(add).map_err(Error::abridged)?;
    assembler.builder.finish()
}

/// Takes statements one at a time, so that a text is refused at its first fault and is never held
/// as statements.
#[derive(Default)]
struct Assembler {
    builder: Builder,
    /// What each earlier function became.
    graphs: Vec<GraphId>,
    /// What each statement of the open function became.
    ids: Vec<NodeId>,
}

impl Assembler {
    fn add(&mut self, statement: &Statement) -> Result<()> {
        let id = self.node(statement).map_err(|error| error.at(&statement.op))?;
        self.ids.push(id);
        Ok(())
    }

    fn close(&mut self, outputs: &[usize]) -> Result<()> {
        check_items(outputs.len())?;
        self.graphs.push(self.builder.close(self.resolve(outputs)?)?);
        self.ids.clear();
        Ok(())
    }

    fn node(&mut self, statement: &Statement) -> Result<NodeId> {
        let items = statement.attributes.iter().map(|(_, value)| match value {
            Attribute::List(items) => 1 + items.len(),
            _ => 1,
        });
        check_items(statement.args.len() + items.sum::<usize>())?;
        statement.ty.iter().try_for_each(TensorType::verify)?;
        let args = self.resolve(&statement.args)?;
        // Some statements copy the types of their operands before they add a node.
        Size::default().grow(Size::of_tensors(args.iter().map(|&id| self.builder.ty(id))))?;
        let id = statement::add(&mut self.builder, statement, &args, &self.graphs)?;
        if let Some(declared) = &statement.ty {
            let found = self.builder.tensor(id)?;
            ensure!(found == declared, "gives {found}, not the declared {declared}");
        }
        Ok(id)
    }

    fn resolve(&self, positions: &[usize]) -> Result<Vec<NodeId>> {
        let find = |&at: &usize| match self.ids.get(at) {
            Some(&id) => Ok(id),
            None => bail!("statement {at} is not defined before its use"),
        };
        positions.iter().map(find).collect()
    }
}

fn check_items(count: usize) -> Result<()> {
    ensure!(count <= MAX_ITEMS, "the statement is past the limit of {MAX_ITEMS} items");
    Ok(())
}
