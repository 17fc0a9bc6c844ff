//! Elements as a device holds them, where Elixir cannot write that by itself.
//!
//! Integers of 2 and 4 bits are packed outside, high bits first; a device gives each a byte. NIFs see
//! only whole bytes, so Elixir fills the last one with zeros and cuts it off again.

use rexla_ir::Literal;
use rustler::{Binary, Env, NewBinary, Term};

use crate::failure::{Result, invalid};
use crate::reply::reply;
use crate::{memory, terms};

/// The bytes of one real element, rounded as a device would.
#[rustler::nif]
fn scalar<'a>(env: Env<'a>, dtype: Term<'a>, number: Term<'a>) -> Term<'a> {
    reply(env, || {
        let literal = Literal::new(terms::dtype(dtype)?, terms::number(number)?);
        Ok(Term::from(NewBinary::from_slice(env, &literal.to_bytes())))
    })
}

fn per_byte(bits: usize) -> Result<usize> {
    match bits {
        2 | 4 => Ok(8 / bits),
        _ => Err(invalid(format!("elements of {bits} bits are not packed"))),
    }
}

/// The first `count` elements, a byte each.
#[rustler::nif(schedule = "DirtyCpu")]
fn unpack<'a>(env: Env<'a>, packed: Term<'a>, bits: Term<'a>, count: Term<'a>) -> Term<'a> {
    reply(env, || {
        let packed: Binary = terms::decode(packed, "a binary")?;
        let (bits, count) = (terms::size(bits)?, terms::size(count)?);
        let per_byte = per_byte(bits)?;
        if count.div_ceil(per_byte) > packed.len() {
            return Err(invalid(format!("{} bytes do not hold {count} elements", packed.len())));
        }
        let mut bytes = memory::binary(count)?;
        for (elements, byte) in bytes.chunks_mut(per_byte).zip(packed.iter()) {
            for (at, element) in elements.iter_mut().enumerate() {
                *element = byte << (at * bits) >> (8 - bits);
            }
        }
        Ok(bytes.release(env))
    })
}

#[rustler::nif(schedule = "DirtyCpu")]
fn pack<'a>(env: Env<'a>, bytes: Term<'a>, bits: Term<'a>) -> Term<'a> {
    reply(env, || {
        let (bytes, bits): (Binary, _) = (terms::decode(bytes, "a binary")?, terms::size(bits)?);
        let per_byte = per_byte(bits)?;
        let mut packed = memory::binary(bytes.len().div_ceil(per_byte))?;
        for (byte, elements) in packed.iter_mut().zip(bytes.chunks(per_byte)) {
            let placed = |(at, element): (usize, &u8)| element << (8 - bits) >> (at * bits);
            *byte = elements.iter().enumerate().map(placed).sum();
        }
        Ok(packed.release(env))
    })
}
