//! Single instructions on the edge cases that the ISA spells out. `instructions.txt` has the cases.

use super::run;

pub fn register(bits: u32, index: usize) -> String {
    let family = match bits {
        1 => 'p',
        16 => 'h',
        32 => 'r',
        _ => 'l',
    };
    format!("%{family}{index}")
}

#[test]
fn instructions_give_the_results_that_the_isa_specifies() {
    let cases = include_str!("instructions.txt")
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    for case in cases {
        let (code, wanted) = case.split_once(" => ").unwrap();
        let (result, wanted) = wanted.split_once(' ').unwrap();
        let widen = match &result[..2] {
            "%p" => format!("selp.b64 %l7, 1, 0, {result};"),
            "%h" => format!("cvt.u64.u16 %l7, {result};"),
            "%r" => format!("cvt.u64.u32 %l7, {result};"),
            _ => format!("mov.b64 %l7, {result};"),
        };
        let words = run(&format!("{code}; {widen} st.global.b64 [%out], %l7;"), 2);
        assert_eq!(
            format!("{:X}", u64::from(words[1]) << 32 | u64::from(words[0])),
            wanted,
            "{code}"
        );
    }
}
