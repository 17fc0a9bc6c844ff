//! Attention as Bumblebee writes it, in the text of a graph.

use rexla_ir::DType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mask {
    None,
    /// A loaded mask of the keys, and a causal one from a loaded offset. The fill is finite.
    Causal,
    /// A loaded `[queries, keys]`, added to the scaled scores in `f32`.
    Bias,
    /// The scaled scores pass through `tanh`.
    Capped,
}

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub dtype: DType,
    pub batch: i64,
    /// The heads of keys and values, and the heads of queries that share each.
    pub heads: i64,
    pub group: i64,
    pub queries: i64,
    pub keys: i64,
    pub depth: i64,
    pub features: i64,
    pub mask: Mask,
    /// Whether the operands are `[batch, heads, features, tokens]`, not `[batch, tokens, heads, features]`.
    pub transposed: bool,
    /// Whether the keys and values are computed, and the result goes through a heavy epilogue.
    pub fused: bool,
    /// Whether a loaded noise drops some of the weights.
    pub has_dropout: bool,
    pub precision: &'static str,
}

impl Heads {
    pub fn new(dtype: DType, [queries, keys]: [i64; 2], head: i64, mask: Mask) -> Self {
        Self {
            dtype,
            batch: 1,
            heads: 2,
            group: 1,
            queries,
            keys,
            depth: head,
            features: head,
            mask,
            transposed: false,
            fused: false,
            has_dropout: false,
            precision: "default",
        }
    }

    pub fn parameters(&self) -> String {
        let Self { dtype, batch, heads, queries, keys, .. } = *self;
        let operand = |name: &str, tokens: i64, heads: i64, size: i64| match self.transposed {
            true => format!("%{name}: {dtype}[{batch},{heads},{size},{tokens}]"),
            false => format!("%{name}: {dtype}[{batch},{tokens},{heads},{size}]"),
        };
        let mut all = vec![
            operand("q", queries, heads * self.group, self.depth),
            operand("k", keys, heads, self.depth),
            operand("v", keys, heads, self.features),
        ];
        all.extend(match self.mask {
            Mask::Causal => Some(format!("%present: s32[{batch},1,1,{keys}], %offset: s32[]")),
            Mask::Bias => Some(format!("%bias: f32[{queries},{keys}]")),
            Mask::None | Mask::Capped => None,
        });
        let scores = format!("f32[{batch},{},{queries},{keys}]", heads * self.group);
        all.extend(self.has_dropout.then(|| format!("%noise: {scores}")));
        all.join(", ")
    }

    /// Parted by `;`, and ending with `%y`.
    pub fn statements(&self) -> String {
        let Self { dtype, batch, heads, group, queries, keys, precision, .. } = *self;
        let (all, order) = (heads * group, if self.transposed { "0,1,3,2" } else { "0,2,1,3" });
        let shared = |name: &str, size: i64| {
            let source = if self.fused {
                format!("negate %{name}t")
            } else {
                format!("reshape %{name}t : {dtype}[{batch},{heads},{keys},{size}]")
            };
            format!(
                "%{name}t = transpose %{name} axes=[{order}]; %{name}s = {source};
                 %{name}g = broadcast %{name}s axes=[0,1,3,4] : {dtype}[{batch},{heads},{group},{keys},{size}];
                 %{name}r = reshape %{name}g : {dtype}[{batch},{all},{keys},{size}]"
            )
        };
        let fill = match dtype {
            DType::F16 => "-65504",
            DType::BF16 => "-3.3895314e38",
            _ => "-3.4028235e38",
        };
        let logits = match self.mask {
            Mask::None => "%x = multiply %s, %scale".into(),
            Mask::Capped => "%scaled = multiply %s, %scale; %x = tanh %scaled".into(),
            Mask::Bias => format!(
                "%scaled = multiply %s, %scale; %wide = convert %scaled : f32[{batch},{all},{queries},{keys}];
                 %x = add %wide, %bias"
            ),
            Mask::Causal => format!(
                "%row = iota axis=0 : s32[{queries},1]; %column = iota axis=1 : s32[1,{keys}];
                 %past = const value={} : s32[]; %start = add %offset, %past;
                 %position = add %row, %start; %earlier = greater_equal %position, %column;
                 %real = nonzero %present; %seen = bitwise_and %real, %earlier;
                 %zero = const value=0 : {dtype}[]; %fill = const value={fill} : {dtype}[];
                 %bias = select %seen, %zero, %fill;
                 %scaled = multiply %s, %scale; %x = add %scaled, %bias",
                keys - queries - 4
            ),
        };
        let wide = if self.mask == Mask::Bias { DType::F32 } else { dtype };
        let (kept, batched) = (
            format!("{wide}[{batch},{all},{queries},1]"),
            format!("left_batch=[0,1] right_batch=[0,1] precision={precision}"),
        );
        let (dropout, weights) = match self.has_dropout {
            true => (
                format!(
                    "%limit = const value=1 : f32[]; %keeps = less %noise, %limit;
                     %gain = const value=1.25 : {wide}[]; %dropped = const value=0 : {wide}[];
                     %factor = select %keeps, %gain, %dropped; %kept = multiply %p, %factor;"
                ),
                "%kept",
            ),
            false => (String::new(), "%p"),
        };
        let epilogue =
            if self.fused { "%bent = tanh %o; %y = transpose %bent" } else { "%y = transpose %o" };
        format!(
            "%qt = transpose %q axes=[{order}]; {}; {};
             %s = dot %qt, %kr left=[3] right=[3] {batched};
             %scale = const value={:.3} : {dtype}[]; {logits};
             %m = reduce_max %x axes=[3]; %mk = reshape %m : {kept};
             %d = subtract %x, %mk; %e = exp %d; %t = sum %e axes=[3]; %tk = reshape %t : {kept};
             %one = const value=1 : {wide}[]; %r = divide %one, %tk; %p = multiply %r, %e;
             {dropout} %w = convert {weights} : {dtype}[{batch},{all},{queries},{keys}];
             %o = dot %w, %vr left=[3] right=[2] {batched}; {epilogue} axes=[0,2,1,3]",
            shared("k", self.depth),
            shared("v", self.features),
            (self.depth as f64).powf(-0.5),
        )
    }
}
