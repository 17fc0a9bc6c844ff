//! The NIFs that make, read and deallocate buffers.

use rexla_runtime::Buffer;
use rustler::{Encoder, Env, NewBinary, Resource, ResourceArc, Term};

use crate::buffer_resource::{BufferResource, Fate};
use crate::client::client;
use crate::failure::{Failure, Result, invalid};
use crate::reply::reply;
use crate::source::{BRIEF_COPY, Source};
use crate::{atoms, memory, terms};

/// The VM keeps a binary of up to this many bytes on the process's heap, which costs less than a view.
const SMALL_READ: usize = 64;

/// The share behind a binary that points into host memory.
struct ViewResource(Buffer);

#[rustler::resource_impl]
impl Resource for ViewResource {}

#[rustler::nif]
fn buffer_place<'a>(env: Env<'a>, to: Term<'a>, source: Term<'a>, ty: Term<'a>) -> Term<'a> {
    reply(env, || {
        let (client, source) = (client(to)?, checked(source, ty)?);
        if !Source::are_brief(std::slice::from_ref(&source), &client.0) {
            let queued = source.enqueue(&client.0).map(|it| BufferResource::wrap(it).encode(env));
            return Ok(queued.unwrap_or_else(|| atoms::dirty_io().encode(env)));
        }
        Ok(BufferResource::wrap(source.place(&client.0)?).encode(env))
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn buffer_place_dirty<'a>(env: Env<'a>, to: Term<'a>, source: Term<'a>, ty: Term<'a>) -> Term<'a> {
    reply(env, || checked(source, ty)?.place(&client(to)?.0).map(BufferResource::wrap))
}

fn checked<'a>(source: Term<'a>, ty: Term) -> Result<Source<'a>> {
    let ty = terms::tensor_type(ty)?;
    let source = Source::new(source)?;
    if source.bytes() != ty.bytes() {
        return Err(invalid(format!("a {ty} has {} bytes, not {}", ty.bytes(), source.bytes())));
    }
    Ok(source)
}

/// The first `bytes` of a host buffer. A view keeps the whole buffer alive, so a read that leaves out
/// more than an eighth of it is a copy. So is a read of foreign memory, which may have nothing
/// readable before it.
#[rustler::nif]
fn buffer_read<'a>(env: Env<'a>, buffer: Term<'a>, bytes: Term<'a>) -> Term<'a> {
    reply(env, || {
        let (buffer, bytes) = (BufferResource::decode(buffer)?.share()?, terms::size(bytes)?);
        let Some(all) = buffer.host_bytes() else { return Ok(atoms::dirty_io().encode(env)) };
        let part = all.get(..bytes).ok_or_else(|| past_the_end(&buffer, bytes))?;
        if bytes <= SMALL_READ || all.len() - bytes > all.len() / 8 || buffer.is_foreign() {
            return Ok(match bytes <= BRIEF_COPY {
                true => NewBinary::from_slice(env, part).into(),
                false => atoms::dirty_io().encode(env),
            });
        }
        let view = ResourceArc::new(ViewResource(buffer));
        Ok(view.make_binary(env, |view| &view.0.host_bytes().unwrap_or_default()[..bytes]).into())
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn buffer_read_dirty<'a>(env: Env<'a>, buffer: Term<'a>, bytes: Term<'a>) -> Term<'a> {
    reply(env, || {
        let (buffer, bytes) = (BufferResource::decode(buffer)?.share()?, terms::size(bytes)?);
        if bytes as u64 > buffer.bytes() {
            return Err(past_the_end(&buffer, bytes));
        }
        let mut binary = memory::binary(bytes)?;
        buffer.read(0, &mut binary)?;
        Ok(binary.release(env))
    })
}

fn past_the_end(buffer: &Buffer, bytes: usize) -> Failure {
    invalid(format!("cannot read {bytes} bytes of {}", buffer.bytes()))
}

/// `nil` for a buffer that still has its bytes.
#[rustler::nif]
fn buffer_fate<'a>(env: Env<'a>, buffer: Term<'a>) -> Term<'a> {
    reply(env, || Ok(BufferResource::decode(buffer)?.fate()))
}

#[rustler::nif]
fn buffer_deallocate<'a>(env: Env<'a>, buffer: Term<'a>) -> Term<'a> {
    reply(env, || {
        let held = BufferResource::decode(buffer)?.give_up(Fate::Deallocated);
        Ok(if held { atoms::ok() } else { atoms::already_deallocated() })
    })
}
