//! Routines as ordinary ops, for a device that has no code of its own for them.

use rexla_ir::Module;

use crate::Target;
use crate::rewrite::Result;

/// The module with those routines expanded, or `None` if it has none.
pub(crate) fn expand(_module: &Module, _target: &Target) -> Result<Option<Module>> {
    Ok(None)
}
