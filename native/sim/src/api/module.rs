//! Entry points for loading modules and launching their kernels.

use std::ffi::{CStr, c_char};
use std::slice;

use super::{Out, current, driver, entry_points, write_text};
use crate::driver::module::compile;
use crate::driver::{Handle, complain};
use crate::exec::grid::Launch;
use crate::ptx::flat::Layout;
use crate::status::{Outcome, Status, require};

/// The `CUjit_option`s that name a log's buffer. The next number is that buffer's size.
const INFO_LOG: u32 = 3;
const ERROR_LOG: u32 = 5;
const LAST_JIT_OPTION: u32 = 33;

/// The keys of `cuLaunchKernel`'s `extra` list.
const EXTRA_END: usize = 0;
const EXTRA_BUFFER: usize = 1;
const EXTRA_SIZE: usize = 2;

/// # Safety
/// `text` must be null or end in a NUL.
unsafe fn c_string<'a>(text: *const c_char) -> Outcome<&'a CStr> {
    require(!text.is_null(), Status::INVALID_VALUE)?;
    // SAFETY: it is not null, so it ends in a NUL.
    Ok(unsafe { CStr::from_ptr(text) })
}

/// Writes the log that `option` asks for, and its length. Returns false if none was asked for.
///
/// # Safety
/// A buffer among the options must be as long as its size option says.
unsafe fn write_log(options: &[u32], values: &mut [usize], option: u32, text: &str) -> bool {
    let find = |wanted| options.iter().position(|&option| option == wanted);
    let (Some(buffer), Some(size)) = (find(option), find(option + 1)) else { return false };
    let (buffer, capacity) = (values[buffer] as *mut u8, values[size] as u32 as usize);
    if buffer.is_null() || capacity == 0 {
        return false;
    }
    // SAFETY: the buffer has `capacity` bytes, which is not 0.
    values[size] = unsafe { write_text(buffer, capacity, text) };
    true
}

/// # Safety
/// As for [`write_log`].
unsafe fn load(image: &CStr, options: &[u32], values: &mut [usize]) -> Outcome<Handle> {
    require(options.iter().all(|&option| option <= LAST_JIT_OPTION), Status::INVALID_VALUE)?;
    current(|_| Ok(()))?;
    let compiled = compile(image.to_bytes(), &driver()?.config);
    let errors = compiled.as_ref().err().map(ToString::to_string).unwrap_or_default();
    // SAFETY: the caller vouches for the buffers.
    let logged = unsafe {
        write_log(options, values, INFO_LOG, "");
        write_log(options, values, ERROR_LOG, &errors)
    };
    if compiled.is_err() && !logged {
        complain(errors);
    }
    let compiled = compiled.map_err(|refusal| refusal.status)?;
    current(|context| context.load(compiled))
}

/// Packs a kernel's arguments, which come as one pointer for each or as a buffer in `extra`.
///
/// # Safety
/// Each list must be null or as `cuLaunchKernel` documents it.
unsafe fn arguments(
    layout: &Layout,
    each: *const *const u8,
    mut extra: *const usize,
) -> Outcome<Vec<u8>> {
    let mut packed = vec![0; layout.parameter_bytes()];
    require(each.is_null() || extra.is_null(), Status::INVALID_VALUE)?;
    if packed.is_empty() {
        return Ok(packed);
    }
    if !each.is_null() {
        for (index, range) in layout.parameters.iter().enumerate() {
            // SAFETY: the list has a pointer for each parameter.
            let argument = unsafe { *each.add(index) };
            require(!argument.is_null(), Status::INVALID_VALUE)?;
            // SAFETY: it points to a value of the parameter's size.
            packed[range.clone()]
                .copy_from_slice(unsafe { slice::from_raw_parts(argument, range.len()) });
        }
        return Ok(packed);
    }
    let (mut buffer, mut size) = (0, 0);
    // SAFETY: the list is keys and values up to its end mark, the size key's value points to a
    // size, and the buffer has that many bytes.
    unsafe {
        while !extra.is_null() && *extra != EXTRA_END {
            match (*extra, *extra.add(1)) {
                (EXTRA_BUFFER, value) => buffer = value,
                (EXTRA_SIZE, value @ 1..) => size = *(value as *const usize),
                _ => return Err(Status::INVALID_VALUE),
            }
            extra = extra.add(2);
        }
        require(buffer != 0 && size >= packed.len(), Status::INVALID_VALUE)?;
        require(size == packed.len(), Status::LAUNCH_OUT_OF_RESOURCES)?;
        packed.copy_from_slice(slice::from_raw_parts(buffer as *const u8, size));
    }
    Ok(packed)
}

entry_points! {
    fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) {
        // SAFETY: a PTX image ends in a NUL, and there are no options.
        module.set(|| unsafe { load(c_string(image)?, &[], &mut []) })
    }

    fn cuModuleLoadDataEx(
        module: Out<Handle>,
        image: *const c_char,
        count: u32,
        options: *const u32,
        values: *mut usize,
    ) {
        require(count == 0 || !(options.is_null() || values.is_null()), Status::INVALID_VALUE)?;
        // SAFETY: a PTX image ends in a NUL, both lists have `count` items, and the caller sized
        // the log buffers.
        module.set(|| unsafe {
            match count as usize {
                0 => load(c_string(image)?, &[], &mut []),
                count => {
                    let options = slice::from_raw_parts(options, count);
                    load(c_string(image)?, options, slice::from_raw_parts_mut(values, count))
                }
            }
        })
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        // SAFETY: the name ends in a NUL.
        let name = unsafe { c_string(name) }?.to_string_lossy();
        function.set(|| current(|context| context.function(module, &name)))
    }

    fn cuModuleUnload(module: Handle) {
        current(|context| context.unload(module))
    }

    fn cuFuncGetAttribute(value: Out<i32>, attribute: i32, function: Handle) {
        value.set(|| current(|context| context.function_attribute(function, attribute)))
    }

    fn cuFuncSetAttribute(function: Handle, attribute: i32, value: i32) {
        current(|context| context.set_function_attribute(function, attribute, value))
    }

    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        dynamic_shared: u32,
        stream: Handle,
        each: *const *const u8,
        extra: *const usize,
    ) {
        current(|context| {
            let program = context.program(function)?.clone();
            // SAFETY: the caller passed the lists that `cuLaunchKernel` documents.
            let parameters = unsafe { arguments(&program.layout, each, extra) }?;
            let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
            let launch = Launch { program, grid, block, dynamic_shared, parameters };
            context.launch(function, launch, stream)
        })
    }
}
