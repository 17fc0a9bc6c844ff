//! Buffers as resources, and the ways that bytes reach and leave a device.
//!
//! Each resource holds one share of its bytes. Deallocating it drops that share alone, so a run or
//! a binary that has another never sees freed memory.

use parking_lot::Mutex;
use rexla_ir::Literal;
use rexla_runtime::{Buffer, Client};
use rustler::{Binary, Encoder, Env, NewBinary, OwnedBinary, Resource, ResourceArc, Term};

use crate::client::ClientRef;
use crate::failure::{Result, invalid};
use crate::reply::reply;
use crate::{atoms, terms};

/// The most bytes that a normal scheduler copies: about 200 µs when the pages are new.
const BRIEF_COPY: usize = 256 << 10;

/// A read of up to this many bytes is a copy, so that it does not keep a large buffer alive.
const SMALL_READ: usize = 64;

pub struct BufferResource(Mutex<Option<Buffer>>);

#[rustler::resource_impl]
impl Resource for BufferResource {}

impl BufferResource {
    pub fn wrap(buffer: Buffer) -> ResourceArc<Self> {
        ResourceArc::new(Self(Mutex::new(Some(buffer))))
    }

    fn share(&self) -> Result<Buffer> {
        self.0.lock().clone().ok_or_else(|| invalid("the buffer has been deallocated"))
    }
}

/// The share behind a binary that points into host memory.
struct ViewResource(Buffer);

#[rustler::resource_impl]
impl Resource for ViewResource {}

/// Bytes that are wanted on some device.
pub enum Source<'a> {
    Buffer(Buffer),
    Bytes(&'a [u8]),
}

impl<'a> Source<'a> {
    pub fn new(term: Term<'a>) -> Result<Self> {
        if term.is_binary() {
            return Ok(Self::Bytes(terms::decode::<Binary>(term, "whole bytes")?.as_slice()));
        }
        let wanted = "a binary, or a buffer that is alive on this node";
        terms::decode::<&BufferResource>(term, wanted)?.share().map(Self::Buffer)
    }

    /// Whether a normal scheduler may place all of `sources` on `client`.
    pub fn are_brief(sources: &[Self], client: &Client) -> bool {
        let copied = |source: &Self| match source {
            Self::Buffer(buffer) if client.holds(buffer) => Some(0),
            Self::Bytes(bytes) if client.device().is_host() => Some(bytes.len()),
            _ => None,
        };
        sources.iter().map(copied).sum::<Option<usize>>().is_some_and(|bytes| bytes <= BRIEF_COPY)
    }

    pub fn place(self, client: &Client) -> Result<Buffer> {
        Ok(match self {
            Self::Bytes(bytes) => client.upload(bytes)?,
            Self::Buffer(buffer) if client.holds(&buffer) => buffer,
            Self::Buffer(buffer) => match buffer.host_bytes() {
                Some(bytes) => client.upload(bytes)?,
                None => client.upload(&buffer.to_vec()?)?,
            },
        })
    }

    fn bytes(&self) -> u64 {
        match self {
            Self::Buffer(buffer) => buffer.bytes(),
            Self::Bytes(bytes) => bytes.len() as u64,
        }
    }
}

/// The bytes of one real element, rounded as a device would.
#[rustler::nif]
fn scalar<'a>(env: Env<'a>, dtype: Term<'a>, number: Term<'a>) -> Term<'a> {
    reply(env, || {
        let literal = Literal::new(terms::dtype(dtype)?, terms::number(number)?);
        Ok(Term::from(NewBinary::from_slice(env, &literal.to_bytes())))
    })
}

#[rustler::nif]
fn buffer_place<'a>(env: Env<'a>, client: ClientRef, source: Term<'a>, ty: Term<'a>) -> Term<'a> {
    reply(env, || {
        let source = checked(source, ty)?;
        if !Source::are_brief(std::slice::from_ref(&source), &client.0) {
            return Ok(atoms::dirty_io().encode(env));
        }
        Ok(BufferResource::wrap(source.place(&client.0)?).encode(env))
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn buffer_place_dirty<'a>(
    env: Env<'a>,
    client: ClientRef,
    source: Term<'a>,
    ty: Term<'a>,
) -> Term<'a> {
    reply(env, || checked(source, ty)?.place(&client.0).map(BufferResource::wrap))
}

fn checked<'a>(source: Term<'a>, ty: Term) -> Result<Source<'a>> {
    let ty = terms::tensor_type(ty)?;
    let source = Source::new(source)?;
    if source.bytes() != ty.bytes() {
        return Err(invalid(format!("a {ty} has {} bytes, not {}", ty.bytes(), source.bytes())));
    }
    Ok(source)
}

/// The first `bytes` of a host buffer.
#[rustler::nif]
fn buffer_read<'a>(env: Env<'a>, buffer: ResourceArc<BufferResource>, bytes: usize) -> Term<'a> {
    reply(env, || {
        let buffer = buffer.share()?;
        let Some(all) = buffer.host_bytes() else { return Ok(atoms::dirty_io().encode(env)) };
        let part = all.get(..bytes).ok_or_else(|| past_the_end(&buffer, bytes))?;
        if bytes <= SMALL_READ {
            return Ok(NewBinary::from_slice(env, part).into());
        }
        let view = ResourceArc::new(ViewResource(buffer));
        Ok(view.make_binary(env, |view| &view.0.host_bytes().unwrap_or_default()[..bytes]).into())
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn buffer_read_dirty<'a>(
    env: Env<'a>,
    buffer: ResourceArc<BufferResource>,
    bytes: usize,
) -> Term<'a> {
    reply(env, || {
        let buffer = buffer.share()?;
        if bytes as u64 > buffer.bytes() {
            return Err(past_the_end(&buffer, bytes));
        }
        let mut binary = OwnedBinary::new(bytes);
        buffer.read(0, &mut binary)?;
        Ok(binary.release(env))
    })
}

fn past_the_end(buffer: &Buffer, bytes: usize) -> crate::failure::Failure {
    invalid(format!("cannot read {bytes} bytes of {}", buffer.bytes()))
}

#[rustler::nif]
fn buffer_deallocate(env: Env, buffer: ResourceArc<BufferResource>) -> Term {
    reply(env, || {
        let share = buffer.0.lock().take();
        Ok(if share.is_some() { atoms::ok() } else { atoms::already_deallocated() })
    })
}
