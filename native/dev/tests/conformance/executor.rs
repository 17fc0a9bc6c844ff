//! Runs that are suspended, dropped, answered, refused and starved, on every device.

use std::time::Duration;

use rexla_dev::data::Values;
use rexla_dev::{Subject, devices};
use rexla_runtime::{Buffer, Error, Progress, Run};

use crate::{case, graph};

/// Counts from `%from` until it reaches `%to`, and doubles a vector on each iteration.
const DOUBLING: &str = "
    graph test(%i: s64[], %to: s64[], %x: s32[3]) {
        %going = not_equal %i, %to
        return %going
    }
    graph body(%i: s64[], %to: s64[], %x: s32[3]) {
        %one = const value=1 : s64[]
        %next = add %i, %one
        %twice = add %x, %x
        return %next, %to, %twice
    }
    graph main(%from: s64[], %to: s64[], %x: s32[3]) {
        %loop = while %from, %to, %x test=@test body=@body
        %y = result %loop index=2
        return %y
    }
    # input 0: 0
    # input 2: 1 2 3
";

/// Asks the host for a vector in return for `2x`, and adds `x` to it.
const ASKING: &str = "
    graph main(%x: s32[3]) {
        %twice = add %x, %x
        %call = host_call %twice id=7 results=[s32[3]]
        %answer = result %call index=0
        %y = add %answer, %x
        return %y
    }
    # input 0: 1 2 3
";

fn start(device: &Subject, text: &str) -> Run {
    let case = case(text, Values::Small);
    let executable = device.client.compile(&case.module).unwrap();
    Run::new(executable, device.upload(&case.inputs).unwrap()).unwrap()
}

fn doubling(device: &Subject, iterations: i64) -> Run {
    start(device, &format!("{DOUBLING}# input 1: {iterations}"))
}

fn ints(buffer: &Buffer) -> Vec<i32> {
    buffer.to_vec().unwrap().as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)).collect()
}

fn finish(mut run: Run) -> Vec<Buffer> {
    let Ok(Progress::Done(outputs)) = run.advance(Duration::MAX) else { panic!("not done") };
    outputs
}

fn refusal<T>(result: Result<T, Error>) -> String {
    let Err(Error::Invalid(message)) = result else { panic!("not refused as invalid") };
    message
}

fn in_use(device: &Subject) -> u64 {
    device.client.memory_statistics().in_use
}

#[test]
fn a_run_yields_and_resumes() {
    // With full budgets the loop is a region, and ends within its first time slice.
    for device in rexla_dev::subjects().into_iter().filter(|it| !it.name.contains(", fused")) {
        let (mut run, mut yields) = (doubling(&device, 10), 0);
        let outputs = loop {
            match run.advance(Duration::ZERO).unwrap() {
                Progress::Done(outputs) => break outputs,
                Progress::Yield => yields += 1,
                Progress::Call { .. } => panic!("there is no host call"),
            }
        };
        let least = if device.name.ends_with("unfused") { 10 } else { 2 };
        assert!(yields >= least, "{}: {yields} yields", device.name);
        assert_eq!(ints(&outputs[0]), [1024, 2048, 3072], "{}", device.name);
        assert_eq!(refusal(run.advance(Duration::MAX)), "the run is over");
    }
}

#[test]
fn dropping_an_endless_run_frees_its_memory() {
    for device in devices() {
        drop(doubling(&device, -1));
        let before = in_use(&device);
        for steps in 0..12 {
            let mut run = doubling(&device, -1);
            assert!((0..steps).all(|_| matches!(run.advance(Duration::ZERO), Ok(Progress::Yield))));
            assert!(in_use(&device) > before);
            drop(run);
            assert_eq!(in_use(&device), before, "{} after {steps} steps", device.name);
        }
        assert_eq!(ints(&finish(doubling(&device, 2))[0]), [4, 8, 12], "{}", device.name);
    }
}

#[test]
fn a_loop_does_not_grow_with_its_iterations() {
    for device in devices() {
        let [few, many] = [3, 200].map(|iterations| {
            finish(doubling(&device, iterations));
            device.client.memory_statistics().peak_in_use
        });
        assert_eq!(few, many, "{}", device.name);
    }
}

#[test]
fn a_host_call_may_use_the_device_and_may_answer_again() {
    for device in devices() {
        let mut run = start(&device, ASKING);
        assert_eq!(refusal(run.answer(Vec::new())), "the run has made no host call");
        let Ok(Progress::Call { id: 7, args, signature }) = run.advance(Duration::MAX) else {
            panic!("{}: no call of callback 7", device.name)
        };
        assert_eq!(signature.results[0].to_string(), "s32[3]");
        assert!(refusal(run.advance(Duration::MAX)).contains("waiting"));
        assert_eq!(refusal(run.answer(Vec::new())), "expected 1 results, got 0");
        let short = device.client.upload(&[0; 4]).unwrap();
        assert!(refusal(run.answer(vec![short])).contains("has 4 bytes"));

        let answer = finish(doubling(&device, 4));
        run.answer(answer.clone()).unwrap();
        assert_eq!(ints(&finish(run)[0]), [17, 34, 51], "{}", device.name);
        assert_eq!(
            [ints(&args[0]), ints(&answer[0])],
            [[2, 4, 6], [16, 32, 48]],
            "{}",
            device.name
        );
    }
}

#[test]
fn wrong_arguments_are_refused() {
    for (device, other) in devices().iter().zip(devices()) {
        let executable = device.client.compile(&case(ASKING, Values::Small).module).unwrap();
        let refused = |inputs| refusal(Run::new(executable.clone(), inputs));
        let bytes = |device: &Subject, count| device.client.upload(&vec![0; count]).unwrap();
        assert_eq!(refused(Vec::new()), "expected 1 arguments, got 0");
        assert_eq!(refused(vec![bytes(device, 8)]), "argument 0 has 8 bytes, but a s32[3] has 12");
        assert_eq!(refused(vec![bytes(&other, 12)]), "argument 0 is on another device");
        assert!(refusal(device.client.upload(&[])).contains("at least one byte"));
        assert!(refusal(bytes(device, 12).read(9, &mut [0; 4])).contains("cannot read"));
    }
}

/// The result needs more bytes than any machine can address.
#[test]
fn a_small_op_works_after_memory_runs_out() {
    let huge = graph(&["f64[3]"], &["negate %a", "broadcast %0 : f64[65536,65536,16384,3]"]);
    for device in devices() {
        drop(start(&device, &huge));
        let before = in_use(&device);
        let mut run = start(&device, &huge);
        let error = run.advance(Duration::MAX).err();
        assert!(matches!(error, Some(Error::OutOfMemory { .. })), "{}: {error:?}", device.name);
        assert_eq!(in_use(&device), before, "{}", device.name);
        assert_eq!(ints(&finish(doubling(&device, 1))[0]), [2, 4, 6], "{}", device.name);
    }
}

#[test]
fn threads_share_a_client() {
    for device in devices() {
        std::thread::scope(|scope| {
            for iterations in 0..4 {
                let wanted = [1, 2, 3].map(|x| x << iterations);
                let check = move |device| {
                    assert_eq!(ints(&finish(doubling(device, iterations))[0]), wanted)
                };
                let device = &device;
                scope.spawn(move || (0..10).for_each(|_| check(device)));
            }
        });
    }
}
