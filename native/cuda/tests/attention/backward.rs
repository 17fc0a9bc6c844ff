//! Attention with its gradient, as Nx traces it. The backward pass is `f32` whatever the layer's type.

use super::heads::Heads;

impl Heads {
    /// The text of a graph that returns some of `%y`, `%dq`, `%dk`, `%dv`, and `%dx`, which is the
    /// gradient of the logits. Its last parameter is the cotangent.
    pub fn with_gradient(&self, returned: &str) -> String {
        let Self { batch, queries, keys, depth, precision, .. } = *self;
        let all = self.heads * self.group;
        let wide = |rows: i64, columns: i64| format!("f32[{batch},{all},{rows},{columns}]");
        let (scores, rows) = (wide(queries, keys), wide(queries, 1));
        let batched = format!("left_batch=[0,1] right_batch=[0,1] precision={precision}");
        let dropout = format!("%raise = convert %factor : {scores}; %dp = multiply %dw, %raise");
        let (dropout, dp) = if self.has_dropout { (&*dropout, "%dp") } else { ("", "%dw") };
        let statements = format!(
            "{}; %qw = convert %qt : {}; %kw = convert %kr : {2}; %vw = convert %vr : {2};
             %ew = convert %e : {scores}; %tw = convert %tk : {rows}; %ww = convert %w : {scores};
             %dw = dot %g, %vw left=[3] right=[3] {batched}; {dropout};
             %terms = multiply {dp}, %ew; %sum = sum %terms axes=[3]; %dr = reshape %sum : {rows};
             %slope = divide %r, %tk; %minus = negate %slope; %minusw = convert %minus : {rows};
             %dt = multiply %dr, %minusw; %direct = divide {dp}, %tw; %de = add %direct, %dt;
             %dx = multiply %de, %ew; %scalew = convert %scale : f32[]; %ds = multiply %scalew, %dx;
             %dq = dot %ds, %kw left=[3] right=[2] {batched};
             %dk = dot %ds, %qw left=[2] right=[2] {batched};
             %dv = dot %ww, %g left=[2] right=[2] {batched}",
            self.statements(),
            wide(queries, depth),
            wide(keys, depth),
        );
        format!(
            "graph main({}, %g: {}) {{\n{}\nreturn {returned}\n}}",
            self.parameters(),
            wide(queries, depth),
            statements.replace(';', "\n")
        )
    }
}
