//! Attention with its gradient, as Nx traces it, against the same graph in `f64`, which is not fused.

use rexla_dev::data::Values;
use rexla_dev::scalar::{float, to_f64};
use rexla_dev::{Subject, Tensor, devices};
use rexla_ir::kernel::Skeleton;
use rexla_ir::{DType, Plan};

use crate::{case, fast_devices};

#[derive(Clone, Copy, Debug)]
struct Layer {
    /// Heads, queries, keys and features.
    dims: [i64; 4],
    dtype: DType,
    /// A query sees the keys up to its position plus this, and the others are filled.
    causal: Option<(i64, &'static str)>,
    has_dropout: bool,
    has_bias: bool,
    /// Whether the softmax divides by its total, or multiplies by the reciprocal as Axon's does.
    divides: bool,
    returned: &'static str,
}

const PLAIN: Layer = Layer {
    dims: [2, 37, 45, 6],
    dtype: DType::F32,
    causal: None,
    has_dropout: false,
    has_bias: false,
    divides: false,
    returned: "%y, %dq, %dk, %dv",
};

impl Layer {
    /// The forward pass is in the type `low`, and the backward pass in `high`.
    fn text(&self, low: DType, high: DType) -> String {
        let Self { dims: [heads, queries, keys, depth], dtype, returned, .. } = *self;
        let (all, rows) = (format!("[{heads},{queries},{keys}]"), format!("[{heads},{queries},1]"));
        let batch = "left_batch=[0] right_batch=[0]";
        let (mut parameters, mut text) = (Vec::new(), String::new());
        for (name, length) in [("q", queries), ("k", keys), ("v", keys), ("g", queries)] {
            parameters.push(format!("%{name}0: {dtype}[{length},{heads},{depth}]"));
            let dims = format!("[{heads},{length},{depth}]");
            text += &format!(
                "%{name}1 = transpose %{name}0 axes=[1,0,2]; %{name} = convert %{name}1 : {low}{dims}
                 %{name}w = convert %{name} : {high}{dims};"
            );
        }
        parameters.push(format!("%b0: {dtype}[{queries},{keys}], %noise: f32{all}"));
        text += &format!(
            "%s = dot %q, %k left=[2] right=[2] {batch}; %scale = const value=0.375 : {low}[]
             %l = multiply %scale, %s; %zero = const value=0 : {low}[];"
        );
        let mut logits = "%l";
        if self.has_bias {
            text += &format!("%b = convert %b0 : {low}[{queries},{keys}]; %biased = add %l, %b;");
            logits = "%biased";
        }
        if let Some((ahead, fill)) = self.causal {
            text += &format!(
                "%row = iota axis=0 : s32[{queries},{keys}]; %key = iota axis=1 : s32[{queries},{keys}]
                 %ahead = const value={ahead} : s32[]; %last = add %row, %ahead; %sees = less_equal %key, %last
                 %fill = const value={fill} : {low}[]; %mask = select %sees, %zero, %fill
                 %masked = add {logits}, %mask;"
            );
            logits = "%masked";
        }
        text += &format!(
            "%m = reduce_max {logits} axes=[2]; %mk = reshape %m : {low}{rows}; %d = subtract {logits}, %mk
             %e = exp %d; %t = sum %e axes=[2]; %tk = reshape %t : {low}{rows}
             %one = const value=1 : {low}[]; %r = divide %one, %tk
             %ew = convert %e : {high}{all}; %tw = convert %tk : {high}{rows}
             %p = {}; %dw = dot %gw, %vw left=[2] right=[2] {batch};",
            if self.divides { "divide %e, %tk" } else { "multiply %r, %e" }
        );
        let (mut weights, mut dp) = ("%p", "%dw");
        if self.has_dropout {
            text += &format!(
                "%limit = const value=1 : f32[]; %keeps = less %noise, %limit
                 %rate = const value=0.75 : {low}[]; %more = divide %p, %rate; %w = select %keeps, %more, %zero
                 %ratew = const value=0.75 : {high}[]; %zerow = const value=0 : {high}[]
                 %kept = select %keeps, %dw, %zerow; %dp = divide %kept, %ratew;"
            );
            (weights, dp) = ("%w", "%dp");
        }
        text += &match self.divides {
            true => format!(
                "%pw = convert %p : {high}{all}; %slope = divide %pw, %tw; %minus = negate %slope
                 %terms = multiply {dp}, %minus; %sum = sum %terms axes=[2]; %dt = reshape %sum : {high}{rows};"
            ),
            false => format!(
                "%terms = multiply {dp}, %ew; %sum = sum %terms axes=[2]; %dr = reshape %sum : {high}{rows}
                 %slope = divide %r, %tk; %minus = negate %slope; %minusw = convert %minus : {high}{rows}
                 %dt = multiply %dr, %minusw;"
            ),
        };
        text += &format!(
            "%o = dot {weights}, %v left=[2] right=[1] {batch}; %y = transpose %o axes=[1,0,2]
             %direct = divide {dp}, %tw; %de = add %direct, %dt; %dl = multiply %de, %ew
             %db = sum %dl axes=[0]; %scalew = const value=0.375 : {high}[]; %ds = multiply %scalew, %dl
             %dq1 = dot %ds, %kw left=[2] right=[1] {batch}; %dq = transpose %dq1 axes=[1,0,2]
             %dk1 = dot %ds, %qw left=[1] right=[1] {batch}; %dk = transpose %dk1 axes=[1,0,2]
             %ww = convert {weights} : {high}{all}; %dv1 = dot %gw, %ww left=[1] right=[1] {batch}
             %dv2 = transpose %dv1 axes=[0,2,1]; %dv = transpose %dv2 axes=[1,0,2]"
        );
        format!(
            "graph main({}) {{\n{}\nreturn {returned}\n}}",
            parameters.join(", "),
            text.replace(';', "\n")
        )
    }

    /// `change` edits the inputs. Each subject's plan goes to `inspect`.
    fn check_with(
        &self,
        subjects: &[Subject],
        change: impl Fn(&mut [Tensor]),
        inspect: impl Fn(&Plan),
    ) {
        let mut fused = case(&self.text(self.dtype, DType::F32), Values::Ordinary);
        change(&mut fused.inputs);
        let mut exact = case(&self.text(DType::F64, DType::F64), Values::Ordinary);
        exact.inputs.clone_from(&fused.inputs);
        let expected = subjects[0].run(&exact).unwrap().outputs;
        // The rounding of a logit of up to 8 goes through an exponential.
        let tolerance = match self.dtype {
            DType::BF16 => 16.0 / 256.0,
            DType::F16 => 16.0 / 2048.0,
            _ => 2e-5,
        };
        for subject in subjects {
            inspect(subject.client.compile(&fused.module).unwrap().plan());
            let found = subject.run(&fused).unwrap().outputs;
            for (at, (wanted, found)) in expected.iter().zip(found).enumerate() {
                let [wanted, found] = [wanted, &found]
                    .map(|it| Vec::from_iter(it.elements.iter().map(|&x| to_f64(x))));
                let size =
                    wanted.iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most));
                let is_close = |(x, y): &(&f64, &f64)| match x.is_finite() {
                    true => (*x - *y).abs() <= tolerance * size,
                    false => !y.is_finite(),
                };
                let wrong = wanted.iter().zip(&found).find(|pair| !is_close(pair));
                assert_eq!(wrong, None, "{}: output {at} of {self:?}", subject.name);
            }
        }
    }

    /// Also requires that no more than `stored` kernels write a float for each score.
    fn check(&self, subjects: &[Subject], stored: usize) {
        let scores: i64 = self.dims[..3].iter().product();
        self.check_with(
            subjects,
            |_| (),
            |plan| {
                let kernels = || plan.kernels.iter().map(|fused| &fused.kernel);
                let buffers = kernels().flat_map(|kernel| &kernel.buffers);
                let large =
                    buffers.filter(|it| it.written && it.dtype.is_float() && it.elements == scores);
                assert_eq!(large.count(), stored, "{self:?}");
                assert_eq!(
                    kernels().filter(|it| it.skeleton == Skeleton::Attention).count(),
                    1,
                    "{self:?}"
                );
            },
        );
    }
}

#[test]
fn no_scores_are_stored_with_any_mask_dropout_or_type() {
    let subjects = devices();
    for (at, dtype) in [DType::F32, DType::BF16, DType::F16].into_iter().enumerate() {
        for variant in 0..4 {
            let causal = ((variant + at) % 2 == 0).then_some((3, "-inf"));
            let (has_dropout, divides) = (variant / 2 == 1, variant % 2 == 1);
            let dims = [[2, 37, 45, 6], [8, 33, 32, 3]][(variant / 2 + at) % 2];
            Layer { dims, dtype, causal, has_dropout, divides, has_bias: variant == 3, ..PLAIN }
                .check(&subjects, 0);
        }
    }
}

#[test]
fn any_of_the_gradients_may_be_asked_for() {
    let subjects = devices();
    for heads in [1, 8] {
        let layer = Layer { dims: [heads, 33, 34, 2], has_bias: true, ..PLAIN };
        for returned in ["%dq", "%dk", "%dk, %dv", "%y, %dv, %t"] {
            Layer { returned, ..layer }.check(&subjects, 0);
        }
    }
    let layer = Layer { dims: [8, 33, 34, 2], has_bias: true, ..PLAIN };
    Layer { returned: "%dq, %dk, %dv, %db", ..layer }.check(&subjects, 1);
    Layer { returned: "%dk, %db", dims: [2, 33, 34, 2], ..layer }.check(&subjects, 1);
}

#[test]
fn a_program_that_needs_the_weights_themselves_gets_them() {
    for returned in ["%dq, %dk, %p", "%dv, %m", "%dq, %s", "%db", "%dq, %ds, %dl", "%dv", "%sum"] {
        Layer { returned, has_dropout: true, ..PLAIN }.check_with(&devices(), |_| (), |_| ());
    }
}

#[test]
fn long_heads_take_several_slices_and_skip_what_is_masked() {
    let subjects = fast_devices();
    let shapes = [[8, 231, 270, 5], [1, 270, 201, 33], [8, 50, 140, 70]];
    for (dims, (ahead, fill)) in
        shapes.into_iter().zip([(0, "-inf"), (-40, "-3.4028235e38"), (9, "-300")])
    {
        Layer { dims, causal: Some((ahead, fill)), has_dropout: ahead == 0, ..PLAIN }
            .check(&subjects, 0);
    }
}

#[test]
fn a_masked_tile_still_counts_where_it_holds_what_is_not_finite() {
    let subjects = fast_devices();
    for (heads, input) in
        [8, 1].into_iter().flat_map(|heads| (0..4).map(move |input| (heads, input)))
    {
        let poison = |inputs: &mut [Tensor]| {
            // An early query or cotangent, or a late key or value.
            let elements = &mut inputs[input].elements;
            let at = if matches!(input, 0 | 3) { 0 } else { elements.len() - 1 };
            elements[at] = float(DType::F32, f64::NAN);
        };
        let layer = Layer { dims: [heads, 150, 150, 2], causal: Some((0, "-inf")), ..PLAIN };
        layer.check_with(&subjects, poison, |_| ());
    }
    Layer { causal: Some((-5, "-inf")), ..PLAIN }.check(&subjects, 0);
}

#[test]
fn huge_scores_give_the_weights_of_the_forward_pass() {
    let enlarge = |inputs: &mut [Tensor]| {
        inputs[0].elements.iter_mut().for_each(|x| *x = float(DType::F32, to_f64(*x) * 1e9));
    };
    for heads in [2, 8] {
        let layer = Layer { dims: [heads, 37, 45, 24], returned: "%y, %dv", ..PLAIN };
        layer.check_with(&fast_devices(), enlarge, |_| ());
    }
}
