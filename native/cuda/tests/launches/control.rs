//! What loops and branches cost in waits and launches. Every result is checked by the evaluator.

use std::sync::Arc;
use std::time::Duration;

use rexla_cuda::{CudaDevice, Driver};
use rexla_dev::data::Values;
use rexla_dev::{Case, Subject, fuzz, scalar};
use rexla_runtime::{Client, Progress, Run, Target};

use crate::child::{count, set};
use crate::{GRAPHS_ON, alone, counting, links};

const READS: &str = "calls.cuMemcpyDtoHAsync";
const COSTS: [&str; 3] = [READS, "graph_launches", "launches"];

/// Two sides that no select replaces.
const SIDES: &str = "graph scan(%x: u32[8]) {; %y = cumulative %x op=sum; return %y;}
    graph keep(%x: u32[8]) {; return %x;};";

const ON_THE_HOST: &str = "%go = less %i, %end";
const ON_THE_DEVICE: &str =
    "%ends = broadcast %end : s32[2]; %before = less %i, %ends; %go = any %before";

/// A loop of `%end` iterations. Each takes `%x0` through two links, then through a branch on each of
/// `flags`, which are ops on the counter `%i`, and writes the result to a row of `%log` in place.
fn looped(test: &str, flags: &[String], end: i32) -> Case {
    let state = "%x0: u32[8], %log: u32[64,8], %i: s32[], %end: s32[]";
    let mut body = links(2);
    for (n, flag) in flags.iter().enumerate() {
        body += &flag.replace('#', &n.to_string());
        body += &format!("; %c{n} = cond %f{n}, %x{} then=@scan else=@keep;", n + 2);
        body += &format!("%x{} = result %c{n} index=0;", n + 3);
    }
    let last = flags.len() + 2;
    let text = format!(
        "{SIDES} graph test({state}) {{; {test}; return %go;}}
        graph body({state}) {{; {body} %row = reshape %x{last} : u32[1,8]
          %logged = update_slice %log, %row, %i, %i; %step = const value=1 : s32[]
          %next = add %i, %step; return %x{last}, %logged, %next, %end;}}
        graph main(%x: u32[8], %log: u32[64,8], %end: s32[]) {{; %zero = const value=0 : s32[]
          %loop = while %x, %log, %zero, %end test=@test body=@body
          %y = result %loop index=1; return %y;}}; # input 2: {end}"
    );
    Case::parse(&text.replace(';', "\n"), Values::Small).unwrap()
}

fn at_iteration(n: i32) -> String {
    format!("%n# = const value={n} : s32[]; %f# = equal %i, %n#")
}

/// What ten more iterations add to [`COSTS`], once every segment has run.
fn ten_iterations(subject: Subject, test: &str, flags: &[String]) -> [u64; 3] {
    let subjects = [subject];
    let [_, few, many] = [10, 10, 20]
        .map(|end| counting(COSTS, || drop(looped(test, flags, end).check(&subjects).unwrap())));
    std::array::from_fn(|at| many[at] - few[at])
}

fn start(subject: &Subject, case: &Case) -> Run {
    let code = subject.client.compile(&case.module).unwrap();
    Run::new(code, subject.upload(&case.inputs).unwrap()).unwrap()
}

/// The same card, with plans for another target and no regions.
fn on_the_host(target: Target) -> Subject {
    let device = Arc::new(CudaDevice::open(&Driver::load().unwrap(), 0).unwrap());
    let client = Client::with_target(Target { regions: None, ..target }, device);
    Subject { name: "no regions".into(), client }
}

/// Its plans have neither scalars on the host nor selects for branches.
fn reading_each_flag() -> Subject {
    on_the_host(Target { has_host_scalars: false, select_work: 0, ..Target::GPU })
}

#[test]
fn a_small_loop_is_one_launch_and_one_read_for_each_time_slice() {
    let search = |end: i32| {
        let text = format!(
            "graph test(%i: s32[], %sum: f32[], %x: f32[64], %end: s32[]) {{; %here = dynamic_slice %x, %i : f32[1]
              %size = abs %here; %limit = const value=9 : f32[]; %low = less %size, %limit
              %is_low = all %low; %before = less %i, %end; %go = bitwise_and %is_low, %before; return %go;}}
            graph body(%i: s32[], %sum: f32[], %x: f32[64], %end: s32[]) {{; %one = const value=1 : s32[]
              %next = add %i, %one; %term = convert %i : f32[]; %more = add %sum, %term
              return %next, %more, %x, %end;}}
            graph main(%x: f32[64], %end: s32[]) {{; %zero = const value=0 : s32[]; %none = const value=0 : f32[]
              %loop = while %zero, %none, %x, %end test=@test body=@body
              %y = result %loop index=1; return %y;}}; # input 1: {end}"
        );
        Case::parse(&text.replace(';', "\n"), Values::Small).unwrap()
    };
    alone(GRAPHS_ON, |subject| {
        let (subjects, [few, more]) = ([subject], [3, 900].map(search));
        let costs = |case: &Case| counting(COSTS, || drop(case.check(&subjects).unwrap()));
        let [_, few, more] = [&few, &few, &more].map(costs);
        assert_eq!(few, more);

        let mut run = start(&subjects[0], &search(i32::MAX));
        let mut slice = || assert!(matches!(run.advance(Duration::ZERO), Ok(Progress::Yield)));
        (0..3).for_each(|_| slice());
        assert_eq!(counting(COSTS, || (0..2).for_each(|_| slice())), [2, 0, 2]);
    });
}

#[test]
fn a_branch_that_becomes_a_select_reads_nothing_and_leaves_a_sum_after_it_in_its_order() {
    let text = "graph turn(%x: f32[96,96]) {; %y = transpose %x; return %y;}
        graph flip(%x: f32[96,96]) {; %t = transpose %x; %y = negate %t; return %y;}
        graph main(%f: u8[], %x: f32[96,96]) {; %c = cond %f, %x then=@turn else=@flip
          %y = result %c index=0; %sums = sum %y axes=[1]; return %sums;}";
    alone(GRAPHS_ON, |subject| {
        let case = Case::parse(&text.replace(';', "\n"), Values::Ordinary).unwrap();
        let [selecting, branching] = [subject, reading_each_flag()].map(|subject| {
            let (mut run, mut outputs) = (start(&subject, &case), Vec::new());
            let [reads] = counting([READS], || match run.advance(Duration::MAX) {
                Ok(Progress::Done(done)) => outputs = done,
                _ => panic!("the run did not end"),
            });
            (reads, outputs[0].to_vec().unwrap())
        });
        assert_eq!([selecting.0, branching.0], [0, 1]);
        assert!(selecting.1 == branching.1, "the sums differ");
    });
}

#[test]
fn an_iteration_is_one_read_and_one_graph_whatever_it_asks_of_its_counter() {
    alone(GRAPHS_ON, |subject| {
        let odd = "%two = const value=2 : s32[]; %rest = remainder %i, %two; %f# = nonzero %rest";
        let flags = [at_iteration(0), at_iteration(3), odd.into()];
        assert_eq!(ten_iterations(subject, ON_THE_DEVICE, &flags), [10, 10, 0]);
    });
}

#[test]
fn a_loop_up_to_an_argument_reads_nothing_as_it_goes() {
    alone(GRAPHS_ON, |subject| {
        assert_eq!(ten_iterations(subject, ON_THE_HOST, &[at_iteration(2)]), [0, 10, 0]);
    });
}

#[test]
fn branches_on_one_flag_from_the_device_wait_once() {
    alone(GRAPHS_ON, |subject| {
        let flags = vec!["%f# = any %x2".into(); 4];
        assert_eq!(ten_iterations(subject, ON_THE_HOST, &flags), [10, 20, 0]);
    });
}

#[test]
fn the_ways_through_independent_branches_do_not_each_get_a_graph() {
    alone(GRAPHS_ON, |subject| {
        let bit = |n| {
            let mask = format!("%mask# = const value={} : s32[]", 1 << n);
            format!("{mask}; %bit# = bitwise_and %i, %mask#; %f# = nonzero %bit#")
        };
        let (case, subjects) =
            (looped(ON_THE_HOST, &[0, 1, 2, 3, 4, 5, 6].map(bit), 128), [subject]);
        (0..2).for_each(|_| drop(case.check(&subjects).unwrap()));
        assert!((32..100).contains(&count("live.graph_execs")), "{}", count("live.graph_execs"));
    });
}

#[test]
fn the_next_iteration_has_its_graph_before_the_wait() {
    alone(GRAPHS_ON, |subject| {
        let mut run = start(&subject, &looped(ON_THE_DEVICE, &[], 10));
        // The first iteration is launched kernel by kernel. The run ends at the read after it.
        set("REXLA_SIM_FAIL", "cuMemcpyDtoHAsync:2:1");
        let graphs = counting(["live.graph_execs", "graph_launches"], || {
            assert!(run.advance(Duration::MAX).is_err());
        });
        assert_eq!(graphs, [1, 0]);
    });
}

#[test]
fn an_iteration_that_is_recorded_ahead_updates_in_place_and_leaves_no_trace_if_it_never_comes() {
    alone(GRAPHS_ON, |subject| {
        let subjects = [subject];
        for end in [1, 2, 7, 0, 3] {
            let check = || drop(looped(ON_THE_DEVICE, &[], end).check(&subjects).unwrap());
            // The log is an argument, so the first iteration copies it.
            assert_eq!(counting(["calls.cuMemcpyDtoDAsync"], check), [u64::from(end > 0)]);
        }
    });
}

#[test]
fn an_endless_loop_on_the_host_yields_and_does_not_run_far_ahead_of_the_card() {
    alone(GRAPHS_ON, |subject| {
        let mut run = start(&subject, &looped("%go = not_equal %i, %end", &[], -1));
        while count("graph_launches") < 300 {
            assert!(matches!(run.advance(Duration::ZERO), Ok(Progress::Yield)));
        }
        // The simulator runs nothing until it is waited for, or has 1,024 items.
        assert!(count("kernels_run") > 4 * 256);
    });
}

#[test]
fn random_loops_and_branches_give_the_bits_of_a_plan_that_reads_each_flag_even_when_replayed() {
    alone(GRAPHS_ON, |_| {
        let (subject, plain) = (on_the_host(Target::GPU), reading_each_flag());
        let first = fuzz::setting("REXLA_FUZZ_SEED", 0);
        for seed in first..first + fuzz::setting("REXLA_FUZZ_GRAPHS", 40) {
            let (case, expected) = fuzz::generate_control(seed);
            let wanted = plain.run(&case).unwrap();
            for _ in 0..3 {
                let found = subject.run(&case).unwrap();
                expected.admit(&found).unwrap_or_else(|it| panic!("seed {seed}: {it}\n{case}"));
                let pairs = found.tensors().zip(wanted.tensors());
                let mut elements = pairs.flat_map(|(a, b)| a.elements.iter().zip(&b.elements));
                assert!(elements.all(|(&a, &b)| scalar::same(a, b)), "seed {seed}\n{case}");
            }
        }
        assert!(count("graph_launches") > 100, "{}", count("graph_launches"));
    });
}
