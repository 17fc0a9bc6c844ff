//! Tensors whose op has not run yet: the shared, mutable part of `Rexla.Deferred`.
//!
//! A node has an op, which only Elixir can read, and a share of each operand. So deallocating or
//! donating an operand leaves the node intact, and storing the node lets go of its operands. A node
//! reaches at most [`MAX_OPS`] pending ones, which bounds the depth of every walk and drop here.

use std::sync::Arc;

use parking_lot::Mutex;
use rexla_runtime::Buffer;
use rustler::{Binary, Encoder, Env, NewBinary, Resource, ResourceArc, Term};

use crate::buffer_resource::BufferResource;
use crate::failure::{Result, invalid};
use crate::reply::reply;
use crate::terms;

/// Guessed: an attention with its masks has about 30.
const MAX_OPS: usize = 48;

/// Derived: higher counts change nothing, and each would be a new key in the cache of graphs.
const MAX_EVALUATIONS: u8 = 2;

type Node = Arc<Mutex<State>>;

#[derive(Clone)]
enum State {
    Pending(Recipe),
    Stored(Buffer),
}

#[derive(Clone)]
struct Recipe {
    op: Arc<[u8]>,
    operands: Vec<Node>,
    /// How often it has been computed as a part of something else.
    evaluations: u8,
}

/// What a tensor holds. Other nodes hold its node, so they outlive its deallocation.
enum Handle {
    Deferred(Node),
    Settled(ResourceArc<BufferResource>),
}

struct DeferredResource(Mutex<Handle>);

#[rustler::resource_impl]
impl Resource for DeferredResource {}

/// The pending nodes of a run that is under way.
struct BatchResource(Mutex<Vec<Node>>);

#[rustler::resource_impl]
impl Resource for BatchResource {}

/// For each operand, the position of its step, or `None` for the next leaf.
type Links = Vec<Option<usize>>;

/// The pending nodes that some operands need, each after its own operands, and the buffers they read.
#[derive(Default)]
struct Walk {
    nodes: Vec<Node>,
    steps: Vec<(Recipe, Links)>,
    leaves: Vec<Buffer>,
}

impl Walk {
    fn link(&mut self, operands: &[Node]) -> Links {
        let mut leaves = Vec::new();
        let links = operands.iter().map(|node| self.visit(node, &mut leaves)).collect();
        self.leaves.append(&mut leaves);
        links
    }

    fn visit(&mut self, node: &Node, leaves: &mut Vec<Buffer>) -> Option<usize> {
        if let Some(position) = self.nodes.iter().position(|seen| Arc::ptr_eq(seen, node)) {
            return Some(position);
        }
        let state = node.lock().clone();
        match state {
            State::Stored(buffer) => {
                leaves.push(buffer);
                None
            }
            State::Pending(recipe) => {
                let links = self.link(&recipe.operands);
                self.steps.push((recipe, links));
                self.nodes.push(node.clone());
                Some(self.nodes.len() - 1)
            }
        }
    }

    fn distinct_bytes(mut self) -> u64 {
        self.leaves.sort_unstable_by_key(Buffer::identity);
        self.leaves.dedup_by_key(|leaf| leaf.identity());
        self.leaves.iter().map(Buffer::bytes).sum()
    }
}

fn operand_nodes(operands: Term) -> Result<Vec<Node>> {
    if terms::is_longer_than(operands, MAX_OPS) {
        return Err(invalid(format!("a deferred op takes at most {MAX_OPS} operands")));
    }
    let stored = |buffer: &BufferResource| Ok(Arc::new(Mutex::new(State::Stored(buffer.share()?))));
    terms::list(operands, "a list of operands", |term| {
        let Some(deferred) = term.try_get_resource::<DeferredResource>() else {
            return stored(BufferResource::decode(term)?);
        };
        match &*deferred.0.lock() {
            Handle::Deferred(node) => Ok(node.clone()),
            Handle::Settled(buffer) => stored(buffer),
        }
    })
}

/// A handle, or `nil` if the op must run now: it would hold too many ops or more than `max_bytes`,
/// or it reads memory that someone else may change or free.
#[rustler::nif]
fn defer<'a>(env: Env<'a>, op: Term<'a>, operands: Term<'a>, max_bytes: Term<'a>) -> Term<'a> {
    reply(env, || {
        let op = Arc::from(terms::decode::<Binary>(op, "whole bytes")?.as_slice());
        let max_bytes = terms::optional(max_bytes).map(terms::size).transpose()?;
        let (operands, mut walk) = (operand_nodes(operands)?, Walk::default());
        walk.link(&operands);
        let may_wait = walk.nodes.len() < MAX_OPS
            && !walk.leaves.iter().any(Buffer::is_foreign)
            && max_bytes.is_none_or(|max| walk.distinct_bytes() <= max as u64);
        Ok(may_wait.then(|| {
            let state = State::Pending(Recipe { op, operands, evaluations: 0 });
            let handle = Handle::Deferred(Arc::new(Mutex::new(state)));
            ResourceArc::new(DeferredResource(Mutex::new(handle)))
        }))
    })
}

/// `{batch, steps, links, leaves}`, where a step is `{op, evaluations, links}`.
#[rustler::nif]
fn deferred_gather<'a>(env: Env<'a>, operands: Term<'a>) -> Term<'a> {
    reply(env, || {
        let mut walk = Walk::default();
        let links = walk.link(&operand_nodes(operands)?);
        let steps = Vec::from_iter(walk.steps.iter().map(|(recipe, links)| {
            let op: Term = NewBinary::from_slice(env, &recipe.op).into();
            (op, recipe.evaluations, links).encode(env)
        }));
        let leaves = Vec::from_iter(walk.leaves.into_iter().map(BufferResource::wrap));
        Ok((ResourceArc::new(BatchResource(Mutex::new(walk.nodes))), steps, links, leaves))
    })
}

/// Notes that the batch has been computed, and stores the `{position, buffer}` of `results`.
#[rustler::nif]
fn deferred_finish<'a>(env: Env<'a>, batch: Term<'a>, results: Term<'a>) -> Term<'a> {
    reply(env, || {
        let batch = terms::borrowed::<BatchResource>(batch, "a batch")?;
        let nodes = std::mem::take(&mut *batch.0.lock());
        for node in &nodes {
            if let State::Pending(recipe) = &mut *node.lock() {
                recipe.evaluations = MAX_EVALUATIONS.min(recipe.evaluations + 1);
            }
        }
        terms::list(results, "a list of results", |result| {
            let (position, buffer) = terms::decode::<(usize, Term)>(result, "a result")?;
            let node = nodes.get(position).ok_or_else(|| invalid("the batch has no such step"))?;
            let buffer = BufferResource::decode(buffer)?.share()?;
            // Another process may have been first, and a tensor never changes.
            let mut state = node.lock();
            if matches!(*state, State::Pending(_)) {
                *state = State::Stored(buffer);
            }
            Ok(())
        })?;
        Ok(crate::atoms::ok())
    })
}

/// The tensor's buffer, the same one each time. A pending tensor gives `nil`, or takes `substitute`.
#[rustler::nif]
fn deferred_settle<'a>(env: Env<'a>, deferred: Term<'a>, substitute: Term<'a>) -> Term<'a> {
    reply(env, || {
        let mut handle = terms::borrowed::<DeferredResource>(deferred, "a buffer")?.0.lock();
        let state = match &*handle {
            Handle::Settled(buffer) => return Ok(Some(buffer.clone())),
            Handle::Deferred(node) => node.lock().clone(),
        };
        let buffer = match (state, terms::optional(substitute)) {
            (State::Stored(buffer), _) => BufferResource::wrap(buffer),
            (State::Pending(_), Some(substitute)) => terms::resource(substitute, "a buffer")?,
            (State::Pending(_), None) => return Ok(None),
        };
        *handle = Handle::Settled(buffer.clone());
        Ok(Some(buffer))
    })
}
