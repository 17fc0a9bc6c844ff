//! Reductions, fused row kernels such as softmax and layer norm, and GEMV. All are memory-bound, so
//! the aim is to read each byte once, coalesced.
//!
//! A *team* is the group of threads that reduces a row: part of a warp, a warp or several. For each
//! pass it *sweeps* along its rows and combines its partial results. A last sweep performs the
//! stores along the rows. Later sweeps find a short row in registers and a longer one in shared
//! memory. Rows that are long and too few to fill a card are split among blocks, in *slices*, and
//! then each sweep is a launch.

mod choose;
mod gemv;
mod layout;
mod packed;
mod row_cache;
mod slices;
mod sweep;
mod team;
mod window;

use std::ops::Range;

use rexla_ir::kernel::{Role, Skeleton, Store, ValueId};
use rexla_ir::{Index, Kernel};

use self::choose::MAX_BLOCK;
use self::layout::{Layout, Rotation, Side};
use self::packed::Packed;
use self::row_cache::RowCache;
use self::slices::Slices;
use self::sweep::Sweep;
use self::team::{Share, Team};
use crate::access::opened;
use crate::body::{Body, Point};
use crate::builder::{Builder, Grid, Place};
use crate::index::{div_ceil, split};
use crate::{Emitted, Error, Gpu, Options};

/// Threads in a block that only finishes rows from their slices. Guessed.
const FINISHING_THREADS: i64 = 128;

pub fn emit(kernel: &Kernel, gpu: &Gpu, options: Options) -> Result<Emitted, Error> {
    if let Some(kernel) = gemv::oriented(kernel) {
        return gemv::emit(&kernel, gpu, options);
    }
    let launch = |write: &dyn Fn(&Body) -> Grid| {
        let b = Builder::new(*gpu, options);
        let grid = write(&Body::new(&b, kernel));
        b.finish(format!("rexla_{}", kernel.skeleton), grid)
    };
    let layout = Layout::choose(kernel, gpu);
    if layout.slices == 1 {
        let all = 0..sweeps(kernel).len();
        return launch(&|body| Schedule::new(body, layout.clone()).emit(all.clone()))
            .map(Emitted::from);
    }
    let has_stores_along = !stores(kernel)[0].is_empty();
    let passes = kernel.passes().len();
    let step = |number: usize| {
        launch(&|body| match Schedule::new(body, layout.clone()) {
            schedule if number < passes || has_stores_along => schedule.emit(number..number + 1),
            schedule => schedule.finish_slices(),
        })
    };
    let scratch_bytes = Slices::bytes_before(kernel, &layout, kernel.values.len());
    Ok(Emitted { launches: (0..=passes).map(step).collect::<Result<_, _>>()?, scratch_bytes })
}

/// The stores that move along the rows, and those that happen once for each.
fn stores(kernel: &Kernel) -> [Vec<&Store>; 2] {
    let inner = kernel.axes_with(Role::Inner);
    kernel.stores.iter().partition(|store| store.index.axes().intersects(inner)).into()
}

/// The roots that each sweep evaluates: one for each pass, and one for any stores along the rows.
fn sweeps(kernel: &Kernel) -> Vec<Vec<ValueId>> {
    let operands = |pass: &Vec<ValueId>| -> Vec<ValueId> {
        pass.iter().flat_map(|&id| kernel.value(id).scalar.operands()).collect()
    };
    let stored: Vec<_> = stores(kernel)[0].iter().flat_map(|store| store.operands()).collect();
    kernel.passes().iter().map(operands).chain(Some(stored).filter(|all| !all.is_empty())).collect()
}

struct Schedule<'a> {
    body: &'a Body<'a>,
    layout: Layout,
    blocks: i64,
    /// The number of groups, if that is a parameter. The layout then has as many as there may be.
    open_groups: Option<Index>,
}

impl<'a> Schedule<'a> {
    fn new(body: &'a Body<'a>, mut layout: Layout) -> Self {
        let (b, groups, blocks) = (body.b, layout.groups(), layout.blocks() * layout.slices);
        let mut open_groups = None;
        if let ([_, Side { span, run: 1 }], 1) = (&mut layout.sides[..], layout.slices)
            && !span.axes.is_empty()
        {
            *span = opened(span.clone(), body.kernel);
            open_groups = Some(b.variable(b.scalar_parameter(groups), span.extent() + 1));
        }
        Self { body, layout, blocks, open_groups }
    }

    /// Makes the sweeps `range`, after reading the totals of those before it from their slices.
    fn emit(&self, range: Range<usize>) -> Grid {
        let (body, b, kernel, layout) = (self.body, self.body.b, self.body.kernel, &self.layout);
        let grid = Grid { blocks: self.blocks, threads: layout.threads() };
        let (block, thread) =
            b.block_and_thread(Grid { blocks: layout.blocks() * layout.slices, ..grid });
        let [slice, block] = split(&block, [layout.slices, layout.blocks()]);
        let group = |team: &Index| self.group(&(block.clone() * layout.teams + team.clone()));
        // Left alone, `ptxas` delays loads to save registers, for more blocks than there are.
        if layout.members > 1 && (layout.iterations() > 1 || kernel.skeleton != Skeleton::Rows) {
            b.min_blocks_per_sm((MAX_BLOCK / layout.threads()) as u32);
        }
        let mut team = Team::new(b, layout, thread.clone());
        let own = group(&team.number);

        let rows = match &layout.rotation {
            Some(rotation) => {
                let columns = self.rotated(rotation, &group(&0.into()), &team);
                let row = |column: &Index| {
                    let [team, row] = split(column, [layout.teams, layout.rows()]);
                    let mut point = self.row(&group(&team), &row);
                    // The columns of a step then share its guard. Only `finish` stores.
                    point.guard = None;
                    point
                };
                team.columns.insert(columns).iter().map(row).collect()
            }
            None => (0..layout.rows()).map(|row| self.row(&own, &row.into())).collect(),
        };
        let packed = layout.packing.as_ref().map(|packing| Packed {
            body,
            layout,
            packing,
            block: block.clone(),
            thread: thread.clone(),
            rows: self.open_groups.clone().unwrap_or_else(|| layout.groups().into()),
            row: own.0.clone(),
        });

        let (passes, [along, once]) = (kernel.passes(), stores(kernel));
        let mut sweep = Sweep {
            body,
            layout,
            row_cache: RowCache::new(body, layout, thread, &sweeps(kernel)[range.clone()]),
            member: team.member.clone(),
            slice: slice.clone(),
            packed,
            unpacked: Vec::new(),
            rows,
            done: 0,
        };
        sweep.unpack();
        let slices = Slices::new(body, layout);
        slices.read(&passes[..range.start].concat(), &(own.0 * layout.rows()), &mut sweep.rows);

        let leads = b.both(b.below(&team.member, 1), b.below(&slice, 1));
        for (number, pass) in passes.iter().enumerate().take(range.end).skip(range.start) {
            let partials = sweep.reduce(pass);
            if layout.slices > 1 {
                let shares = team.reduce_scatter(&partials);
                for (at, &id) in pass.iter().enumerate() {
                    let result = |share: &Share| {
                        let (group, exists) = group(&share.team);
                        let guard = b.both(exists, share.guard);
                        (group * layout.rows() + share.row.clone(), guard, share.totals[at])
                    };
                    slices.write(id, &slice, &shares.iter().map(result).collect::<Vec<_>>());
                }
                return grid;
            }
            if kernel.skeleton != Skeleton::Rows {
                self.finish(pass, &team.reduce_scatter(&partials), group);
                return grid;
            }
            let is_last_sweep = number + 1 == range.end;
            for (&id, totals) in
                pass.iter().zip(team.all_reduce(&partials, leads.filter(|_| is_last_sweep)))
            {
                sweep.rows.iter_mut().zip(totals).for_each(|(row, x)| row.reduced.push((id, x)));
            }
        }
        if !along.is_empty() {
            sweep.store(&along);
        }
        if !once.is_empty() {
            b.only_if(leads, || body.store(&sweep.rows, once));
        }
        grid
    }

    /// The thread's columns, among those of a block whose first group is `first`.
    fn rotated(
        &self,
        Rotation { lead, unit }: &Rotation,
        first: &Place,
        team: &Team,
    ) -> Vec<Index> {
        let (body, layout) = (self.body, &self.layout);
        let line = (team.member.clone(), None);
        let corner = body.moved(&self.row(first, &0.into()), &layout.inner, &line);
        let head = (body.locate(&corner, lead) * -1).modulo(*unit);
        let column = |row: i64| team.number.clone() + head.clone() + row * layout.teams;
        (0..layout.rows()).map(|row| column(row).modulo(layout.teams * layout.rows())).collect()
    }

    /// Performs the stores of a kernel with one pass, after its reduce-scatter.
    fn finish(&self, pass: &[ValueId], shares: &[Share], group: impl Fn(&Index) -> Place) {
        let (body, b) = (self.body, self.body.b);
        let point = |share: &Share| {
            let mut point = self.row(&group(&share.team), &share.row);
            point.guard = b.both(point.guard, share.guard);
            point.reduced = pass.iter().copied().zip(share.totals.iter().copied()).collect();
            point
        };
        b.only_if(shares[0].guard, || {
            body.store(&shares.iter().map(point).collect::<Vec<_>>(), &body.kernel.stores);
        });
    }

    /// A thread for each row totals its slices and performs its stores.
    fn finish_slices(&self) -> Grid {
        let (body, b, layout) = (self.body, self.body.b, &self.layout);
        let results = layout.groups() * layout.rows();
        let grid =
            Grid { blocks: div_ceil(results, FINISHING_THREADS), threads: FINISHING_THREADS };
        let (block, thread) = b.block_and_thread(grid);
        let (result, exists) = b.clamp(&(block * FINISHING_THREADS + thread), results);
        let [group, row] = split(&result, [layout.groups(), layout.rows()]);
        let mut point = [self.row(&(group, exists), &row)];
        Slices::new(body, layout).read(&body.kernel.passes().concat(), &result, &mut point);
        body.store(&point, &body.kernel.stores);
        grid
    }

    fn group(&self, number: &Index) -> Place {
        match &self.open_groups {
            Some(groups) => self.body.b.clamp_to(number, groups, self.layout.groups()),
            None => self.body.b.clamp(number, self.layout.groups()),
        }
    }

    /// Row number `row` of a group.
    fn row(&self, (group, guard): &Place, row: &Index) -> Point {
        let (body, sides) = (self.body, &self.layout.sides);
        let runs = group.delinearize(&sides.iter().map(Side::runs).collect::<Vec<_>>());
        let nths = row.delinearize(&sides.iter().map(|side| side.run).collect::<Vec<_>>());
        let mut point = body.origin();
        point.guard = *guard;
        sides.iter().zip(runs).zip(nths).fold(point, |point, ((side, run), nth)| {
            let place = body.b.place_in_run(&run, &nth, side.run, side.span.extent());
            body.moved(&point, &side.span, &place)
        })
    }
}
