//! Device addresses, which on the CPU are pointers.

use rexla_runtime::{Address, Error, Result};

pub(crate) fn pointer(address: Address) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

pub(crate) fn check_buffers(wanted: usize, buffers: &[Address]) -> Result<()> {
    match buffers.len() {
        given if given == wanted => Ok(()),
        given => Err(Error::Invalid(format!("a kernel of {wanted} buffers was given {given}"))),
    }
}
