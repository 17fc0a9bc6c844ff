//! Limits on programs, far above real models. Input past them is refused when it is built.

/// Nodes in a module, counting a graph once for each place that uses it.
pub const MAX_NODES: usize = 1 << 22;

/// Depth of `while` and `cond` inside each other. Passes may recurse over this nesting only.
pub const MAX_NESTING: usize = 64;

/// Axes of a tensor.
pub const MAX_RANK: usize = 256;

/// Elements of a tensor, and the size of any stride or padding. It leaves index arithmetic room
/// inside an `i64`.
pub const MAX_ELEMENTS: i64 = 1 << 48;
