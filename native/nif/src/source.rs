//! The operands of a NIF, and the ways in which they reach a device.
//!
//! Whether a normal scheduler may place them is asked first, so that a refusal has changed nothing.

use rexla_runtime::{Buffer, Client};
use rustler::{Binary, Term};

use crate::buffer_resource::{BufferResource, Fate};
use crate::failure::Result;
use crate::{atoms, terms};

/// The most bytes that a normal scheduler copies: about 200 µs when the pages are new. Guessed.
pub const BRIEF_COPY: usize = 256 << 10;

/// Queueing a copy takes about as long as copying this much. Guessed.
const BYTES_OF_A_JOB: u64 = 2 << 10;

/// Bytes that are wanted on some device.
pub enum Source<'a> {
    /// With the resource to deallocate, if it is donated.
    Buffer(Buffer, Option<&'a BufferResource>),
    Bytes(&'a [u8]),
}

impl<'a> Source<'a> {
    pub fn new(term: Term<'a>) -> Result<Self> {
        if term.is_binary() {
            return Ok(Self::Bytes(terms::decode::<Binary>(term, "whole bytes")?.as_slice()));
        }
        let resource = terms::borrowed::<BufferResource>(term, "a binary or a buffer")?;
        Ok(Self::Buffer(resource.share()?, None))
    }

    /// A source, or `{:donate, buffer}`.
    pub fn argument(term: Term<'a>) -> Result<Self> {
        match term.decode::<(Term, Term)>() {
            Ok((tag, buffer)) if atoms::donate() == tag => {
                let resource = BufferResource::decode(buffer)?;
                Ok(Self::Buffer(resource.share()?, Some(resource)))
            }
            _ => Self::new(term),
        }
    }

    /// Deallocates a donated buffer. Returns whether nobody needs the placed bytes after the run.
    pub fn give_up(self) -> bool {
        match self {
            Self::Buffer(_, donated) => {
                donated.inspect(|it| _ = it.give_up(Fate::Donated)).is_some()
            }
            Self::Bytes(_) => true,
        }
    }

    /// Whether a normal scheduler may place all of `sources` on `client`.
    pub fn are_brief(sources: &[Self], client: &Client) -> bool {
        let copied = |source: &Self| match source {
            Self::Buffer(buffer, _) if client.holds(buffer) => Some(0),
            Self::Bytes(bytes) if client.device().is_host() => Some(bytes.len()),
            _ => None,
        };
        sources.iter().map(copied).sum::<Option<usize>>().is_some_and(|bytes| bytes <= BRIEF_COPY)
    }

    /// Places it on a GPU, if that needs no waiting. A donated buffer needs a run that can write it.
    pub fn enqueue(&self, client: &Client) -> Option<Buffer> {
        match self {
            Self::Bytes(bytes) => client.enqueue_upload(bytes),
            Self::Buffer(buffer, None) if client.holds(buffer) => Some(buffer.clone()),
            Self::Buffer(buffer, None) => client.enqueue_upload(buffer.host_bytes()?),
            Self::Buffer(_, Some(_)) => None,
        }
    }

    /// Whether a normal scheduler may [enqueue](Self::enqueue) all of `sources` on `client`.
    pub fn are_light(sources: &[Self], client: &Client) -> bool {
        let copied = |source: &&Self| !matches!(source, Self::Buffer(it, _) if client.holds(it));
        let weight = |source: &Self| source.bytes().max(BYTES_OF_A_JOB);
        sources.iter().filter(copied).map(weight).sum::<u64>() <= BRIEF_COPY as u64
    }

    /// A share of the buffer that `term` is, or a copy on the host if it is a few bytes.
    #[inline]
    pub fn at_hand(term: Term, client: &Client) -> Option<Buffer> {
        match term.try_get_resource::<BufferResource>() {
            Some(resource) => resource.try_share(),
            None => {
                let bytes =
                    term.decode::<Binary>().ok().filter(|it| it.len() as u64 <= BYTES_OF_A_JOB)?;
                client.upload(&bytes).ok()
            }
        }
    }

    pub fn place(&self, client: &Client) -> Result<Buffer> {
        Ok(match self {
            Self::Bytes(bytes) => client.upload(bytes)?,
            Self::Buffer(buffer, _) => client.import(buffer)?,
        })
    }

    pub fn bytes(&self) -> u64 {
        match self {
            Self::Buffer(buffer, _) => buffer.bytes(),
            Self::Bytes(bytes) => bytes.len() as u64,
        }
    }
}
