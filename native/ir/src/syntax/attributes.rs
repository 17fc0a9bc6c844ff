//! Typed access to a statement's attributes, which refuses those that no one asked for.

use super::{Attribute, Statement};
use crate::error::{Result, bail, ensure};
use crate::graph::{Axes, Padding};
use crate::{Dims, Error, GraphId, Number, Precision, ReduceOp, TensorType};

pub(super) struct Attributes<'a> {
    statement: &'a Statement,
    /// The graph that each earlier function became.
    graphs: &'a [GraphId],
    asked: Vec<&'static str>,
}

impl<'a> Attributes<'a> {
    pub fn new(statement: &'a Statement, graphs: &'a [GraphId]) -> Self {
        Self { statement, graphs, asked: Vec::new() }
    }

    /// Fails if the statement has an attribute that was never asked for, or has one twice.
    pub fn finish(self) -> Result<()> {
        let given = &self.statement.attributes;
        for (at, (name, _)) in given.iter().enumerate() {
            let is_known = self.asked.contains(&name.as_str());
            ensure!(is_known, "has no attribute `{name}`; it takes {:?}", self.asked);
            ensure!(given[..at].iter().all(|(other, _)| other != name), "has `{name}` twice");
        }
        Ok(())
    }

    pub fn declared_type(&self) -> Result<&'a TensorType> {
        self.statement.ty.as_ref().ok_or_else(|| Error("needs a declared result type".into()))
    }

    pub fn get(&mut self, name: &'static str) -> Option<&'a Attribute> {
        self.asked.push(name);
        self.statement.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn optional_int<T: TryFrom<i128>>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.get(name).map(|value| int(name, value)).transpose()
    }

    pub fn int<T: TryFrom<i128>>(&mut self, name: &'static str) -> Result<T> {
        self.optional_int(name)?.ok_or_else(|| missing(name))
    }

    pub fn list(&mut self, name: &'static str) -> Result<Option<&'a [Attribute]>> {
        match self.get(name) {
            None => Ok(None),
            Some(Attribute::List(items)) => Ok(Some(items)),
            Some(_) => bail!("`{name}` must be a list"),
        }
    }

    pub fn optional_ints<T, C>(&mut self, name: &'static str) -> Result<Option<C>>
    where
        T: TryFrom<i128>,
        C: FromIterator<T>,
    {
        let items = self.list(name)?;
        items.map(|items| items.iter().map(|item| int(name, item)).collect()).transpose()
    }

    /// A list of types, which is empty where it is absent.
    pub fn types(&mut self, name: &'static str) -> Result<Vec<TensorType>> {
        let ty = |item: &Attribute| match item {
            Attribute::Type(ty) => Ok(ty.clone()),
            _ => bail!("`{name}` takes types"),
        };
        self.list(name)?.unwrap_or_default().iter().map(ty).collect()
    }

    pub fn dims(&mut self, name: &'static str) -> Result<Dims> {
        self.optional_ints(name)?.ok_or_else(|| missing(name))
    }

    /// A list that is `count` times `fill` where it is absent.
    pub fn dims_or(&mut self, name: &'static str, fill: i64, count: usize) -> Result<Dims> {
        let dims = self.optional_ints(name)?.unwrap_or_else(|| Dims::from_elem(fill, count));
        if dims.len() != count {
            bail!("`{name}` needs {count} entries, not {}", dims.len());
        }
        Ok(dims)
    }

    pub fn axes_or(
        &mut self,
        name: &'static str,
        default: impl IntoIterator<Item = usize>,
    ) -> Result<Axes> {
        Ok(self.optional_ints(name)?.unwrap_or_else(|| default.into_iter().collect()))
    }

    /// The lists `low`, `high` and `interior`, which are zeros where absent.
    pub fn padding(&mut self, count: usize) -> Result<Vec<Padding>> {
        let low = self.dims_or("low", 0, count)?;
        let high = self.dims_or("high", 0, count)?;
        let interior = self.dims_or("interior", 0, count)?;
        let axis = |at: usize| Padding { low: low[at], high: high[at], interior: interior[at] };
        Ok((0..count).map(axis).collect())
    }

    /// One of `choices`, the first where the attribute is absent.
    pub fn word(&mut self, name: &'static str, choices: &[&'static str]) -> Result<usize> {
        let position = match self.get(name) {
            None => Some(0),
            Some(Attribute::Word(word)) => choices.iter().position(|choice| choice == word),
            Some(_) => None,
        };
        position.ok_or_else(|| Error(format!("`{name}` must be one of {choices:?}")))
    }

    /// `true` or `false`, which is the default.
    pub fn flag(&mut self, name: &'static str) -> Result<bool> {
        Ok(self.word(name, &["false", "true"])? == 1)
    }

    pub fn graph(&mut self, name: &'static str) -> Result<GraphId> {
        let at: usize = self.int(name)?;
        let id = self.graphs.get(at).copied();
        id.ok_or_else(|| Error(format!("graph {at} is not defined before its use")))
    }

    /// The name of a reduction.
    pub fn reduction(&mut self, name: &'static str) -> Result<ReduceOp> {
        let names: Vec<_> = ReduceOp::ALL.iter().map(|op| op.name()).collect();
        Ok(ReduceOp::ALL[self.word(name, &names)?])
    }

    pub fn precision(&mut self) -> Result<Precision> {
        let names: Vec<_> = Precision::ALL.iter().map(|precision| precision.name()).collect();
        Ok(Precision::ALL[self.word("precision", &names)?])
    }
}

pub(super) fn int<T: TryFrom<i128>>(name: &str, value: &Attribute) -> Result<T> {
    let Attribute::Number(Number::Int(value)) = value else { bail!("`{name}` takes integers") };
    T::try_from(*value).map_err(|_| Error(format!("{value} is out of range for `{name}`")))
}

fn missing(name: &str) -> Error {
    Error(format!("needs the attribute `{name}`"))
}
