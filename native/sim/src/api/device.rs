//! Entry points for initialisation, error texts, devices and contexts.

use std::cell::RefCell;
use std::ffi::c_char;

use super::{CURRENT, DRIVER, Out, config, current, driver, entry_points};
use crate::config::Config;
use crate::driver::cubin::hash;
use crate::driver::{Driver, Handle};
use crate::status::{Outcome, Status, describe, require};

const LIMIT_STACK_SIZE: u32 = 0;

thread_local! {
    /// The contexts under the current one.
    static PUSHED: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// The settings, if `ordinal` is a card.
fn card(ordinal: i32) -> Outcome<&'static Config> {
    let driver = driver()?;
    driver.check_device(ordinal).map(|()| &driver.config)
}

/// An unknown code gives a null text as well as an error.
fn error_text(out: Out<*const c_char>, text: Option<&'static std::ffi::CStr>) -> Outcome {
    out.set(|| Ok(text.map_or(std::ptr::null(), |text| text.as_ptr())))?;
    require(text.is_some(), Status::INVALID_VALUE)
}

/// # Safety
/// `buffer` must be null or writable for `capacity` bytes.
unsafe fn answer(buffer: *mut u8, capacity: i32, text: &str) -> Outcome {
    require(!buffer.is_null() && capacity > 0, Status::INVALID_VALUE)?;
    // SAFETY: it is not null, so it has `capacity` bytes.
    unsafe { super::write_text(buffer, capacity as usize, text) };
    Ok(())
}

entry_points! {
    fn cuInit(flags: u32) {
        require(flags == 0, Status::INVALID_VALUE)?;
        super::exit::expect_for_driver();
        DRIVER.get_or_init(|| Driver::new(config()?.clone())).as_ref().map(drop).map_err(|status| *status)
    }

    fn cuDriverGetVersion(version: Out<u32>) {
        version.set(|| Ok(config()?.profile.cuda))
    }

    fn cuGetErrorName(code: u32, name: Out<*const c_char>) {
        error_text(name, describe(code).map(|texts| texts.0))
    }

    fn cuGetErrorString(code: u32, description: Out<*const c_char>) {
        error_text(description, describe(code).map(|texts| texts.1))
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        count.set(|| Ok(driver()?.config.devices as i32))
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        device.set(|| card(ordinal).map(|_| ordinal))
    }

    fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) {
        // SAFETY: the caller's buffer has `capacity` bytes.
        unsafe { answer(name, capacity, card(device)?.profile.card) }
    }

    fn cuDeviceGetPCIBusId(id: *mut u8, capacity: i32, device: i32) {
        card(device)?;
        // SAFETY: the caller's buffer has `capacity` bytes.
        unsafe { answer(id, capacity, &format!("0000:{:02X}:00.0", device + 1)) }
    }

    fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) {
        let name = hash(card(device)?.profile.name.as_bytes());
        uuid.set(|| Ok((u128::from(name) << 64 | device as u128).to_be_bytes()))
    }

    fn cuDeviceGetAttribute(value: Out<u32>, attribute: i32, device: i32) {
        let config = card(device)?;
        value.set(|| config.attribute(attribute, device as u32).ok_or(Status::INVALID_VALUE))
    }

    fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) {
        bytes.set(|| Ok(card(device)?.memory))
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) {
        context.set(|| driver()?.retain(device))
    }

    fn cuDevicePrimaryCtxRelease(device: i32) {
        driver()?.release(device)
    }

    #[since(11000)]
    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        driver()?.release(device)
    }

    fn cuCtxSetCurrent(context: Handle) {
        let driver = driver()?;
        if context != 0 {
            driver.ordinal(context)?;
        }
        CURRENT.set(context);
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: Handle) {
        driver()?.ordinal(context)?;
        PUSHED.with_borrow_mut(|pushed| pushed.push(CURRENT.replace(context)));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: Out<Handle>) {
        driver()?.ordinal(CURRENT.get())?;
        context.set_if_wanted(CURRENT.replace(PUSHED.with_borrow_mut(Vec::pop).unwrap_or(0)));
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        context.set(|| driver().map(|_| CURRENT.get()))
    }

    fn cuCtxGetDevice(device: Out<i32>) {
        device.set(|| Ok(driver()?.ordinal(CURRENT.get())? as i32))
    }

    fn cuCtxGetLimit(value: Out<u64>, limit: u32) {
        require(limit == LIMIT_STACK_SIZE, Status::NOT_SUPPORTED)?;
        value.set(|| current(|context| Ok(context.stack_bytes())))
    }

    fn cuCtxSetLimit(limit: u32, value: u64) {
        require(limit == LIMIT_STACK_SIZE, Status::NOT_SUPPORTED)?;
        current(|context| context.set_stack(value))
    }

    fn cuCtxSynchronize() {
        current(|context| context.synchronise())
    }
}
