//! Independent maps in one launch.

use rexla_dev::Case;
use rexla_dev::data::Values;
use rexla_ir::kernel::Skeleton;
use rexla_ptx::Gpu;

use crate::{check, subjects};

/// Each member has a length and statements from `%x` and the shared scalar `%rate` to `%y`.
fn bundle(members: &[(i64, &str)]) -> Case {
    let (mut parameters, mut body, mut results) = (String::new(), String::new(), Vec::new());
    for (at, (length, statements)) in members.iter().enumerate() {
        parameters += &format!(", %x{at}: f32[{length}]");
        let statements = statements.replace(';', "\n") + "\n";
        body += &["%x", "%t", "%y"]
            .iter()
            .fold(statements, |text, name| text.replace(name, &format!("{name}{at}")));
        results.push(format!("%y{at}"));
    }
    let text =
        format!("graph main(%rate: f32[]{parameters}) {{\n{body}return {}\n}}", results.join(", "));
    Case::parse(&text, Values::Ordinary).unwrap()
}

/// The text of a graph that is one bundle.
fn text(case: &Case) -> String {
    let executable = subjects()[1].client.compile(&case.module).unwrap();
    let [fused] = &executable.plan().kernels[..] else { panic!("not one kernel: {}", case.module) };
    assert_eq!(fused.kernel.skeleton, Skeleton::Bundle);
    rexla_ptx::emit(&fused.kernel, &Gpu::typical((9, 0), (13, 0))).unwrap().launches[0]
        .text
        .to_string()
}

const DECAY: &str = "%t = multiply %x, %rate; %y = subtract %x, %t";

#[test]
fn each_member_has_its_own_length_buffers_and_body() {
    let case = bundle(&[
        (5000, DECAY),
        (3, "%y = negate %x"),
        (2, DECAY),
        (700, "%t = multiply %x, %rate; %y = subtract %t, %x"),
        (2048, DECAY),
        (9, "%t = multiply %x, %x; %y = subtract %x, %t"),
        (77, DECAY),
        (2049, "%y = abs %x"),
        (31, "%t = const value=2 : f32[]; %y = multiply %x, %t"),
        (32, "%t = const value=3 : f32[]; %y = multiply %x, %t"),
        (1025, "%y = negate %x"),
    ]);
    text(&case);
    check(&case);
}

#[test]
fn members_with_one_body_share_its_text_whatever_their_lengths() {
    let of =
        |lengths: &[i64]| text(&bundle(&lengths.iter().map(|&n| (n, DECAY)).collect::<Vec<_>>()));
    assert_eq!(of(&[2, 3, 4]), of(&[9, 77, 4096]));
    let stores = |lengths: Vec<i64>| of(&lengths).matches("st.global").count();
    assert_eq!(stores((2..20).collect()), stores(vec![5, 6]));
}
