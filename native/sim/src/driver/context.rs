//! What a context owns, and the calls on its modules and functions.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::thread::ThreadId;

use super::event::Event;
use super::footprint::{self, Footprint};
use super::graph::{Executable, Graph};
use super::link::Link;
use super::module::Compiled;
use super::sharing::Import;
use super::stream::{NULL_STREAM, Stream};
use super::work::Work;
use super::{Handle, Sticky, new_handle};
use crate::config::Config;
use crate::exec::grid::Launch;
use crate::exec::program::Program;
use crate::heap::{Heap, Origin};
use crate::monitor::Census;
use crate::profile::{DEFAULT_SHARED, MAX_BLOCK, MAX_GRID, MAX_THREADS};
use crate::status::{Outcome, Status, require};

const MAX_DYNAMIC_SHARED: i32 = 8;
const SHARED_CARVEOUT: i32 = 9;

pub struct Context {
    pub(super) config: Config,
    pub(super) sticky: Arc<Sticky>,
    pub(super) heap: Heap,
    pub(super) streams: BTreeMap<Handle, Stream>,
    pub(super) events: HashMap<Handle, Event>,
    pub(super) links: HashMap<Handle, Link>,
    pub(super) graphs: HashMap<Handle, Graph>,
    pub(super) executables: HashMap<Handle, Executable>,
    pub(super) imports: Vec<Import>,
    pub(super) footprint: Footprint,
    /// The contexts whose memory this one has been given access to.
    pub peers: HashSet<Handle>,
    /// The threads that wait in a copy to pageable memory.
    pub(super) pageable_readers: HashSet<ThreadId>,
    /// Nanoseconds of pretended work so far.
    pub(super) clock: u64,
    modules: HashMap<Handle, Module>,
    functions: HashMap<Handle, Function>,
}

struct Module {
    functions: HashMap<String, Handle>,
    variables: Vec<u64>,
    code_bytes: u64,
}

struct Function {
    program: Arc<Program>,
    max_dynamic_shared: u32,
    constant_bytes: u64,
    carveout: i32,
}

impl Context {
    pub(super) fn new(config: &Config, sticky: &Arc<Sticky>) -> Context {
        Context {
            config: config.clone(),
            sticky: sticky.clone(),
            heap: Heap::default(),
            streams: BTreeMap::from([(NULL_STREAM, Stream::new(true))]),
            events: HashMap::new(),
            links: HashMap::new(),
            graphs: HashMap::new(),
            executables: HashMap::new(),
            imports: Vec::new(),
            footprint: Footprint::default(),
            peers: HashSet::new(),
            pageable_readers: HashSet::new(),
            clock: 0,
            modules: HashMap::new(),
            functions: HashMap::new(),
        }
    }

    pub(super) fn census(&self, retained: bool) -> Census {
        let [[allocations, bytes], [pinned, pinned_bytes]] =
            [Origin::Device, Origin::Pinned].map(|origin| self.heap.tally(origin));
        [
            retained.into(),
            allocations,
            bytes,
            pinned,
            pinned_bytes,
            self.modules.len() as u64,
            self.links.len() as u64,
            self.created_streams() as u64,
            self.events.len() as u64,
            self.graphs.len() as u64,
            self.executables.len() as u64,
            self.imports.len() as u64,
            self.driver_bytes(),
        ]
    }

    pub fn load(&mut self, compiled: Compiled) -> Outcome<Handle> {
        let bytes: u64 = compiled.variables.iter().map(|variable| variable.size).sum();
        let code_bytes = footprint::of_code(&compiled.kernels);
        self.require_room(bytes + code_bytes)?;
        self.footprint.bytes += code_bytes;
        let variables =
            compiled.variables.into_iter().map(|variable| self.heap.insert(variable)).collect();
        let mut functions = HashMap::new();
        for program in compiled.kernels {
            let handle = new_handle();
            functions.insert(program.name.clone(), handle);
            let max_dynamic_shared = DEFAULT_SHARED - program.layout.shared_bytes as u32;
            let constant_bytes = compiled.constant_bytes;
            self.functions.insert(
                handle,
                Function {
                    program: Arc::new(program),
                    max_dynamic_shared,
                    constant_bytes,
                    carveout: -1,
                },
            );
        }
        let handle = new_handle();
        self.modules.insert(handle, Module { functions, variables, code_bytes });
        Ok(handle)
    }

    pub fn unload(&mut self, module: Handle) -> Outcome {
        require(self.modules.contains_key(&module), Status::INVALID_HANDLE)?;
        self.synchronise()?;
        let module = self.modules.remove(&module).expect("the handle was checked");
        self.footprint.bytes -= module.code_bytes;
        module.functions.values().for_each(|function| drop(self.functions.remove(function)));
        module.variables.iter().for_each(|&address| self.heap.remove(address));
        Ok(())
    }

    pub fn function(&self, module: Handle, name: &str) -> Outcome<Handle> {
        let module = self.modules.get(&module).ok_or(Status::INVALID_HANDLE)?;
        module.functions.get(name).copied().ok_or(Status::NOT_FOUND)
    }

    pub fn program(&self, function: Handle) -> Outcome<&Arc<Program>> {
        self.functions
            .get(&function)
            .map(|function| &function.program)
            .ok_or(Status::INVALID_HANDLE)
    }

    /// A `CUfunction_attribute`.
    pub fn function_attribute(&self, function: Handle, attribute: i32) -> Outcome<i32> {
        let function = self.functions.get(&function).ok_or(Status::INVALID_HANDLE)?;
        let program = &function.program;
        Ok(match attribute {
            0 => max_threads(program) as i32,
            1 => program.layout.shared_bytes as i32,
            2 => function.constant_bytes as i32,
            3 => self.local_bytes(program) as i32,
            4 => reported_registers(program) as i32,
            5 => program.isa.sm as i32,
            6 => self.config.profile.sm as i32,
            // The cache mode.
            7 => 0,
            MAX_DYNAMIC_SHARED => function.max_dynamic_shared as i32,
            SHARED_CARVEOUT => function.carveout,
            _ => return Err(Status::INVALID_VALUE),
        })
    }

    pub fn set_function_attribute(
        &mut self,
        function: Handle,
        attribute: i32,
        value: i32,
    ) -> Outcome {
        let function = self.functions.get_mut(&function).ok_or(Status::INVALID_HANDLE)?;
        let room =
            self.config.profile.max_shared() as i32 - function.program.layout.shared_bytes as i32;
        match attribute {
            MAX_DYNAMIC_SHARED if (0..=room).contains(&value) => {
                function.max_dynamic_shared = value as u32
            }
            SHARED_CARVEOUT if (-1..=100).contains(&value) => function.carveout = value,
            _ => return Err(Status::INVALID_VALUE),
        }
        Ok(())
    }

    /// Whether a launch of `function`, whose program it holds, is within the limits.
    pub(super) fn check_launch(&self, function: Handle, launch: &Launch) -> Outcome {
        let function = self.functions.get(&function).ok_or(Status::INVALID_HANDLE)?;
        let within = |extents: [u32; 3], limits: [u32; 3]| {
            (0..3).all(|axis| (1..=limits[axis]).contains(&extents[axis]))
        };
        let legal = within(launch.grid, MAX_GRID)
            && within(launch.block, MAX_BLOCK)
            && launch.threads() <= max_threads(&launch.program) as usize
            && launch.program.bounds.block.is_none_or(|block| block == launch.block)
            && launch.dynamic_shared <= function.max_dynamic_shared
            && launch.parameters.len() == launch.program.layout.parameter_bytes();
        require(legal, Status::INVALID_VALUE)?;
        match &self.config.monitor.lock().rules.refused_launch {
            Some((word, status)) if launch.program.text.contains(word) => Err(*status),
            _ => Ok(()),
        }
    }

    pub fn launch(&mut self, function: Handle, launch: Launch, stream: Handle) -> Outcome {
        self.check_launch(function, &launch)?;
        self.grow_stack(self.local_bytes(&launch.program))?;
        self.enqueue(stream, Work::Launch(launch))?;
        self.config.monitor.lock().totals.launches += 1;
        Ok(())
    }
}

/// `ptxas` gives a kernel that uses `setmaxnreg` all that its bounds allow. What any other needs,
/// only a real assembler knows.
fn reported_registers(program: &Program) -> u32 {
    let trades = program.instructions.iter().any(|(_, opcode)| opcode.starts_with("setmaxnreg"));
    match program.registers() {
        Some(count) if trades || program.granted_registers.is_some() => count.min(255),
        bound => bound.unwrap_or(32).min(32),
    }
}

fn max_threads(program: &Program) -> u32 {
    program.bounds.threads().unwrap_or(MAX_THREADS).min(MAX_THREADS)
}
