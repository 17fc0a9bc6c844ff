//! Runs a C function of the user's shared library.
//!
//! The system's loader knows a library by its path, and a mapped file that is overwritten crashes the
//! process. So each content is loaded once, from a file of its own. None is ever unloaded, since it may
//! have started threads or left destructors.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::sync::Arc;

use libloading::Library;
use parking_lot::Mutex;
use rexla_ir::custom::{Custom, Format, Parameter};
use rexla_runtime::{Address, Error, Program, Result};
use smallvec::SmallVec;

use crate::address::pointer;

/// The calling convention, which `docs/custom-kernels.md` promises to keep.
type Function = unsafe extern "C" fn(*const *mut c_void, usize, *mut c_char) -> c_int;

/// The room for a failure's message, which is part of the convention.
const MESSAGE_BYTES: usize = 1024;

static LOADED: Mutex<Vec<(Vec<u8>, &'static Library)>> = Mutex::new(Vec::new());

struct HostFunction {
    custom: Arc<Custom>,
    function: Function,
    /// For each parameter, its value in words that are aligned for any C type.
    values: Vec<Vec<u128>>,
}

pub(crate) fn load(custom: &Arc<Custom>) -> Result<Box<dyn Program>> {
    let refuse = |why: String| Error::Invalid(format!("the custom call {} {why}", custom.entry));
    if custom.format != Format::Library {
        return Err(refuse(format!("is {}, and the host needs a library", custom.format.name())));
    }
    let library =
        open(&custom.code).map_err(|why| refuse(format!("cannot load its library: {why}")))?;
    // SAFETY: the user vouches for the function's type, and the library stays loaded.
    let symbol = unsafe { library.get::<Function>(custom.entry.as_bytes()) };
    let function = *symbol.map_err(|_| {
        refuse("is not a symbol that its library exports. In C++ it needs extern \"C\"".into())
    })?;
    let aligned = |parameter: &Parameter| match parameter {
        Parameter::Buffer(_) => Vec::new(),
        Parameter::Value(bytes) => bytemuck::pod_collect_to_vec(bytes),
    };
    let values = custom.parameters.iter().map(aligned).collect();
    Ok(Box::new(HostFunction { custom: custom.clone(), function, values }))
}

fn open(image: &[u8]) -> std::result::Result<&'static Library, String> {
    let mut loaded = LOADED.lock();
    if let Some((_, library)) = loaded.iter().find(|(known, _)| known == image) {
        return Ok(library);
    }
    let unique = RandomState::new().hash_one(loaded.len());
    let name = format!("rexla-{unique:016x}.{}", std::env::consts::DLL_EXTENSION);
    let path = std::env::temp_dir().join(name);
    let unwritten = |error| format!("its copy {} cannot be written: {error}", path.display());
    let written = File::create_new(&path).map_err(unwritten)?.write_all(image).map_err(unwritten);
    let unnamed =
        |error: libloading::Error| error.to_string().replace(&format!("{}: ", path.display()), "");
    // SAFETY: the user vouches for what the library does as it loads.
    let library = written.and_then(|()| unsafe { resolved(&path) }.map_err(unnamed));
    // Windows keeps a file that is loaded.
    let _ = fs::remove_file(&path);
    let library = &*Box::leak(Box::new(library?));
    loaded.push((image.into(), library));
    Ok(library)
}

/// Loads a library with all that it imports, since a symbol that is missed later ends the process.
///
/// # Safety
/// As for [`Library::new`].
unsafe fn resolved(path: &std::path::Path) -> std::result::Result<Library, libloading::Error> {
    #[cfg(unix)]
    use libloading::os::unix;
    // SAFETY: the caller's promise.
    unsafe {
        cfg_select! {
            unix => unix::Library::open(Some(path), unix::RTLD_NOW | unix::RTLD_LOCAL).map(Library::from),
            _ => Library::new(path),
        }
    }
}

impl Program for HostFunction {
    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        let custom = &*self.custom;
        let address = |(parameter, value): (&Parameter, &Vec<u128>)| match *parameter {
            Parameter::Buffer(at) => pointer(buffers[at] + custom.offset(at)).cast(),
            Parameter::Value(_) => value.as_ptr().cast_mut().cast(),
        };
        let parameters: SmallVec<[*mut c_void; 16]> =
            custom.parameters.iter().zip(&self.values).map(address).collect();
        // The last byte is not the function's, so the text always ends.
        let mut message = [0u8; MESSAGE_BYTES + 1];
        // SAFETY: the caller vouches for the buffers, and the user for what the function does with them.
        let status = unsafe {
            (self.function)(parameters.as_ptr(), parameters.len(), message.as_mut_ptr().cast())
        };
        if status == 0 {
            return Ok(());
        }
        let message = CStr::from_bytes_until_nul(&message).unwrap_or_default().to_string_lossy();
        let colon = if message.is_empty() { "" } else { ": " };
        let entry = &custom.entry;
        Err(Error::Device(format!("the custom call {entry} returned {status}{colon}{message}")))
    }
}
