//! Attention, as Bumblebee writes it, and its gradient.

use super::{U32, Unit};
use crate::case::Case;
use crate::compare::Tolerance;

#[derive(Clone, Copy)]
pub struct Heads {
    pub dtype: &'static str,
    /// The heads of keys and values, and the heads of queries that share each.
    pub heads: i64,
    pub group: i64,
    pub queries: i64,
    pub keys: i64,
    pub size: i64,
    pub causal: bool,
}

impl Heads {
    pub fn new(dtype: &'static str, [queries, keys]: [i64; 2], size: i64) -> Self {
        Self { dtype, heads: 2, group: 1, queries, keys, size, causal: false }
    }

    /// Queries and keys have 3 digits, so logits are the same on both devices. They are spread widely
    /// enough that a few keys carry each row, and a lost one shows.
    pub fn case(self) -> Case {
        self.followed_by("", "")
    }

    /// With more parameters and statements.
    fn followed_by(self, parameters: &str, statements: &str) -> Case {
        let Self { dtype: t, heads, group, queries, keys, size, causal } = self;
        let all = heads * group;
        let shared = |name| {
            format!(
                "%{name}t = transpose %{name} axes=[1,0,2]
                 %{name}g = broadcast %{name}t axes=[0,2,3] : {t}[{heads},{group},{keys},{size}]
                 %{name}s = reshape %{name}g : {t}[{all},{keys},{size}]"
            )
        };
        let (logits, mask) = match causal {
            true => (
                "%masked",
                format!(
                    "%row = iota axis=0 : s32[{queries},1]; %column = iota axis=1 : s32[1,{keys}]
                 %past = const value={} : s32[]; %position = add %row, %past
                 %seen = greater_equal %position, %column; %fill = const value=-65504 : {t}[]
                 %masked = select %seen, %scaled, %fill",
                    keys - queries - 2
                ),
            ),
            false => ("%scaled", String::new()),
        };
        let (kept, batched) = (format!("{t}[{all},{queries},1]"), "left_batch=[0] right_batch=[0]");
        Case::exact(
            format!(
                "%q: {t}[{queries},{all},{size}], %k: {t}[{keys},{heads},{size}], \
                 %v: {t}[{keys},{heads},{size}]{parameters}"
            ),
            &format!(
                "%qs = transpose %q axes=[1,0,2]; {}; {}
                 %s = dot %qs, %ks left=[2] right=[2] {batched}
                 %scale = const value=0.5 : {t}[]; %scaled = multiply %s, %scale; {mask}
                 %m = reduce_max {logits} axes=[2]; %ms = reshape %m : {kept}
                 %d = subtract {logits}, %ms; %e = exp %d
                 %t = sum %e axes=[2]; %ts = reshape %t : {kept}; %p = divide %e, %ts
                 %o = dot %p, %vs left=[2] right=[1] {batched}; %y = transpose %o axes=[1,0,2]
                 {statements}",
                shared("k"),
                shared("v"),
            ),
            &[3, 3, 8],
        )
    }

    /// With the bound of docs/internals/gpu-attention.md, for values of at most 1.
    fn checked(self, unit: Unit) -> Case {
        // What tensor cores round a weight by, and a unit in the last place of a result under 1.
        let (weight, result) = match self.dtype {
            "bf16" => (2f64.powi(-8), 2f64.powi(-8)),
            "f16" => (2f64.powi(-11), 2f64.powi(-11)),
            _ => (2f64.powi(-10), U32),
        };
        let sums = 2.0 * 4.0 * (self.keys + 32) as f64 * U32;
        let bound = sums + result + if unit == Unit::Fma { 0.0 } else { weight };
        self.case().within(Tolerance::Absolute(bound))
    }

    /// With the backward pass that Nx traces, which is `f32` for any type.
    fn gradient(self, unit: Unit) -> Case {
        let Self { dtype, heads, group, queries, keys, size, causal } = self;
        let wide = |rows: i64, columns: i64| format!("f32[{},{rows},{columns}]", heads * group);
        let (all, rows, batched) =
            (wide(queries, keys), wide(queries, 1), "left_batch=[0] right_batch=[0]");
        let (of_queries, of_keys) = (wide(queries, size), wide(keys, size));
        let dl = if causal { "select %seen, %dx, %none" } else { "add %dx, %none" };
        let statements = format!(
            "%qw = convert %qs : {of_queries}; %kw = convert %ks : {of_keys}; %vw = convert %vs : {of_keys}
             %ew = convert %e : {all}; %pw = convert %p : {all}; %tw = convert %ts : {rows}
             %dp = dot %g, %vw left=[2] right=[2] {batched}
             %slope = divide %pw, %tw; %minus = negate %slope; %terms = multiply %dp, %minus
             %sum = sum %terms axes=[2]; %dt = reshape %sum : {rows}
             %direct = divide %dp, %tw; %de = add %direct, %dt; %dx = multiply %de, %ew
             %none = const value=0 : f32[]; %dl = {dl}
             %half = const value=0.5 : f32[]; %ds = multiply %half, %dl
             %yq = dot %ds, %kw left=[2] right=[1] {batched}
             %yk = dot %ds, %qw left=[1] right=[1] {batched}
             %yv = dot %pw, %g left=[1] right=[1] {batched}"
        );
        // The gradient's terms cancel, so this is no bound but eight times the coarsest rounding: of a
        // stored result or total, of a weight to TF32, or of a sum of some hundred terms.
        let rounding = match (dtype, unit) {
            ("bf16", _) => 2f64.powi(-8),
            (_, Unit::Fma) => 32.0 * U32,
            _ => 2f64.powi(-11),
        };
        self.followed_by(&format!(", %g: {of_queries}"), &statements)
            .within(Tolerance::OfLargest(8.0 * rounding))
    }
}

/// Up to 8 queries. The longer caches are cut into parts.
pub fn decode() -> Vec<Case> {
    let all = [
        Heads::new("f32", [3, 77], 80),
        Heads { group: 4, causal: true, ..Heads::new("bf16", [1, 1031], 128) },
        Heads { causal: true, ..Heads::new("f16", [1, 601], 64) },
    ];
    all.map(|heads| heads.checked(Unit::Fma)).into()
}

pub fn tiled(unit: Unit, t: &'static str) -> Vec<Case> {
    let tokens = match (unit, t) {
        (Unit::Wgmma, "f32") => return Vec::new(),
        (Unit::Wgmma, _) | (Unit::Mma, "f32") => [523, 509],
        _ => [71, 263],
    };
    let [queries, keys] = tokens;
    let grouped =
        Heads { heads: 1, group: 2, causal: true, ..Heads::new(t, [queries - 20, keys], 80) };
    // Few blocks, so the keys are cut into parts.
    let split = Heads::new(t, [queries / 4 + 7, 2 * keys + 601], 128);
    let large = Heads { heads: 17, causal: t == "bf16", ..Heads::new(t, [1003, 1027], 64) };
    let small =
        [Heads::new(t, tokens, 64), grouped].into_iter().chain((t != "f32").then_some(split));
    // Long enough for every unit to skip the tiles that its mask leaves empty.
    let long = Heads { heads: 33, causal: true, ..Heads::new(t, [2063, 2071], 64) };
    let large = [large].into_iter().chain((t == "bf16").then_some(long));
    let forward = small.map(|heads| heads.checked(unit));
    let forward = forward.chain(large.map(|heads| heads.checked(unit).large()));
    forward.chain(gradients(unit, t)).collect()
}

fn gradients(unit: Unit, t: &'static str) -> Vec<Case> {
    let tokens = match (unit, t) {
        // Cards whose tensor cores take only `f16` have no gradient on them, and nor has `wgmma`.
        (_, "f16") | (Unit::Wgmma, _) => return Vec::new(),
        (Unit::Mma, _) => [523, 509],
        (Unit::Fma, _) => [71, 135],
    };
    let small = Heads { causal: t == "bf16", ..Heads::new(t, tokens, 64) };
    let long = Heads { heads: 33, causal: true, ..Heads::new(t, [1031, 1039], 64) };
    [small.gradient(unit)]
        .into_iter()
        .chain((t == "bf16").then(|| long.gradient(unit).large()))
        .collect()
}
