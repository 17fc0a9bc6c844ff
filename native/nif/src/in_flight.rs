//! The compilations that are under way, so that a caller can wait for one and still be killed.
//!
//! A compilation outlives its caller, since the next would only have to start it again. Each caller
//! that waits for it holds a dirty I/O scheduler, and requests that time out one after another would
//! soon hold all of those.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rexla_ir::Module;
use rexla_runtime::Client;
use rustler::Env;

use crate::caller;
use crate::failure::Result;

/// How often a caller that waits asks whether it is alive. Guessed.
const POLL_PERIOD: Duration = Duration::from_millis(20);

/// Each with the address of its client.
static MODULES: Mutex<Vec<(usize, Arc<Module>)>> = Mutex::new(Vec::new());
static ENDED: Condvar = Condvar::new();

pub struct InFlight(Arc<Module>);

impl InFlight {
    /// Waits until nobody else compiles the module for this client. Fails if the process dies first.
    pub fn begin(env: Env, client: &Client, module: &Arc<Module>) -> Result<Self> {
        let (entry, mut modules) =
            ((std::ptr::from_ref(client).addr(), module.clone()), MODULES.lock());
        while let Some((_, twin)) = modules.iter().find(|other| **other == entry).cloned() {
            // Comparing whole modules is slow, so that is not repeated.
            while modules.iter().any(|(_, other)| Arc::ptr_eq(other, &twin)) {
                if !env.pid().is_alive(env) {
                    return Err(caller::gone());
                }
                ENDED.wait_for(&mut modules, POLL_PERIOD);
            }
        }
        modules.push(entry);
        Ok(Self(module.clone()))
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        MODULES.lock().retain(|(_, module)| !Arc::ptr_eq(module, &self.0));
        ENDED.notify_all();
    }
}
