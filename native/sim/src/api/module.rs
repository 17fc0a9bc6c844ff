//! Entry points for linking and loading modules and launching their kernels.

use std::ffi::{CStr, c_char};
use std::slice;

use super::{Out, c_string, current, driver, entry_points, list, write_text};
use crate::driver::context::Context;
use crate::driver::link::{Log, Logs};
use crate::driver::module::{compile, restore};
use crate::driver::{Handle, complain, cubin};
use crate::exec::grid::Launch;
use crate::ptx::flat::Layout;
use crate::ptx::{Checked, refuse};
use crate::status::{Outcome, Status, require};

/// The `CUjit_option`s that name a log's buffer. The next number is that buffer's size.
const INFO_LOG: u32 = 3;
const ERROR_LOG: u32 = 5;
const LAST_JIT_OPTION: u32 = 33;

/// The `CUjitInputType`s that can be linked.
const INPUT_CUBIN: u32 = 0;
const INPUT_PTX: u32 = 1;

/// The keys of `cuLaunchKernel`'s `extra` list.
const EXTRA_END: usize = 0;
const EXTRA_BUFFER: usize = 1;
const EXTRA_SIZE: usize = 2;

/// The logs that a list of options asks for.
///
/// # Safety
/// Both lists must be null or have `count` items.
unsafe fn logs(count: u32, options: *const u32, values: *mut usize) -> Outcome<Logs> {
    // SAFETY: the caller vouches for the lists.
    let (options, given) = unsafe { (list(options, count as _)?, list(values, count as _)?) };
    require(options.iter().all(|&option| option <= LAST_JIT_OPTION), Status::INVALID_VALUE)?;
    let find = |wanted| options.iter().position(|&option| option == wanted);
    let log = |option| {
        let (buffer, size) = (given[find(option)?], find(option + 1)?);
        let (capacity, length) = (given[size] as u32 as usize, values.wrapping_add(size) as usize);
        (buffer != 0 && capacity > 0).then_some(Log { buffer, capacity, length })
    };
    Ok(Logs { information: log(INFO_LOG), errors: log(ERROR_LOG) })
}

/// Puts a refusal in the error log, or on standard error if there is none.
///
/// # Safety
/// The logs' buffers and option values must still be valid.
unsafe fn logged<T>(result: Checked<T>, logs: Logs) -> Outcome<T> {
    let errors = result.as_ref().err().map(ToString::to_string).unwrap_or_default();
    for (log, text) in [(logs.information, ""), (logs.errors, &errors)] {
        if let Some(Log { buffer, capacity, length }) = log {
            // SAFETY: the buffer has `capacity` bytes, which is not 0, and the value is writable.
            unsafe { *(length as *mut usize) = write_text(buffer as *mut u8, capacity, text) };
        }
    }
    if result.is_err() && logs.errors.is_none() {
        complain(errors);
    }
    result.map_err(|refusal| refusal.status)
}

/// # Safety
/// As for [`logged`]. The image must be PTX that ends in a NUL, or a cubin. Like the real driver,
/// this reads as far as an intact header says, and so past the end of a truncated cubin.
unsafe fn load(image: *const c_char, logs: Logs) -> Outcome<Handle> {
    current(|_| Ok(()))?;
    let config = &driver()?.config;
    // SAFETY: a cubin's header has a NUL too, and the caller vouches for the rest.
    let compiled = unsafe {
        let text = c_string(image)?.to_bytes();
        let result = if text.starts_with(cubin::MAGIC) {
            let length = cubin::length(&*image.cast()).unwrap_or(cubin::HEADER);
            restore(list(image.cast(), length)?, config)
        } else {
            super::exit::expect_for_compiler();
            compile(text, config).map(|result| result.0)
        };
        logged(result, logs)?
    };
    current(|context| context.load(compiled))
}

/// A `CUDA_KERNEL_NODE_PARAMS`, which is also what `cuLaunchKernel` takes.
#[repr(C)]
pub struct KernelCall {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: u32,
    pub each: *const *const u8,
    pub extra: *const usize,
}

impl KernelCall {
    /// Copies the arguments.
    ///
    /// # Safety
    /// As for [`arguments`].
    pub unsafe fn capture(&self, context: &Context) -> Outcome<Launch> {
        let KernelCall { function, grid, block, dynamic_shared, each, extra } = *self;
        let program = context.program(function)?.clone();
        // SAFETY: the caller vouches for the lists.
        let parameters = unsafe { arguments(&program.layout, each, extra) }?;
        Ok(Launch { program, grid, block, dynamic_shared, parameters })
    }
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
        // SAFETY: the image is PTX or a cubin, and there are no logs.
        module.set(|| unsafe { load(image, Logs::default()) })
    }

    fn cuModuleLoadDataEx(
        module: Out<Handle>,
        image: *const c_char,
        count: u32,
        options: *const u32,
        values: *mut usize,
    ) {
        // SAFETY: the image is PTX or a cubin, both lists have `count` items, and the caller sized
        // the log buffers.
        module.set(|| unsafe { load(image, logs(count, options, values)?) })
    }

    // A library is here the one module that it has in the current context.
    #[since(12000)]
    fn cuLibraryLoadData(
        library: Out<Handle>,
        image: *const c_char,
        options: *const u32,
        values: *mut usize,
        count: u32,
        _library_options: *const u32,
        _library_values: *mut usize,
        library_count: u32,
    ) {
        require(library_count == 0, Status::NOT_SUPPORTED)?;
        // SAFETY: as for `cuModuleLoadDataEx`.
        library.set(|| unsafe { load(image, logs(count, options, values)?) })
    }

    #[since(12000)]
    fn cuLibraryGetModule(module: Out<Handle>, library: Handle) {
        module.set(|| current(|_| Ok(library)))
    }

    #[since(12000)]
    fn cuLibraryUnload(library: Handle) {
        current(|context| context.unload(library))
    }

    fn cuLinkCreate_v2(count: u32, options: *const u32, values: *mut usize, link: Out<Handle>) {
        // SAFETY: both lists have `count` items.
        let logs = unsafe { logs(count, options, values) }?;
        link.set(|| current(|context| Ok(context.create_link(logs))))
    }

    fn cuLinkAddData_v2(
        link: Handle,
        kind: u32,
        data: *const u8,
        size: usize,
        _name: *const c_char,
        count: u32,
        options: *const u32,
        values: *mut usize,
    ) {
        let of_link = current(|context| Ok(context.link(link)?.logs))?;
        // SAFETY: the data has `size` bytes, and both lists have `count` items.
        let (data, own) = unsafe { (list(data, size)?, logs(count, options, values)?) };
        let config = &driver()?.config;
        super::exit::expect_for_compiler();
        let cubin = match kind {
            INPUT_CUBIN => restore(data, config).map(|_| data.to_vec()),
            INPUT_PTX => match CStr::from_bytes_until_nul(data) {
                Ok(text) => compile(text.to_bytes(), config)
                    .map(|(_, ptx)| cubin::pack(&ptx, &config.profile)),
                Err(_) => refuse(1, "PTX must end in a NUL, which its size includes"),
            },
            _ => return Err(Status::INVALID_VALUE),
        };
        // SAFETY: a link state's options must stay valid until it is destroyed.
        let cubin = unsafe { logged(cubin, if own.errors.is_some() { own } else { of_link }) }?;
        current(|context| context.link(link)?.add(cubin))
    }

    fn cuLinkComplete(link: Handle, cubin: Out<*const u8>, size: Out<usize>) {
        current(|context| {
            let image = context.link(link)?.complete()?;
            size.set_if_wanted(image.len());
            cubin.set(|| Ok(image.as_ptr()))
        })
    }

    fn cuLinkDestroy(link: Handle) {
        current(|context| context.destroy_link(link))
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

    #[since(12040)]
    fn cuFuncGetParamInfo(function: Handle, index: usize, offset: Out<usize>, size: Out<usize>) {
        current(|context| {
            let parameters = &context.program(function)?.layout.parameters;
            let range = parameters.get(index).ok_or(Status::INVALID_VALUE)?;
            size.set_if_wanted(range.len());
            offset.set(|| Ok(range.start))
        })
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
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let call = KernelCall { function, grid, block, dynamic_shared, each, extra };
        // SAFETY: the caller passed the lists that `cuLaunchKernel` documents.
        current(|context| context.launch(function, unsafe { call.capture(context) }?, stream))
    }
}
