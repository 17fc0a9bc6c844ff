//! Upper bounds on the logarithms of the weights, with each score at either end of its range. A bound is
//! NaN where the weight may be.

use rexla_schedule::{ChainMask, GemmChain};

use super::flags::{ACROSS, Sample};
use crate::attention::problem::Problem;
use crate::attention::scores::{ByRow, ScoreCoords, ScoreTile};
use crate::attention::softmax::{butterfly, float};
use crate::body::Point;
use crate::builder::{Val, tree};
use crate::index::div_ceil;

/// The evenly spaced keys that stand for a whole row. Guessed.
const WITNESSES: i64 = 2 * ACROSS;

/// A row's greatest logit is not known yet, but is no less than that of any one key. A row that sees
/// none of the witnesses, such as one that is masked throughout, therefore skips nothing.
pub fn of_attention(problem: &Problem, Sample { tile, column, ends }: &Sample) -> Vec<ByRow> {
    let (body, b) = (tile.body, tile.body.b);
    let logits = |tile: &ScoreTile| {
        tile.map(&[], false, |points, _| {
            let at = |end: &Vec<Val>| {
                problem.logit.evaluate(body, points.clone(), vec![end[0]; points.len()])
            };
            ends.iter().map(at).collect()
        })
    };
    let spacing = div_ceil(problem.keys, WITNESSES - 1);
    let runs = (0..WITNESSES / ACROSS).map(|nth| ((*column).clone() + nth * ACROSS) * spacing);
    let coords = ScoreCoords { rows: tile.coords.rows.clone(), runs: runs.collect(), run: 1 };
    let corner = [tile.corner[0].clone(), 0.into()];
    let witnesses = logits(&ScoreTile { coords: &coords, corner, ..*tile });
    let greater = |x, y| b.typed("max", &[x, y]);
    let floors = witnesses[0].iter().zip(&witnesses[1]).map(|(low, high)| {
        let least: Vec<Val> = low.iter().zip(high).map(|(&x, &y)| b.extreme("min", x, y)).collect();
        butterfly(b, 1..ACROSS, tree(&least, &greater), greater)
    });
    let floors: Vec<Val> = floors.collect();
    let shift = |(row, &floor): (&Vec<Val>, &Val)| row.iter().map(|&x| b.sub(x, floor)).collect();
    logits(tile).iter().map(|rows| rows.iter().zip(&floors).map(shift).collect()).collect()
}

/// The exponent itself. To it are added the weights that an exponential of 0 would give, which are 0
/// unless they are NaN, as in a row whose softmax is.
pub fn of_chain(
    chain: &GemmChain,
    mask: ChainMask,
    Sample { tile, ends, .. }: &Sample,
) -> Vec<ByRow> {
    let (body, b) = (tile.body, tile.body.b);
    let exponent = mask.exponent;
    let roots = || chain.sums.iter().map(|sum| sum.weight);
    let at = |mut points: Vec<Point>, end: &[Val]| -> Vec<Val> {
        for point in &mut points {
            point
                .reduced
                .extend(chain.scores.iter().map(|score| score.id).zip(end.iter().copied()));
            point.reduced.push((mask.exponential, b.materialize(float(0.0))));
        }
        let values = body.evaluate(&points, roots().chain([exponent]));
        let total =
            |at: usize| roots().fold(values[exponent][at], |x, id| b.add(x, values[id][at]));
        (0..points.len()).map(total).collect()
    };
    tile.map(&[], false, |points, _| ends.iter().map(|end| at(points.clone(), end)).collect())
}
