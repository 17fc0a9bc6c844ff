//! A builder that many values can share, so that a lowering can be written with operators.
//!
//! Operators cannot fail, so the first error is kept for the end. After it nothing is added, and the
//! ids that are handed out mean nothing.

use std::cell::{OnceCell, RefCell};

use rexla_ir::graph::Builder;
use rexla_ir::{DType, Error, NodeId};

use crate::rewrite::Result;

pub(crate) struct Scope {
    builder: RefCell<Builder>,
    error: OnceCell<Error>,
}

impl Scope {
    /// Adds the nodes that `write` makes, and gives what it returns.
    pub fn write<T>(builder: &mut Builder, write: impl FnOnce(&Self) -> T) -> Result<T> {
        // Owning the builder for the while spares every value a second lifetime.
        let scope = Self { builder: RefCell::new(std::mem::take(builder)), error: OnceCell::new() };
        let result = write(&scope);
        *builder = scope.builder.into_inner();
        scope.error.into_inner().map_or(Ok(result), Err)
    }

    /// The result of `work`, unless that or something earlier failed.
    pub fn attempt<T>(&self, work: impl FnOnce(&mut Builder) -> Result<T>) -> Option<T> {
        if self.error.get().is_some() {
            return None;
        }
        work(&mut self.builder.borrow_mut()).map_err(|error| self.error.set(error)).ok()
    }

    pub fn node_id(&self, make: impl FnOnce(&mut Builder) -> Result<NodeId>) -> NodeId {
        self.attempt(make).unwrap_or(NodeId(0))
    }

    pub fn dtype(&self, id: NodeId) -> DType {
        self.builder.borrow().ty(id).dtype
    }
}
