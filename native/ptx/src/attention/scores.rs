//! One thread's share of a tile of scores, and the elementwise work on it.

use rexla_ir::Index;
use rexla_ir::kernel::Role;
use rexla_schedule::Span;

use super::softmax::float;
use crate::body::{Body, Point};
use crate::builder::{Guard, Place, Val};

/// A thread's values of a matrix, for each of its rows.
pub type ByRow = Vec<Vec<Val>>;

/// Which scores one thread holds: each of `rows`, with `run` neighbouring keys from each of `runs`.
pub struct ScoreCoords {
    /// From the block's first row, and from an iteration's first key.
    pub rows: Vec<Index>,
    pub runs: Vec<Index>,
    pub run: i64,
}

/// Those scores in one iteration of a block.
pub struct ScoreTile<'a> {
    pub body: &'a Body<'a>,
    pub coords: &'a ScoreCoords,
    pub batch: &'a Point,
    /// The first row and the first key, and the keys of the whole block.
    pub corner: [Index; 2],
    pub keys: i64,
}

impl ScoreTile<'_> {
    /// Makes matrices of `inputs`. `work` gets some points and each input at those, and returns each
    /// output there. The points have guards only if it `stores`.
    pub fn map(
        &self,
        inputs: &[ByRow],
        stores: bool,
        work: impl Fn(Vec<Point>, Vec<Vec<Val>>) -> Vec<Vec<Val>>,
    ) -> Vec<ByRow> {
        let Self { body, coords, corner: [top, first], .. } = self;
        let (b, run) = (body.b, coords.run as usize);
        let [down, across] = [Role::Left, Role::Inner].map(|role| Span::of(body.kernel, role));
        let place = |(at, guard): Place| (at, guard.filter(|_| stores));
        let row = |at: &Index| place(b.clamp(&(top.clone() + at.clone()), down.extent()));
        let rows: Vec<Place> = coords.rows.iter().map(row).collect();
        let rows = body.spread(std::slice::from_ref(self.batch), &down, &rows);
        let mut outputs: Vec<ByRow> = Vec::new();
        // A run at a time, so that few of a mask's values wait in registers.
        for (nth, start) in coords.runs.iter().enumerate() {
            let group = (first.clone() + start.clone()).quotient(coords.run);
            let keys = b.clamp_vector(&group, coords.run, across.extent()).into_iter().map(place);
            let points = body.spread(&rows, &across, &keys.collect::<Vec<_>>());
            let own = |all: &ByRow| -> Vec<Val> {
                all.iter().flat_map(|row| &row[nth * run..][..run]).copied().collect()
            };
            let results = work(points, inputs.iter().map(own).collect());
            outputs.resize(results.len(), vec![Vec::new(); rows.len()]);
            for (output, own) in outputs.iter_mut().zip(results) {
                output.iter_mut().zip(own.chunks(run)).for_each(|(row, own)| row.extend(own));
            }
        }
        outputs
    }

    /// `values`, with `fill` for each key past the end.
    pub fn crop(&self, values: ByRow, fill: f64) -> ByRow {
        let Self { body, coords, corner: [_, first], .. } = self;
        let (b, extent) = (body.b, body.kernel.extent(Role::Inner));
        let Some(is_whole) = b.below(&(first.clone() + (self.keys - 1)), extent) else {
            return values;
        };
        let all = values.concat();
        let cropped = b.when(Some(b.not(is_whole)), &all, || {
            let keys =
                coords.runs.iter().flat_map(|start| (0..coords.run).map(|at| start.clone() + at));
            let exist: Vec<Guard> =
                keys.map(|key| b.below(&(first.clone() + key), extent)).collect();
            let pairs = all.iter().zip(exist.iter().cycle());
            pairs.map(|(&x, &exists)| b.select(exists, x, float(fill))).collect()
        });
        rows_of(&cropped, values.len())
    }
}

/// `values` as so many rows.
pub fn rows_of(values: &[Val], rows: usize) -> ByRow {
    values.chunks(values.len() / rows).map(<[_]>::to_vec).collect()
}
