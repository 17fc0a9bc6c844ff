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
    /// Whether the device runs every routine itself. If not, it runs those that
    /// [have a GPU's kernels](rexla_ir::Routine::has_gpu_kernels), and the others are expanded.
    pub has_routines: bool,
    /// Whether the device has a schedule for `Attention` kernels.
    pub has_attention: bool,
    /// Whether it has one for `GemmChain` kernels, and for attention with a factor or statistics.
    pub has_gemm_chains: bool,
    /// With fewer queries or keys than this, a gradient's scores are stored.
    pub min_chain_side: i64,
    /// `None` if no kernel may have a `TransposedDot`.
    pub two_sided_chains: Option<TwoSidedChains>,
    /// The most phases into which the device splits a convolution over a dilated input.
    pub max_phases: i64,
    /// Whether it does so where a phase has too few features to fill a GEMM's tile too.
    pub has_narrow_phases: bool,
    /// Independent flat maps of up to this many points share a launch, as a `Bundle` kernel.
    pub bundled_map: i64,
    /// A product of a few rows with at least this many weights shares a launch with its neighbours, as a
    /// `Gemv` kernel. `None` if the device has no schedule for those.
    pub fused_gemv_weights: Option<i64>,
    /// Whether the host computes the scalars that decide loops and branches, where it can. That pays
    /// if reading one waits for the device.
    pub has_host_scalars: bool,
    /// A branch whose flag would have to be read computes both sides and selects, if that takes fewer
    /// cheap ops than this.
    pub select_work: u64,
    /// The bytes that a run may hold, its arguments included. To stay within them, values are computed
    /// again instead of being kept.
    pub memory: u64,
    /// `None` if the device has no regions.
    pub regions: Option<RegionBudget>,
}

/// When one kernel sums over the queries and over the keys. That computes the scores once and not twice,
/// but a head is then one task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TwoSidedChains {
    pub min_heads: i64,
    /// Of a head's queries, all of whose sums the task keeps.
    pub max_elements: i64,
}

/// Which loops become regions. Work is counted as by [`Kernel::work`](rexla_ir::Kernel::work).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionBudget {
    /// A kernel of up to this much work is inlined.
    pub inlined_work: u64,
    /// Whether a region can call any other kernel, and routines.
    pub has_calls: bool,
    /// A loop whose launches average more work than this gains nothing.
    pub launch_work: u64,
    /// The points of an inlined kernel that are done at once.
    pub lanes: u64,
    /// About the instructions in a time slice.
    pub fuel: u64,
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
        has_gemm_chains: true,
        min_chain_side: 32,
        two_sided_chains: Some(TwoSidedChains { min_heads: 8, max_elements: 1 << 21 }),
        max_phases: 64,
        has_narrow_phases: true,
        bundled_map: 0,
        fused_gemv_weights: None,
        has_host_scalars: false,
        select_work: 0,
        memory: u64::MAX,
        regions: Some(RegionBudget {
            inlined_work: 1 << 13,
            has_calls: true,
            launch_work: 1 << 18,
            lanes: 4,
            fuel: 1 << 20,
        }),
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
        has_gemm_chains: true,
        min_chain_side: 32,
        two_sided_chains: None,
        max_phases: 16,
        has_narrow_phases: false,
        bundled_map: 1 << 20,
        // A smaller one may be part of a region.
        fused_gemv_weights: Some(1 << 14),
        has_host_scalars: true,
        // A guess: a few microseconds on a small card, which is less than a wait and a further launch.
        select_work: 1 << 20,
        memory: u64::MAX,
        // One block does that work in about the time of a launch, and a slice in tens of milliseconds.
        regions: Some(RegionBudget {
            inlined_work: 1 << 15,
            has_calls: false,
            launch_work: 1 << 14,
            lanes: 64,
            fuel: 1 << 20,
        }),
    };

    /// The budgets inside a loop. A region's kernels cost nothing to launch, so there is no reason to
    /// compute anything twice. Where a region can call the others, they cost little too.
    pub(crate) fn in_loop(self) -> Self {
        let is_cheap = self.regions.is_some_and(|budget| budget.has_calls);
        Self { small_kernel: self.small_kernel.min(if is_cheap { 16 } else { i64::MAX }), ..self }
    }

    /// The same device with a kernel for each op, to check fusion against.
    pub const fn unfused(self) -> Self {
        Self {
            max_nodes: 1,
            has_attention: false,
            bundled_map: 0,
            fused_gemv_weights: None,
            regions: None,
            ..self
        }
    }
}
