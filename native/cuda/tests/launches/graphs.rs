//! Segments that run again replay as graphs, and give what their kernels would have given.

use std::time::Duration;

use rexla_dev::data::Values;
use rexla_dev::{Case, fuzz};
use rexla_runtime::{CodeCache, Error, Progress, Run};

use crate::child::count;
use crate::{GRAPHS_ON, alone, chain, chained, compile, counting, links, run, upload};

const UPDATES: &str = "calls.cuGraphExecKernelNodeSetParams";
const WORDS: [u32; 8] = [3, 1, 4, 1, 5, 9, 2, 6];

#[test]
fn a_call_after_the_first_is_one_launch_that_updates_only_its_ends() {
    alone(GRAPHS_ON, |subject| {
        let (client, mut kept) = (&subject.client, Vec::new());
        let code = compile(client, &chain(6));
        let mut call = |n| {
            let input = upload(client, [n; 8]);
            kept.push((run(&code, &[&input]).unwrap(), input));
            assert_eq!(kept.last().unwrap().0.to_vec().unwrap(), chained([n; 8], 6));
        };
        let [launches, graphs] = counting(["launches", "graph_launches"], || call(0));
        assert!(launches >= 12 && graphs == 0);
        call(1);
        let names = ["launches", "graph_launches", UPDATES];
        assert_eq!(counting(names, || (2..12).for_each(&mut call)), [0, 10, 2 * 10]);
        assert_eq!(count("live.graph_execs"), 1);
    });
}

#[test]
fn a_loop_whose_state_alternates_between_blocks_soon_needs_no_updates() {
    // Every link reads the counter, as every layer of a decoder reads its position.
    let body = links(6).replace("%one = const value=1 : u32[8]", "%one = convert %n : u32[]");
    let text = format!(
        "graph test(%x: u32[8], %n: s32[], %end: s32[]) {{\n%go = less %n, %end\nreturn %go\n}}
        graph body(%x0: u32[8], %n: s32[], %end: s32[]) {{\n{body}%step = const value=1 : s32[]
            %next = add %n, %step\nreturn %x6, %next, %end\n}}
        graph main(%x: u32[8], %n: s32[], %end: s32[]) {{
            %loop = while %x, %n, %end test=@test body=@body
            %y = result %loop index=0\nreturn %y\n}}\n# input 1: 0\n# input 2: 100"
    );
    alone(GRAPHS_ON, |subject| {
        let case = Case::parse(&text, Values::Small).unwrap();
        let names = ["launches", "graph_launches", UPDATES];
        let [launches, graphs, updates] = counting(names, || drop(case.check(&[subject]).unwrap()));
        assert_eq!(graphs, 99);
        assert!(launches < 30, "{launches}: only the first iteration");
        assert!(updates < 60, "{updates}");
    });
}

#[test]
fn random_programs_give_the_same_when_they_are_replayed_or_queued() {
    alone(GRAPHS_ON, |subject| {
        let mut queued = 0;
        for (case, expected) in (0..fuzz::setting("REXLA_FUZZ_GRAPHS", 120)).map(fuzz::generate) {
            for _ in 0..3 {
                subject.check(&case, &expected).unwrap_or_else(|error| panic!("{error}\n{case}"));
            }
            let code = subject.client.compile(&case.module).unwrap();
            let Some(outputs) = Run::enqueue(&code, subject.upload(&case.inputs).unwrap()) else {
                continue;
            };
            let direct = subject.run(&case).unwrap().outputs;
            for (output, direct) in outputs.iter().zip(direct) {
                let found = rexla_dev::Tensor::from_bytes(&direct.ty, &output.to_vec().unwrap());
                assert!(found.to_bytes() == direct.to_bytes(), "{case}");
            }
            queued += 1;
        }
        assert!(queued > 10 && count("graph_launches") > 30, "{queued}");
    });
}

#[test]
fn an_update_copies_a_shared_operand_and_writes_a_donated_one() {
    let text = format!(
        "graph main(%x0: u32[8], %cache: u32[16], %at: s32[]) {{\n{}\
        %y = update_slice %cache, %x3, %at\nreturn %y\n}}",
        links(3)
    );
    alone(GRAPHS_ON, |subject| {
        let (client, code) = (&subject.client, compile(&subject.client, &text));
        let (x, at) = (upload(client, WORDS), client.upload(&8i32.to_le_bytes()).unwrap());
        let (cache, wanted) = (client.upload(&[7; 64]).unwrap(), [vec![7; 32], chained(WORDS, 3)]);
        let names = ["graph_launches", "calls.cuMemcpyDtoDAsync"];
        let shared =
            || assert_eq!(run(&code, &[&x, &cache, &at]).unwrap().to_vec(), Ok(wanted.concat()));
        shared();
        assert_eq!(counting(names, shared), [1, 1]);
        assert_eq!(cache.to_vec().unwrap(), [7; 64]);

        let mut donating = Run::new(code, vec![x, cache, at]).unwrap();
        donating.donate(1);
        let donated = || {
            let Ok(Progress::Done(outputs)) = donating.advance(Duration::MAX) else { panic!() };
            assert_eq!(outputs[0].to_vec(), Ok(wanted.concat()));
        };
        assert_eq!(counting(names, donated), [1, 0]);
    });
}

#[test]
fn a_replay_that_runs_out_of_memory_goes_on_when_there_is_some() {
    alone(GRAPHS_ON, |subject| {
        let (client, code) = (&subject.client, compile(&subject.client, &chain(4)));
        let input = upload(client, WORDS);
        (0..2).for_each(|_| drop(run(&code, &[&input]).unwrap()));
        client.grant_memory(client.memory_statistics().reserved, false).unwrap();
        let mut stalling = Run::new(code, vec![input]).unwrap();
        // Fills the first region, of 2 MiB, so that there is an arena and no room for the result.
        let blocks = ((2 << 20) - client.memory_statistics().in_use) / 256;
        let ballast: Vec<_> = (0..blocks).map(|_| client.upload(&[0]).unwrap()).collect();
        let stalled = stalling.advance_or_stall(Duration::MAX);
        assert!(matches!(stalled, Err(Error::OutOfMemory { .. })));
        drop(ballast);
        let Ok(Progress::Done(outputs)) = stalling.advance(Duration::MAX) else { panic!() };
        assert_eq!(outputs[0].to_vec().unwrap(), chained(WORDS, 4));
    });
}

#[test]
fn graphs_that_are_off_or_refused_cost_only_speed() {
    let fail = |rule| ("REXLA_SIM_FAIL", rule);
    let settings = [
        ("REXLA_CUDA_GRAPHS", "off"),
        fail("cuGraphCreate:1:801:always"),
        fail("cuGraphAddKernelNode:3:1:always"),
        fail("cuGraphInstantiateWithFlags:1:1:always"),
        fail("cuGraphExecKernelNodeSetParams:2:1:always"),
        fail("cuGraphLaunch:1:1:always"),
    ];
    alone(&settings, |subject| {
        let (client, code) = (&subject.client, compile(&subject.client, &chain(4)));
        let inputs = [1, 2, 3, 4, 5].map(|n| (n, upload(client, [n; 8])));
        let outputs = inputs.each_ref().map(|(n, input)| (*n, run(&code, &[input]).unwrap()));
        outputs.iter().for_each(|(n, output)| assert_eq!(output.to_vec(), Ok(chained([*n; 8], 4))));
        assert!(count("graph_launches") <= 1 && count("injected") <= 1);
        assert_eq!(["live.graphs", "live.graph_execs"].map(count), [0, 0]);
    });
}

#[test]
fn graphs_are_bounded_make_way_when_idle_and_go_with_their_executables() {
    alone(GRAPHS_ON, |subject| {
        let (client, input) = (&subject.client, upload(&subject.client, WORDS));
        let check =
            |code| assert_eq!(run(code, &[&input]).unwrap().to_vec(), Ok(chained(WORDS, 2)));
        let all: Vec<_> = (0..260).map(|_| compile(client, &chain(2))).collect();
        (0..3).for_each(|_| all.iter().for_each(check));
        assert_eq!(["live.graph_execs", "calls.cuGraphCreate"].map(count), [256, 256]);

        (0..4096).for_each(|_| drop(run(&all[0], &[&input]).unwrap()));
        assert_eq!(counting(["graph_launches"], || check(&all[259])), [1]);
        assert_eq!(count("live.graph_execs"), 256);

        assert_eq!(counting(["calls"], || drop(all)), [0], "a destructor called the driver");
        client.device().load(&[], &CodeCache::Off).unwrap();
        assert_eq!(["live.graphs", "live.graph_execs"].map(count), [0, 0]);
    });
}

#[test]
fn a_tensor_map_follows_its_buffer() {
    let text = "graph main(%a: bf16[256,1024], %b: bf16[1024,256]) {
        %product = dot %a, %b left=[1] right=[0]
        %wide = convert %product : f32[256,256]
        %row = reduce_max %wide axes=[0]
        %sums = cumulative %row op=sum
        %most = cumulative %sums op=reduce_max
        %least = cumulative %most op=reduce_min
        return %product, %least
    }";
    alone(&[("REXLA_SIM_PROFILE", "h100")], |subject| {
        let (client, code) = (&subject.client, compile(&subject.client, text));
        let filled = |bits: u16, count| bytemuck::cast_slice(&vec![bits; count]).to_vec();
        // 1, 2 and 4 in bf16. A sum of 1,024 of one of them has an exponent 10 higher.
        let operands = [0x3F80, 0x4000, 0x4080].map(|bits| client.upload(&filled(bits, 1 << 18)));
        let operands = operands.map(Result::unwrap);
        for (a, bits) in operands.iter().zip([0x4480, 0x4500, 0x4580]) {
            let product = run(&code, &[a, &operands[0]]).unwrap();
            assert!(product.to_vec().unwrap() == filled(bits, 1 << 16));
        }
        assert!(count("graph_launches") == 2 && count("calls.cuTensorMapEncodeTiled") >= 3);
    });
}
