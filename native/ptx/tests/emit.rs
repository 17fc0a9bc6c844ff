//! What the text and the launch shape must look like. `rexla-cuda` and `rexla-dev` test results.

use rexla_compile::{Target, compile};
use rexla_ir::Kernel;
use rexla_ptx::{Argument, Error, Gpu, Launch, Options};

const AMPERE: Gpu = Gpu::typical((8, 0), (12, 4));

/// The one kernel of a graph whose statements, parted by `;`, end with `%y`.
fn kernel(parameters: &str, statements: &str) -> Kernel {
    let text =
        format!("graph main({parameters}) {{\n{}\nreturn %y\n}}", statements.replace(';', "\n"));
    let plan = compile(&rexla_ir::syntax::parse(&text).unwrap(), &Target::GPU).unwrap();
    assert_eq!(plan.kernels.len(), 1, "{text}");
    Kernel::clone(&plan.kernels[0].kernel)
}

fn emit_with(kernel: &Kernel, gpu: &Gpu, options: Options) -> Result<Launch, Error> {
    Ok(rexla_ptx::emit_with(kernel, gpu, options)?.launches.remove(0))
}

fn emit(kernel: &Kernel, gpu: &Gpu) -> Result<Launch, Error> {
    emit_with(kernel, gpu, Options::default())
}

fn ptx(parameters: &str, statements: &str) -> Launch {
    emit(&kernel(parameters, statements), &AMPERE).unwrap()
}

fn product(m: i64, k: i64, n: i64) -> Launch {
    ptx(
        &format!("%a: f32[{m},{k}], %b: f32[{k},{n}]"),
        "%y = dot %a, %b left=[1] right=[0] precision=highest",
    )
}

fn count(emitted: &Launch, instruction: &str) -> usize {
    emitted.text.matches(instruction).count()
}

#[test]
fn the_header_asks_for_no_more_than_the_instructions_need() {
    let cases = [
        ("%y = negate %x", "4.0 sm_50", "4.0 sm_50"),
        ("%y = sum %x", "6.0 sm_50", "6.0 sm_50"),
        ("%y = convert %x : bf16[999]", "4.0 sm_50", "7.0 sm_80"),
        ("%y = reduce_max %x", "6.0 sm_50", "7.0 sm_80"),
    ];
    for (statement, before_ampere, since) in cases {
        for capability in [(5, 0), (7, 5), (8, 0), (12, 0), (99, 9)] {
            let gpu = Gpu::typical(capability, (11, 4));
            let text = emit(&kernel("%x: f32[999]", statement), &gpu).unwrap().text;
            let wanted = if capability < (8, 0) { before_ampere } else { since };
            let header = format!(".version {}\n", wanted.replace(' ', "\n.target "));
            assert!(text.starts_with(&header) && text.is_ascii(), "{capability:?}\n{text}");
        }
    }
}

#[test]
fn old_hardware_and_invalid_kernels_are_refused() {
    let mut negate = kernel("%x: f32[9]", "%y = negate %x");
    let refusal = |kernel: &Kernel, gpu| emit(kernel, &gpu).unwrap_err().to_string();
    assert!(refusal(&negate, Gpu { capability: (3, 7), ..AMPERE }).contains("capability 3.7"));
    assert!(refusal(&negate, Gpu { cuda: (11, 3), ..AMPERE }).contains("CUDA 11.3"));
    negate.buffers.resize(600, negate.buffers[0]);
    assert!(refusal(&negate, AMPERE).contains("601 parameters"));
    negate.values.reverse();
    assert!(refusal(&negate, AMPERE).contains("invalid kernel"));
}

#[test]
fn flat_kernels_of_every_size_share_one_text() {
    let scale = |dims| ptx(&format!("%x: f32[{dims}], %s: f32[]"), "%y = multiply %x, %s");
    for (dims, elements) in [("2", 2), ("7,11", 77), ("4096", 4096), ("5000000001", 5000000001)] {
        assert_eq!(scale(dims).text, scale("3").text);
        assert_eq!(scale(dims).arguments.last(), Some(&Argument::Scalar(elements)));
    }
}

#[test]
fn the_number_of_rows_is_a_parameter() {
    let centred = "%s = sum %x axes=[1]; %k = broadcast %s axes=[0] : X; %y = subtract %x, %k";
    for statements in ["%y = add %x, %b", "%y = reduce_max %x axes=[1]", centred] {
        let of = |rows| {
            let x = format!("f32[{rows},768]");
            ptx(&format!("%x: {x}, %b: f32[768]"), &statements.replace('X', &x)).text
        };
        assert_eq!([of(2), of(9000)], [of(37), of(100_003)], "{statements}");
    }
}

#[test]
fn routines_of_every_size_share_a_few_texts() {
    let cases = [
        ("%x: u32[N]", "rank_keys %x count=N", 2),
        ("%x: u32[3,N]", "rank_keys %x count=50", 3),
        ("%x: f32[N,64]", "scan %x op=sum axis=0", 1),
        (
            "%x: f32[30522,768], %at: s64[N], %new: f32[N,768]",
            "scatter_rows %x, %at, %new add=true",
            3,
        ),
    ];
    for (parameters, statement, most) in cases {
        let mut texts = std::collections::HashSet::new();
        for length in ["50257", "65536", "150000"] {
            let text = format!("graph main({parameters}) {{\n%y = {statement}\nreturn %y\n}}");
            let module = rexla_ir::syntax::parse(&text.replace('N', length)).unwrap();
            let plan = compile(&module, &Target::GPU).unwrap();
            let call = plan.own_routines().next().unwrap();
            let emitted = rexla_ptx::emit_routine(call, &AMPERE, Options::default()).unwrap();
            texts.extend(emitted.unwrap().launches.into_iter().map(|launch| launch.text));
        }
        assert!(texts.len() <= most, "{statement} has {} texts", texts.len());
    }
}

#[test]
fn aligned_accesses_take_sixteen_bytes() {
    let cases = [
        ("%x: f32[99,64], %b: f32[64]", "%y = add %x, %b"),
        ("%x: u8[99,64], %b: u8[64]", "%y = add %x, %b"),
        ("%x: f64[99,64]", "%y = reverse %x"),
        ("%x: f32[100,64]", "%y = transpose %x"),
        ("%x: bf16[99,64]", "%y = pad %x, %z low=[1,8] high=[0,16]"),
        ("%x: f32[512,128], %w: f32[512,128]", "%y = dot %x, %w left=[1] right=[1]"),
        (
            "%x: f32[2,9,9,64], %w: f32[3,3,1,64]",
            "%i = transpose %x axes=[0,3,1,2]; %k = transpose %w axes=[3,2,0,1]
             %c = conv %i, %k feature_groups=64; %y = transpose %c axes=[0,2,3,1]",
        ),
    ];
    for (parameters, statement) in cases {
        let emitted = ptx(parameters, &format!("%z = const value=0 : bf16[]; {statement}"));
        for access in ["ld.global.nc.", "st.global."] {
            let wide = ["v4.u32", "v2.u64"].map(|form| count(&emitted, &format!("{access}{form}")));
            assert_eq!(count(&emitted, access), wide[0] + wide[1], "{}", emitted.text);
            assert!(count(&emitted, access) > 0);
        }
    }
    for axis in [0, 1] {
        let emitted = ptx("%x: f32[4096,4096]", &format!("%y = sum %x axes=[{axis}]"));
        assert_eq!((count(&emitted, "ld.global"), count(&emitted, "ld.global.nc.v4")), (8, 8));
    }
}

#[test]
fn a_short_row_is_read_once_and_a_long_one_in_a_loop() {
    let centred = |length| {
        let statements =
            "%s = sum %x axes=[1]; %k = reshape %s : f32[4096,1]; %y = subtract %x, %k";
        ptx(&format!("%x: f32[4096,{length}]"), statements)
    };
    let short = centred(384);
    assert_eq!(
        ["ld.global", "st.global", "nounroll", "bar.sync"].map(|x| count(&short, x)),
        [3, 3, 0, 0]
    );
    assert_eq!(count(&centred(60000), "nounroll"), 2);
}

#[test]
fn indices_are_wide_only_if_they_must_be_or_are_asked_to_be() {
    let biased = |rows| kernel(&format!("%x: f32[{rows},1000], %b: f32[1000]"), "%y = add %x, %b");
    let is_wide = |rows, wide_indices| {
        count(
            &emit_with(&biased(rows), &AMPERE, Options { wide_indices, ..Options::default() })
                .unwrap(),
            "mad.lo.s64",
        ) > 0
    };
    assert_eq!(
        [is_wide(2_000_000, false), is_wide(2_200_000, false), is_wide(9, true)],
        [false, true, true]
    );
}

#[test]
fn a_product_does_little_work_beyond_its_shape() {
    // So shallow that there is no loop, and each instruction runs once in each thread.
    for (m, k, n) in [(12, 8, 1536), (4096, 8, 4096), (1536, 8, 12), (1, 2, 4096), (3, 2, 4096)] {
        let emitted = product(m, k, n);
        let done = count(&emitted, "fma.rn") as u64 * emitted.blocks * u64::from(emitted.threads);
        let needed = (m * k * n) as u64;
        assert!((needed..needed * 3 / 2).contains(&done), "{m}x{k}x{n} does {done}");
    }
    assert_eq!(product(4096, 4096, 4096).blocks, 32 * 32);
}

#[test]
fn a_heavy_body_is_not_copied() {
    let chain: String = (0..12).map(|at| format!("%v{} = tan %v{at};", at + 1)).collect();
    let heavy = |parameters, first: &str| {
        let emitted = ptx(parameters, &format!("%v0 = {first}; {chain} %y = negate %v12"));
        emitted.text.lines().count()
    };
    let once = heavy("%x: f32[]", "abs %x");
    assert!(heavy("%x: f32[4096]", "abs %x") < once * 3 / 2);
    for precision in ["highest", "default"] {
        let dot = format!("dot %x, %x left=[1] right=[0] precision={precision}");
        assert!(heavy("%x: f32[4096,4096]", &dot) < once * 3 / 2 + 1500);
    }
}
