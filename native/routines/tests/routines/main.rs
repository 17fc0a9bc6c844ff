//! Each routine against its plain definition. Every call runs on one thread and on three, which
//! must give the same bits, and from a stack smaller than a dirty scheduler's.

mod fft;
mod linalg;
mod matrix;
mod numbers;
mod scan;
mod scatter;
mod sort;

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_collect_to_vec};
use rexla_host::vector::CacheLine;
use rexla_ir::routine::{Call, Routine};
use rexla_ir::{DType, TensorType};
use rexla_routines::{Error, Level, Prepared, Workers};

/// Of a dirty scheduler's 328 KiB, this leaves the rest to the VM and the executor.
const STACK_BYTES: usize = 192 << 10;

struct Tensor {
    ty: TensorType,
    words: Vec<u64>,
}

impl Tensor {
    fn new<T: Pod>(dtype: DType, dims: &[usize], data: &[T]) -> Self {
        let dims: Vec<i64> = dims.iter().map(|&dim| dim as i64).collect();
        let ty = TensorType::new(dtype, &dims);
        assert_eq!(size_of_val(data) as u64, ty.bytes());
        Self { ty, words: pod_collect_to_vec(data) }
    }

    fn data<T: Pod>(&self) -> &[T] {
        cast_slice(&cast_slice::<_, u8>(&self.words)[..self.ty.bytes() as usize])
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.words)[..self.ty.bytes() as usize]
    }
}

fn call(routine: Routine, args: &[&TensorType]) -> Call {
    let results = routine.result_types(args).unwrap();
    Call { routine, args: args.iter().map(|&ty| ty.clone()).collect(), results }
}

/// The results at the best level. AVX2 must give the same bits as AVX-512, NaN payloads aside.
fn run(routine: Routine, args: &[&Tensor]) -> Vec<Tensor> {
    let best = run_at(Level::best(), routine, args);
    if Level::best() == Level::Avx512 {
        for (best, other) in best.iter().zip(run_at(Level::Avx2, routine, args)) {
            let bits = |tensor: &Tensor| -> Vec<_> {
                let part = |x: f64| (!x.is_nan()).then_some(x.to_bits());
                tensor.numbers().iter().map(|z| [part(z.re), part(z.im)]).collect()
            };
            let is_same = best.data::<u8>() == other.data::<u8>() || bits(best) == bits(&other);
            assert!(is_same, "the level changed {routine:?}");
        }
    }
    best
}

fn run_at(level: Level, routine: Routine, args: &[&Tensor]) -> Vec<Tensor> {
    let call = call(routine, &args.iter().map(|arg| &arg.ty).collect::<Vec<_>>());
    let in_place = args.len() - call.inputs().len();
    // Results start with different leftovers, so an element that is never written shows.
    let once = |prepared: &Prepared, workers: Workers, leftover| {
        let blank = |ty: &TensorType| Tensor {
            ty: ty.clone(),
            words: vec![leftover; ty.bytes().div_ceil(8) as usize],
        };
        let mut results: Vec<Tensor> = call.results.iter().map(blank).collect();
        if in_place > 0 {
            results[0].words.clone_from(&args[0].words);
        }
        let inputs: Vec<&[u8]> = args[in_place..].iter().map(|arg| arg.data()).collect();
        let mut outputs: Vec<&mut [u8]> = results.iter_mut().map(Tensor::bytes_mut).collect();
        // Threads work in lent memory, and a lone one in its own.
        let lent = if workers.threads > 1 { prepared.scratch_bytes(workers.threads) } else { 0 };
        let mut lent = vec![CacheLine::ZERO; lent / size_of::<CacheLine>()];
        cast_slice_mut(&mut lent).fill(u8::MAX);
        prepared.run_in(&inputs, &mut outputs, cast_slice_mut(&mut lent), workers).unwrap();
        results
    };
    let twice = || {
        let prepared = Prepared::new(&call, level).unwrap();
        // A fine grain, so that small operands are shared too.
        let three = Workers { grain: 1 << 15, ..Workers::spawned(3) };
        [once(&prepared, Workers::SERIAL, 1), once(&prepared, three, u64::MAX)]
    };
    let [alone, shared] = std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
        builder.spawn_scoped(scope, twice).unwrap().join().unwrap()
    });
    for (alone, shared) in alone.iter().zip(&shared) {
        assert!(alone.data::<u8>() == shared.data::<u8>(), "threads changed {call:?}");
    }
    alone
}

#[test]
fn wrong_types_and_buffers_are_errors() {
    let mut call = call(Routine::Argsort { count: 1 }, &[&TensorType::new(DType::U32, &[2])]);
    let prepared = Prepared::new(&call, Level::best()).unwrap();
    let (keys, mut position) = ([0u32; 3], [0i32]);
    let keys: &[u8] = cast_slice(&keys);
    for inputs in [&[keys][..], &[&keys[1..9]], &[]] {
        let outcome = prepared.run(inputs, &mut [cast_slice_mut(&mut position)], Workers::SERIAL);
        assert_eq!(outcome, Err(Error::Invalid("the buffers do not fit rank_keys".into())));
    }
    call.results[0].dims[0] = 2;
    assert!(matches!(Prepared::new(&call, Level::best()), Err(Error::Invalid(_))));
}

/// Only x86-64's baseline rounds between a multiply and an add, which shows that it is what ran.
#[test]
fn a_routine_runs_at_the_level_that_it_is_given() {
    let data = numbers::random(&mut fastrand::Rng::with_seed(1), 70 * 70);
    let a = Tensor::rounded(DType::F64, &[70, 70], &data);
    for routine in [Routine::Qr { complete: false }, Routine::Lu, Routine::Fft { inverse: false }] {
        let last = |level| run_at(level, routine, &[&a]).pop().unwrap().numbers();
        let (best, baseline) = (last(Level::best()), last(Level::Baseline));
        assert_eq!(best != baseline, Level::Avx2.is_available(), "{routine:?}");
        assert!(best.iter().zip(&baseline).all(|(x, y)| (x - y).norm() < 1e-10), "{routine:?}");
    }
}
