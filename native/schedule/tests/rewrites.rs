//! Each rewrite gives kernels that pass the verifier, and that the interpreter runs to the same results.

use std::sync::Arc;

use rexla_compile::{Target, compile};
use rexla_dev::Interpreter;
use rexla_ir::kernel::{Role, renumber_values};
use rexla_ir::{Kernel, Literal, Number};
use rexla_runtime::{CodeCache, Device};
use rexla_schedule::{Attention, Conv, Gemm, Relayout, Span, Staged, Transpose, Window};

/// The one kernel of a graph whose statements are parted by `;`.
fn kernel(parameters: &str, statements: &str) -> Kernel {
    let text =
        format!("graph main({parameters}) {{\n{}\nreturn %y\n}}", statements.replace(';', "\n"));
    let plan = compile(&rexla_ir::syntax::parse(&text).unwrap(), &Target::GPU).unwrap();
    assert_eq!(plan.kernels.len(), 1, "{text}");
    (*plan.kernels[0].kernel).clone()
}

fn assert_sound(kernel: &Kernel) {
    kernel.verify().unwrap_or_else(|error| panic!("{error}\n{kernel}"));
    let mut minimal = kernel.clone();
    renumber_values(&mut minimal);
    assert_eq!(minimal.values.len(), kernel.values.len(), "dead or repeated values in\n{kernel}");
}

/// The elements that `kernels` leave in the results of `original`, as text so that NaN equals NaN.
/// Inputs are small integers, which add exactly in any order, and `special` in one place of each.
fn run(original: &Kernel, kernels: &[Kernel], special: f64) -> String {
    let (device, mut rng) = (Interpreter::default(), fastrand::Rng::with_seed(1));
    let buffers = &kernels.iter().max_by_key(|it| it.buffers.len()).unwrap().buffers;
    let size = |at: usize| buffers[at].elements as usize * buffers[at].dtype.bytes();
    let reserve = |at| device.reserve(size(at) as u64).unwrap().unwrap();
    let addresses: Vec<u64> = (0..buffers.len()).map(reserve).collect();
    let mut results = Vec::new();
    // SAFETY: each buffer has its kernel's size, and is read only once it has been written.
    unsafe {
        for (buffer, &to) in original.buffers.iter().zip(&addresses).filter(|it| !it.0.written) {
            let number = |at| if at == 7 { special } else { rng.i8(-3..4).into() };
            let literal = |it| Literal::new(buffer.dtype, Number::Float(it)).to_bytes();
            let data: Vec<u8> = (0..buffer.elements).map(number).flat_map(literal).collect();
            device.write(to, &data).unwrap();
        }
        for kernel in kernels {
            assert_sound(kernel);
            let program = device.load(&[Arc::new(kernel.clone())], &CodeCache::Off).unwrap();
            program[0].launch(&addresses[..kernel.buffers.len()]).unwrap();
        }
        for at in (0..original.buffers.len()).filter(|&at| original.buffers[at].written) {
            let mut bytes = vec![0; size(at)];
            device.read(addresses[at], &mut bytes).unwrap();
            results.extend(bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)));
        }
    }
    format!("{results:?}")
}

fn assert_same(original: &Kernel, rewritten: &[Kernel], special: f64) {
    let wanted = run(original, std::slice::from_ref(original), special);
    assert_eq!(run(original, rewritten, special), wanted, "{original}");
}

fn in_order(Staged { before, kernel }: Staged) -> Vec<Kernel> {
    before.into_iter().chain([kernel]).collect()
}

#[test]
fn phases_skip_the_zeros_and_keep_their_nans() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut split = 0;
    for _ in 0..60 {
        let [window, gap, low, dilations] =
            [1..5, 0..4, 0..3, 1..4].map(|range| [(); 2].map(|()| rng.i64(range.clone())));
        let (high, strides) = ([0, 1].map(|at| window[at] * dilations[at]), [1, rng.i64(1..3)]);
        let groups = rng.i64(1..3);
        let whole = kernel(
            &format!(
                "%x: f32[1,4,5,4], %w: f32[32,{},{},{}], %b: f32[]",
                4 / groups,
                window[0],
                window[1]
            ),
            &format!(
                "%c = conv %x, %w feature_groups={groups} interior={gap:?} low={low:?} high={high:?} \
                   dilations={dilations:?} strides={strides:?}
                 %y = add %c, %b"
            ),
        );
        let Some(conv) = Conv::dilated(Gemm::new(&whole)) else { continue };
        assert_same(&whole, &conv.phases(), 2.0);
        let work: i64 = conv.phases().iter().map(|it| it.flops() as i64 / 2).sum();
        split += usize::from(2 * work <= Gemm::new(&whole).multiplications());
        let (skipped, phases) = conv.exact_phases();
        assert_same(&whole, &skipped.into_iter().chain(phases).collect::<Vec<_>>(), f64::INFINITY);
    }
    assert!(split >= 30, "only {split} were worth splitting");
}

#[test]
fn a_packed_operand_is_a_plain_load() {
    let whole = kernel(
        "%a: f32[2,5,7], %b: f32[2,7,6]",
        "%n = negate %a; %y = dot %n, %b left=[2] right=[1] left_batch=[0] right_batch=[0]",
    );
    let (gemm, [side, depth]) =
        (Gemm::new(&whole), [Role::Left, Role::Inner].map(|it| Span::of(&whole, it)));
    for lines in [[&side, &depth], [&depth, &side]] {
        let packed = gemm.pack(gemm.operands[0], lines, 4);
        assert!(packed.kernel.value(Gemm::new(&packed.kernel).operands[0]).scalar.is_direct_load());
        assert_same(&whole, &in_order(packed), 2.0);
    }
}

#[test]
fn channels_move_last_in_both_operands() {
    let whole =
        kernel("%x: f32[2,8,5,6], %w: f32[4,8,3,3]", "%y = conv %x, %w low=[1,1] high=[1,1]");
    let staged = Gemm::new(&whole).with_channels_last().unwrap();
    assert!(staged.before.len() == 2 && staged.before.iter().all(|it| Transpose::of(it).is_some()));
    assert_same(&whole, &in_order(staged), 2.0);
}

#[test]
fn the_parts_of_a_split_sum_cover_it() {
    let whole = kernel(
        "%a: f32[2,3,300], %b: f32[2,300,4], %c: f32[4]",
        "%d = dot %a, %b left=[2] right=[1] left_batch=[0] right_batch=[0]; %y = add %d, %c",
    );
    let split = Gemm::new(&whole).split_k(3);
    let partial = split.partial();
    assert_sound(partial.kernel);
    assert_sound(&split.join);
    let firsts = (0..partial.batches()).map(|entry| partial.first_term(&entry.into()).offset());
    assert_eq!((firsts.collect(), partial.terms()), (vec![0, 0, 128, 128, 256, 256], 128));
}

#[test]
fn grouped_heads_become_rows() {
    let whole = kernel(
        "%q: f32[2,3,5,8], %k: f32[2,6,8], %v: f32[2,6,4]",
        "%ks = broadcast %k axes=[0,2,3] : f32[2,3,6,8]; %vs = broadcast %v axes=[0,2,3] : f32[2,3,6,4]
         %s = dot %q, %ks left=[3] right=[3] left_batch=[0,1] right_batch=[0,1]
         %m = reduce_max %s axes=[3]; %ms = broadcast %m axes=[0,1,2] : f32[2,3,5,6]
         %d = subtract %s, %ms; %e = exp %d
         %t = sum %e axes=[3]; %ts = broadcast %t axes=[0,1,2] : f32[2,3,5,6]; %p = divide %e, %ts
         %y = dot %p, %vs left=[3] right=[2] left_batch=[0,1] right_batch=[0,1]",
    );
    let grouped = Attention::new(&whole).with_groups_as_rows();
    let Attention { batches, rows, .. } = Attention::new(&grouped);
    assert_eq!([batches, rows], [2, 15]);
    assert_same(&whole, &[grouped], 2.0);
}

#[test]
fn a_window_unrolls_to_a_map() {
    for statements in [
        "%y = sum %x axes=[0,2]",
        "%m = reduce_max %x axes=[0,2]; %ms = broadcast %m axes=[1] : f32[3,40,2]; %y = subtract %x, %ms",
    ] {
        let whole = kernel("%x: f32[3,40,2]", statements);
        let map = Window::of(&whole).unwrap().unrolled();
        assert!(map.passes().is_empty());
        assert_same(&whole, &[map], f64::NAN);
    }
}

#[test]
fn any_lanes_give_the_same_sums() {
    let conv = |attributes: &str| format!("%c = conv %x, %w {attributes}; %y = add %c, %b");
    let pool = "%p = pad %x, %b low=[0,0,1,2] high=[0,0,2,0]
                %v = window %p sizes=[1,1,3,4] strides=[1,1,2,3]; %y = reduce_max %v axes=[4,5,6,7]";
    let bodies = [
        conv("strides=[2,3] low=[1,2] high=[2,0]"),
        conv("dilations=[2,1] strides=[3,1] low=[0,-1]"),
        conv("interior=[1,2] low=[2,2] strides=[3,2]"),
        "%r = reverse %x axes=[3]; %y = conv %r, %w".into(),
        "%t = transpose %x axes=[3,1,0,2]; %s = multiply %t, %t; %y = sum %s axes=[0,2]".into(),
        pool.into(),
        "%t = transpose %x axes=[3,1,0,2]; %a = argmax %t axis=1 : s32[8,2,7]; %y = convert %a : f32[8,2,7]".into(),
        "%v = window %x sizes=[1,1,3,4]; %f = broadcast %w axes=[0,1,6,7] : f32[2,3,5,5,1,1,3,4]
         %d = subtract %v, %f; %s = abs %d; %y = sum %s axes=[6,7]"
            .into(),
    ];
    for body in bodies {
        let whole = kernel("%x: f32[2,3,7,8], %w: f32[2,3,3,4], %b: f32[]", &body);
        let view = Relayout::of(&whole).unwrap();
        for lead in 0..whole.axes.len() {
            let others: Vec<usize> = view.side(lead).iter().filter(|&it| it != lead).collect();
            for count in 0..=others.len() {
                let lanes = [&[lead], &others[others.len() - count..]].concat();
                assert_same(&whole, &view.with_lanes(&lanes), f64::INFINITY);
            }
        }
    }
}

#[test]
fn a_window_along_the_lanes_is_not_copied_for_each_tap() {
    let whole = kernel("%x: f32[1,1,1000], %w: f32[1,1,9]", "%y = conv %x, %w strides=[2] low=[4]");
    let stages = Relayout::of(&whole).unwrap().with_lanes(&[0]);
    assert_eq!(stages[0].bytes_written(), 4 * 1004);
}
