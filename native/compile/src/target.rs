//! What the compiler needs to know of a device.

/// Budgets and thresholds. One fusion pass serves every device; only these differ. The values of
/// [`Target::CPU`] and [`Target::GPU`] are guessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// The most buffers that one kernel reads.
    pub max_inputs: usize,
    /// The most ops in one kernel, which may have about twice as many views. At 1 no two are fused.
    pub max_nodes: usize,
    /// In a kernel of up to this many points, recomputing a broadcast value is cheaper than
    /// launching a kernel of its own for it.
    pub small_kernel: i64,
    /// A reduction to fewer results than this cannot fill the device by rows alone.
    pub parallel_rows: i64,
    /// Such a reduction is done in two stages if its rows are longer than this.
    pub max_serial_row: i64,
    /// Up to this many results that lie side by side are one thread's work, and count as one row.
    pub results_in_step: i64,
    /// Whether the device runs every routine itself. If not, the Fourier transform and the direct
    /// methods of linear algebra are expanded into ordinary ops.
    pub has_routines: bool,
    /// Whether the device has a schedule for `Attention` kernels.
    pub has_attention: bool,
    /// Independent flat maps of up to this many points share a launch, as a `Bundle` kernel.
    pub bundled_map: i64,
    /// A counted elementwise loop runs inside `Loop` kernels of about this much work, between which
    /// a run can be stopped. At 0 the device has no such kernel.
    pub loop_work: u64,
    /// Whether the host computes the scalars that decide loops and branches, where it can. That pays
    /// if reading one waits for the device.
    pub has_host_scalars: bool,
    /// A branch whose flag would have to be read computes both sides and selects, if that takes fewer
    /// cheap ops than this.
    pub select_work: u64,
}

impl Target {
    /// These do not depend on the number of cores, so that results do not either.
    pub const CPU: Self = Self {
        max_inputs: 90,
        max_nodes: 256,
        small_kernel: 1 << 12,
        parallel_rows: 16,
        max_serial_row: 1 << 18,
        results_in_step: 16,
        has_routines: true,
        has_attention: true,
        bundled_map: 0,
        loop_work: 1 << 26,
        has_host_scalars: false,
        select_work: 0,
    };

    pub const GPU: Self = Self {
        max_inputs: 90,
        max_nodes: 256,
        small_kernel: 1 << 16,
        parallel_rows: 256,
        max_serial_row: 1 << 16,
        results_in_step: 1,
        has_routines: false,
        has_attention: true,
        bundled_map: 1 << 20,
        loop_work: 0,
        has_host_scalars: true,
        // A guess: a few microseconds on a small card, which is less than a wait and a further launch.
        select_work: 1 << 20,
    };

    /// The same device with a kernel for each op, to check fusion against.
    pub const fn unfused(self) -> Self {
        Self { max_nodes: 1, has_attention: false, bundled_map: 0, loop_work: 0, ..self }
    }
}
