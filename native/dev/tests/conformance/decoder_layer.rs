//! The graphs of a language model's layer around its products. `scripts/check-sass` assembles them too.

#[derive(Clone, Copy, Debug)]
pub enum Stored {
    /// `[depth, features]`.
    Columns,
    /// `[features, depth]`.
    Rows,
    Bytes,
    Nibbles,
}

/// Writes a graph over `%x`, which is `[rows, depth]`.
pub struct Layer {
    t: &'static str,
    rows: i64,
    depth: i64,
    stored: Stored,
    pub parameters: Vec<String>,
    pub statements: String,
}

impl Layer {
    fn new(t: &'static str, rows: i64, depth: i64, stored: Stored) -> Self {
        let parameters = vec![format!("%x: {t}[{rows},{depth}]")];
        Self { t, rows, depth, stored, parameters, statements: String::new() }
    }

    pub fn add(&mut self, statements: String) -> &mut Self {
        self.statements += &(statements.replace(';', "\n") + "\n");
        self
    }

    /// `%n`, by RMS norm or by layer norm.
    fn norm(&mut self, is_centred: bool) -> &mut Self {
        let Self { t, rows, depth, .. } = *self;
        let all = format!("[{rows},{depth}]");
        self.parameters.push(format!("%gamma: {t}[{depth}]"));
        self.add(format!("%wide = convert %x : f32{all}; %count = const value={depth} : f32[]"));
        self.add(match is_centred {
            true => format!(
                "%total = sum %wide axes=[1]; %mean = divide %total, %count
                 %means = broadcast %mean axes=[0] : f32{all}; %c = subtract %wide, %means"
            ),
            false => format!("%c = reshape %wide : f32{all}"),
        });
        self.add(format!(
            "%squares = multiply %c, %c; %sum = sum %squares axes=[1]; %variance = divide %sum, %count
             %root = rsqrt %variance; %roots = broadcast %root axes=[0] : f32{all}
             %unit = multiply %c, %roots; %narrow = convert %unit : {t}{all}; %n = multiply %narrow, %gamma"
        ))
    }

    /// `%name`, the product of `%n` with new weights.
    pub fn dense(&mut self, name: &str, n: i64) -> &mut Self {
        let Self { t, depth: k, stored, .. } = *self;
        let (codes, values) = match stored {
            Stored::Columns | Stored::Rows => {
                let axis = matches!(stored, Stored::Rows) as usize;
                self.parameters.push(format!("%{name}w: {t}{:?}", [[k, n], [n, k]][axis]));
                return self.add(format!("%{name} = dot %n, %{name}w left=[1] right=[{axis}]"));
            }
            Stored::Bytes => (format!("s8[{n},{},32]", k / 32), format!("%@v = convert %@c : f32[{n},{},32]", k / 32)),
            Stored::Nibbles => (
                format!("s32[{n},{},1]", k / 8),
                format!(
                    "%@i = iota : s32[8]; %@4 = const value=4 : s32[]; %@by = multiply %@i, %@4
                     %@m = right_shift %@c, %@by; %@15 = const value=15 : s32[]; %@f = bitwise_and %@m, %@15
                     %@8 = const value=8 : s32[]; %@d = subtract %@f, %@8; %@r = reshape %@d : s32[{n},{0},32]
                     %@v = convert %@r : f32[{n},{0},32]",
                    k / 32
                ),
            ),
        };
        self.parameters.push(format!("%{name}c: {codes}, %{name}s: f16[{n},{},1]", k / 32));
        let statements = format!(
            "{values}; %@t = convert %@s : f32[{n},{},1]; %@g = multiply %@v, %@t
             %@u = reshape %@g : f32[{n},{k}]; %@w = convert %@u : {t}[{n},{k}]; %@ = dot %n, %@w left=[1] right=[1]",
            k / 32
        );
        self.add(statements.replace('@', name))
    }

    /// `%{name}o`, which is `[rows, heads, 32]`, with pairs of features rotated: halves, or neighbours.
    fn rotate(&mut self, name: &str, heads: i64, by_halves: bool) -> &mut Self {
        let (t, rows) = (self.t, self.rows);
        let (pairs, one, axis, second) =
            if by_halves { ("2,16", "1,16", 2, "1,0") } else { ("16,2", "16,1", 3, "0,1") };
        self.parameters
            .push(format!("%{name}cos: {t}[{rows},1,{pairs}], %{name}sin: {t}[{rows},1,{pairs}]"));
        let statements = format!(
            "%@h = reshape %@ : {t}[{rows},{heads},{pairs}]; %@a = slice %@h : {t}[{rows},{heads},{one}]
             %@b = slice %@h starts=[0,0,{second}] : {t}[{rows},{heads},{one}]; %@minus = negate %@b
             %@turned = concatenate %@minus, %@a axis={axis}; %@p = multiply %@h, %@cos
             %@z = multiply %@turned, %@sin; %@e = add %@p, %@z; %@o = reshape %@e : {t}[{rows},{heads},32]"
        );
        self.add(statements.replace('@', name))
    }

    /// `%{name}new`, a cache with so many copies of each head of `source` at the position `%at`.
    pub fn cache(&mut self, name: &str, source: &str, heads: i64, copies: i64) -> &mut Self {
        let (t, rows) = (self.t, self.rows);
        self.parameters.push(format!("%{name}old: {t}[{rows},5,{heads},{copies},32]"));
        let statements = format!(
            "%@one = reshape %{source} : {t}[{rows},1,{heads},1,32]; %@0 = const value=0 : s32[]
             %@all = broadcast %@one : {t}[{rows},1,{heads},{copies},32]
             %@new = update_slice %@old, %@all, %@0, %at, %@0, %@0, %@0"
        );
        self.add(statements.replace('@', name))
    }

    pub fn returning(&self, results: &str) -> String {
        let Self { parameters, statements, .. } = self;
        format!(
            "graph main({}, %at: s32[]) {{\n{statements}return {results}\n}}",
            parameters.join(", ")
        )
    }

    pub fn attention_inputs(mut self, heads: i64, copies: i64, by_halves: bool) -> String {
        self.dense("q", heads * copies * 32).rotate("q", heads * copies, by_halves);
        self.dense("k", heads * 32).rotate("k", heads, by_halves).cache("k", "ko", heads, copies);
        self.dense("v", heads * 32).cache("v", "v", heads, copies).returning("%qo, %knew, %vnew")
    }

    pub fn gated_unit(mut self, features: i64) -> String {
        self.dense("up", features).dense("gate", features);
        self.add(
            "%open = sigmoid %gate; %silu = multiply %open, %gate; %y = multiply %silu, %up".into(),
        );
        self.returning("%y")
    }
}

pub const ALL: [Stored; 4] = [Stored::Columns, Stored::Rows, Stored::Bytes, Stored::Nibbles];

pub fn normed(t: &'static str, rows: i64, depth: i64, stored: Stored, is_centred: bool) -> Layer {
    let mut layer = Layer::new(t, rows, depth, stored);
    layer.norm(is_centred);
    layer
}
