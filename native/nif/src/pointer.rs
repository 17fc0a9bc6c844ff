//! Buffers to and from addresses and IPC handles. Each call may wait for a device.

use rustler::{Binary, Encoder, Env, NewBinary, Term};

use crate::buffer_resource::BufferResource;
use crate::client::client;
use crate::reply::reply;
use crate::terms;

/// The address, or given permissions an IPC handle.
#[rustler::nif(schedule = "DirtyIo")]
fn buffer_to_pointer<'a>(env: Env<'a>, buffer: Term<'a>, permissions: Term<'a>) -> Term<'a> {
    reply(env, || {
        let buffer = BufferResource::decode(buffer)?.share()?;
        let Some(permissions) = terms::optional(permissions) else {
            return Ok(buffer.pointer()?.encode(env));
        };
        let handle = buffer.export(terms::decode(permissions, "permissions")?)?;
        Ok(NewBinary::from_slice(env, &handle).into())
    })
}

#[rustler::nif(schedule = "DirtyIo")]
#[allow(unsafe_code, reason = "only the caller can vouch for an address")]
fn buffer_from_pointer<'a>(env: Env<'a>, to: Term<'a>, place: Term<'a>, ty: Term<'a>) -> Term<'a> {
    reply(env, || {
        let (client, bytes) = (client(to)?, terms::tensor_type(ty)?.bytes());
        let buffer = if place.is_binary() {
            client.0.open(&terms::decode::<Binary>(place, "whole bytes")?, bytes)
        } else {
            // SAFETY: `Nx.from_pointer/5` passes this contract on to its caller.
            unsafe { client.0.borrow(terms::decode(place, "an address or a handle")?, bytes) }
        };
        Ok(BufferResource::wrap(buffer?))
    })
}
