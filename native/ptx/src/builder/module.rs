//! Puts a finished function in a module, whose header asks for only what the function uses.

use super::value::Class;
use super::{Builder, Grid};
use crate::gpu::Isa;
use crate::{Argument, Error, Launch, watchdog};

const MAX_PARAMETERS: usize = 4096 / 8;

/// The most shared memory that a module can declare, and that every card has.
const STATIC_SHARED_BYTES: i64 = 48 << 10;

impl Builder {
    /// The most shared memory that a block may use.
    pub fn shared_limit(&self) -> i64 {
        if self.options.portable { STATIC_SHARED_BYTES } else { self.gpu.shared_bytes.into() }
    }

    pub fn finish(self, entry: String, grid: Grid) -> Result<Launch, Error> {
        let (needed, limit) = (self.state.borrow().shared_bytes, self.shared_limit());
        if needed > limit {
            return Err(Error(format!(
                "a kernel needs {needed} bytes of shared memory; the card has {limit}"
            )));
        }
        let state = self.state.into_inner();
        let count = state.arguments.len();
        if count > MAX_PARAMETERS {
            return Err(Error(format!(
                "a kernel has {count} parameters; CUDA allows {MAX_PARAMETERS}"
            )));
        }
        let Isa { version, target } = state.isa;
        let is_hopper = state.isa == Isa::HOPPER;
        let parameters = state.arguments.iter().zip(0..).map(|(argument, at)| match argument {
            Argument::TensorMap(_) => format!("\n\t.param .align 64 .b8 p{at}[128]"),
            _ => format!("\n\t.param .u64 p{at}"),
        });
        // Hopper swizzles by address, in periods of 1,024 bytes.
        let is_dynamic = is_hopper || state.shared_bytes > STATIC_SHARED_BYTES;
        // The size is in the PTX, since it is set once for all the launches of a module.
        let dynamic = match state.shared_bytes {
            size if is_dynamic => format!(".extern .shared .align 1024 .b8 scratch[]; // {size}\n"),
            _ => String::new(),
        };
        let mut lines = vec![
            format!(".version {}.{}", version.0, version.1),
            format!(".target sm_{}{}{}", target.0, target.1, if is_hopper { "a" } else { "" }),
            format!(".address_size 64\n{dynamic}"),
            format!(".visible .entry {entry}({}\n)", parameters.collect::<Vec<_>>().join(",")),
            // Caps the registers, so that a launch never fails for want of them.
            format!(".maxntid {}, 1, 1", grid.threads),
        ];
        lines.extend(state.resident_blocks.map(|blocks| format!(".minnctapersm {blocks}")));
        lines.push("{".into());
        for (class, count) in Class::ALL.into_iter().zip(state.registers) {
            if count > 0 {
                lines.push(format!("\t.reg .{} {}<{count}>;", class.name(), class.prefix()));
            }
        }
        if state.shared_bytes > 0 && !is_dynamic {
            lines.push(format!("\t.shared .align 16 .b8 scratch[{}];", state.shared_bytes));
        }
        lines.push(format!("\n{}\tret;\n}}\n", state.scopes[0].code));
        let (blocks, threads) = (grid.blocks as u64, grid.threads as u32);
        let (text, arguments) = (lines.join("\n").into(), state.arguments);
        let shared_bytes = if is_dynamic { state.shared_bytes as u32 } else { 0 };
        let each = |(launches, _)| watchdog::blocks_each(blocks, launches, &self.gpu);
        let (max_blocks, registers) =
            (state.launch_split.map_or(blocks, each), state.starting_registers);
        Ok(Launch {
            text,
            entry,
            blocks,
            max_blocks,
            threads,
            registers,
            shared_bytes,
            arguments,
            tile_multiplications: 0,
        })
    }
}
