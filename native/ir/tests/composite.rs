//! What the composite statements refuse, and what they leave of themselves in a graph.

use rexla_ir::Module;
use rexla_ir::syntax::parse;

fn module(statement: &str) -> Result<Module, String> {
    let text = format!(
        "graph join(%x: f32[], %y: f32[]) {{\n%z = add %x, %y\nreturn %z\n}}\n\
         graph main(%scalar: f32[], %vector: f32[3], %square: f32[3,3], %wide: f32[2,3], \
         %at: s32[2,1], %z: c64[3]) {{\n%r = {statement}\nreturn %r\n}}"
    );
    parse(&text).map_err(|error| error.to_string())
}

fn ops(statement: &str) -> Vec<&'static str> {
    let module = module(statement).unwrap();
    module.entry().nodes().map(|(_, node)| node.op.name()).filter(|&op| op != "parameter").collect()
}

#[test]
fn operands_that_do_not_fit_are_named() {
    for (statement, cause) in [
        ("sort %scalar", "has no axis 0"),
        ("sort %z", "is not defined for c64"),
        ("sort %vector count=4", "cannot take 4 of 3"),
        ("cumulative %wide axis=2", "has no axis 2"),
        ("fft %vector length=-9223372036854775808", "`length` must be from 1"),
        ("take_along_axis %square, %at", "differ beyond axis 1"),
        ("take_along_axis %square, %square", "not integers"),
        ("indexed_add %scalar, %at, %vector", "the last axis of s32[2,1] must have 0"),
        ("indexed_add %square, %at, %square", "do not fit"),
        ("indexed_put %square, %at, %wide axes=[2]", "has no axis 2"),
        ("indexed_put %square, %vector, %wide", "not a matrix of integers"),
        ("window_scatter_max %vector, %vector, %scalar sizes=[2]", "not f32[2]"),
        ("window_scatter_min %vector, %vector, %scalar sizes=[1,1]", "needs 1 window sizes"),
        ("triangular_solve %square, %wide", "is no right-hand side"),
        ("solve %square, %scalar", "is no right-hand side"),
        ("determinant %wide", "is not a square matrix"),
        ("reduce %wide, %vector function=@join", "must be a scalar"),
        ("reduce %wide, %scalar function=@join axes=[2]", "has no axis 2"),
        ("reduce %z, %scalar function=@join", "the function graph takes"),
        ("window_reduce %vector, %scalar function=@join sizes=[4]", "does not fit"),
    ] {
        let message = module(statement).expect_err(statement);
        assert!(message.contains(cause), "{statement}: {message}");
    }
}

#[test]
fn a_transform_looks_through_a_conversion_to_complex() {
    let text = "graph main(%x: s32[3]) {\n%z = convert %x : c128[3]\n%r = fft %z\nreturn %r\n}";
    let module = parse(text).unwrap();
    let (_, transform) = module.entry().nodes().last().unwrap();
    assert_eq!(module.entry().node(transform.args[0]).ty.to_string(), "f64[3]");
    assert_eq!(transform.ty.to_string(), "c128[3]");
}

#[test]
fn a_plain_form_adds_only_its_routine() {
    assert_eq!(ops("fft %z inverse=true"), ["fft"]);
    assert_eq!(ops("fft %vector"), ["fft"]);
    assert_eq!(ops("cumulative %wide op=sum axis=0"), ["scan"]);
    assert_eq!(ops("triangular_solve %square, %square lower=true"), ["triangular_solve"]);
}
