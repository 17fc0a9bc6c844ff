//! Custom calls in graphs and plans. No code is loaded here, so any bytes will do.

use rexla_compile::{Target, compile, peak_bytes};
use rexla_ir::Plan;
use rexla_ir::syntax::parse;

const LIBRARY: &str = "entry=f library=0x01";
const PTX: &str = "entry=f ptx=0x20 grid=[2] block=[4,2]";

fn plan(text: &str, target: &Target) -> Plan {
    compile(&parse(text).unwrap(), target).unwrap()
}

fn single(attributes: &str) -> String {
    format!(
        "graph main(%x: f32[4]) {{
            %call = custom_call %x {attributes}
            %y = result %call index=0
            return %y
        }}"
    )
}

#[test]
fn the_text_form_prints_all_that_it_reads() {
    let rest = "results=[f32[4],u8[9]] zeroed=[1] parameters=[0x07000000,2,0,1]";
    for code in [LIBRARY, PTX, "entry=0x5f5a ptx=0x20 grid=[1] block=[1] guard=256 poison=7"] {
        let module = parse(&single(&format!("{code} {rest}"))).unwrap();
        assert!(parse(&module.to_string()).unwrap() == module, "{module}");
    }
}

#[test]
fn a_wrong_statement_is_refused_with_the_cause() {
    let header = |fields: &str| format!("entry=f library=0x7f454c46{}{fields}", "00".repeat(36));
    let sections_past_the_end = header(&format!("40{}40000100{}", "00".repeat(17), "0000"));
    for (attributes, cause) in [
        ("entry=f", "one of `ptx`, `cubin` and `library`"),
        ("entry=f library=0x01 ptx=0x20", "one of `ptx`, `cubin` and `library`"),
        ("entry=0x00 library=0x01", "not the name of an entry point"),
        ("entry=f library=0x01 grid=[1]", "has no attribute `grid`"),
        ("entry=f library=0x01 zeroed=[1]", "no result 1 to zero"),
        ("entry=f library=0x01 parameters=[2]", "no buffer 2"),
        ("entry=f library=0x01 parameters=[0x]", "has no bytes"),
        ("entry=f library=0x01 guard=8 poison=0", "no multiple of 256"),
        ("entry=f ptx=0x20 block=[1]", "`grid` needs one, two or three"),
        ("entry=f ptx=0x20 grid=[1,0] block=[1]", "extent of 0"),
        ("entry=f ptx=0x200020 grid=[1] block=[1]", "is not text"),
        ("entry=f cubin=0x20 grid=[1] block=[1]", "not an ELF file"),
        (&header(""), "cut short"),
        (&sections_past_the_end, "cut short"),
    ] {
        let error = parse(&single(&format!("{attributes} results=[f32[4]]"))).unwrap_err();
        assert!(error.0.contains(cause), "{attributes}: {error}");
    }
}

#[test]
fn equal_calls_are_merged_and_an_unused_one_is_dropped() {
    let text = format!(
        "graph main(%x: f32[4]) {{
            %a = custom_call %x {LIBRARY} results=[f32[4]]
            %b = custom_call %x {LIBRARY} results=[f32[4]]
            %other = custom_call %x {LIBRARY}02 results=[f32[4]]
            %unused = custom_call %x {LIBRARY}03 results=[f32[4]]
            %p = result %a index=0
            %q = result %b index=0
            %r = result %other index=0
            %s = result %unused index=0
            return %p, %q, %r
        }}"
    );
    assert_eq!(plan(&text, &Target::CPU).launches(), [1, 1]);
}

#[test]
fn scratch_memory_counts_towards_the_peak_and_zeros_take_one_kernel() {
    let of = |rest: &str| plan(&single(&format!("{PTX} {rest}")), &Target::GPU);
    let (plain, scratch) = (of("results=[f32[4]]"), of("results=[f32[4],u8[65536]]"));
    assert_eq!(peak_bytes(&scratch) - peak_bytes(&plain), 65536);
    assert_eq!(scratch.kernels.len(), 0);
    assert_eq!(of("results=[u8[]] zeroed=[0]").launches(), [1, 1]);
}

#[test]
fn a_call_stays_inside_its_loop_and_out_of_regions() {
    for (code, target) in [(LIBRARY, Target::CPU), (PTX, Target::GPU)] {
        let text = format!(
            "graph test(%sum: f32[], %x: f32[]) {{\n%go = less %sum, %x\nreturn %go\n}}
            graph body(%sum: f32[], %x: f32[]) {{
                %call = custom_call %x {code} results=[f32[]]
                %step = result %call index=0
                %next = add %sum, %step
                return %next, %x
            }}
            graph main(%sum: f32[], %x: f32[]) {{
                %loop = while %sum, %x test=@test body=@body
                %y = result %loop index=0
                return %y
            }}"
        );
        let plan = plan(&text, &target);
        assert_eq!(plan.launches_in_loops()[plan.kernels.len()..], [1]);
        assert!(plan.loops.is_empty());
    }
}
