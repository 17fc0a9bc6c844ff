//! Turns scores into logits. This runs once for every score, so the usual forms (a scale, a bias, a
//! mask) are matched and take fewer instructions than the kernel spells out. Those round
//! differently, so a kernel whose logits a gradient computes again keeps to the spelling.

use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{BinaryOp, CompareOp, DType, Kernel, Number};
use rexla_schedule::{Attention, widened_from};

use crate::body::{Body, Point};
use crate::builder::{Pred, Val};
use crate::cost;

/// The scales that can be folded into the softmax's exponent. Derived from the range of `f32`: they
/// make no score overflow, and leave a huge difference huge.
const MOVABLE: std::ops::RangeInclusive<f64> = 1e-6..=1.0;

pub struct Logit {
    score: ValueId,
    form: Form,
    /// The selects by a truth value that do not use the score.
    masks: Vec<ValueId>,
    /// Whether the logits have the range of `f16`.
    pub is_small: bool,
    /// The most logits that one thread should compute at once.
    pub max_unroll: i64,
}

#[derive(Clone, Copy)]
enum Form {
    /// The score times a constant, which is left to the softmax.
    Scaled(f64),
    /// The same, plus a value that does not use the score.
    Biased(f64, ValueId),
    Other(ValueId),
}

impl Logit {
    pub fn new(attention: &Attention) -> Self {
        let Attention { kernel, score, logit, factor, .. } = *attention;
        let scale = |id| scale_of(kernel, score, id).filter(|scale| MOVABLE.contains(scale));
        let biased = |[scaled, bias]: [ValueId; 2]| {
            let scale = scale(scaled).filter(|_| !kernel.slice([bias]).contains(&score))?;
            let is_zero = constant(kernel, bias) == Some(0.0);
            Some(if is_zero { Form::Scaled(scale) } else { Form::Biased(scale, bias) })
        };
        let form = match kernel.value(uncast(kernel, logit)).scalar {
            _ if attention.has_statistics() => None,
            Scalar::Binary(BinaryOp::Add, x, y) => [[x, y], [y, x]].into_iter().find_map(biased),
            _ => scale(logit).map(Form::Scaled),
        };
        // What belongs to one row or one key is shared by several logits, and costs little.
        let uses_score = |id: &ValueId| kernel.slice([*id]).contains(&score);
        let own = kernel.slice([logit]).into_iter().filter(uses_score).chain(kernel.slice(factor));
        let all = cost::max_unroll(kernel, kernel.slice(factor.into_iter().chain([logit])));
        let max_unroll = (2 * cost::max_unroll(kernel, own)).min(8 * all);
        let is_mask = |id: &ValueId| {
            matches!(kernel.value(*id).scalar, Scalar::Select(condition, ..) if is_truth(kernel, condition))
                && !uses_score(id)
        };
        let masks = kernel.slice([logit]).into_iter().filter(is_mask).collect();
        let is_small =
            widened_from(kernel, logit).is_some_and(|it| kernel.value(it).dtype == DType::F16);
        Self { score, masks, is_small, form: form.unwrap_or(Form::Other(logit)), max_unroll }
    }

    /// Whether the scores need no instruction at all.
    pub fn is_bare(&self) -> bool {
        matches!(self.form, Form::Scaled(_))
    }

    /// What the results of [`Logit::evaluate`] must yet be multiplied by.
    pub fn scale(&self) -> f64 {
        if let Form::Scaled(scale) = self.form { scale } else { 1.0 }
    }

    pub fn evaluate(&self, body: &Body, mut points: Vec<Point>, scores: Vec<Val>) -> Vec<Val> {
        for &id in self.masks.iter().filter(|_| !self.is_bare()) {
            let Scalar::Select(condition, yes, no) = body.kernel.value(id).scalar else {
                unreachable!("a mask is a select")
            };
            let (seen, values) =
                (is_odd(body, &points, condition), body.evaluate(&points, [yes, no]));
            for (at, point) in points.iter_mut().enumerate() {
                point.reduced.push((id, body.b.select(seen[at], values[yes][at], values[no][at])));
            }
        }
        match self.form {
            Form::Scaled(_) => scores,
            Form::Biased(scale, bias) => {
                let (values, scale) =
                    (body.evaluate(&points, [bias]), Val::float(DType::F32, scale));
                let pairs = scores.into_iter().zip(&values[bias]);
                pairs.map(|(score, &bias)| body.b.mul_add(score, scale, bias)).collect()
            }
            Form::Other(logit) => {
                let pairs = points.iter_mut().zip(scores);
                pairs.for_each(|(point, score)| point.reduced.push((self.score, score)));
                body.evaluate(&points, [logit])[logit].to_vec()
            }
        }
    }
}

/// Whether `id` is always 0 or 1.
fn is_truth(kernel: &Kernel, id: ValueId) -> bool {
    match kernel.value(id).scalar {
        Scalar::Compare(..) | Scalar::Within(_) => true,
        Scalar::Binary(BinaryOp::And, x, y) => is_truth(kernel, x) || is_truth(kernel, y),
        _ => false,
    }
}

/// The lowest bit of `id` at each point. As predicates, a key's part of a mask and a comparison with
/// the row's position take one instruction together.
fn is_odd(body: &Body, points: &[Point], id: ValueId) -> Vec<Pred> {
    let b = body.b;
    match body.kernel.value(id).scalar {
        Scalar::Binary(BinaryOp::And, x, y) => {
            let pairs = is_odd(body, points, x).into_iter().zip(is_odd(body, points, y));
            pairs.map(|(p, q)| b.and(p, q)).collect()
        }
        Scalar::Compare(op, x, y) => {
            let values = body.evaluate(points, [x, y]);
            values[x].iter().zip(&values[y]).map(|(&x, &y)| b.compare(op, x, y)).collect()
        }
        _ => {
            let test = |&x: &Val| {
                b.compare(CompareOp::NotEqual, b.bitwise("and", &[x, x.like(1)]), x.like(0))
            };
            body.evaluate(points, [id])[id].iter().map(test).collect()
        }
    }
}

/// The constant that `id` is `score` times.
fn scale_of(kernel: &Kernel, score: ValueId, id: ValueId) -> Option<f64> {
    let is_score = |id| uncast(kernel, id) == score;
    match kernel.value(uncast(kernel, id)).scalar {
        Scalar::Score { .. } => Some(1.0),
        Scalar::Binary(BinaryOp::Multiply, x, y) if is_score(x) => constant(kernel, y),
        Scalar::Binary(BinaryOp::Multiply, x, y) if is_score(y) => constant(kernel, x),
        Scalar::Binary(BinaryOp::Divide, x, y) if is_score(x) => Some(1.0 / constant(kernel, y)?),
        _ => None,
    }
}

fn constant(kernel: &Kernel, id: ValueId) -> Option<f64> {
    match kernel.value(id).scalar {
        Scalar::Const(literal) if let Number::Float(value) = literal.number() => Some(value),
        _ => None,
    }
}

/// Without the casts to its own type that stand where the compiler left out a rounding.
fn uncast(kernel: &Kernel, id: ValueId) -> ValueId {
    match kernel.value(id).scalar {
        Scalar::Bitcast(x) if kernel.value(x).dtype == kernel.value(id).dtype => uncast(kernel, x),
        _ => id,
    }
}
