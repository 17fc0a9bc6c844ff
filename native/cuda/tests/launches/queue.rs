//! Work that is left to the card's thread.

use rexla_runtime::Error;

use crate::child::{count, set};
use crate::{GRAPHS_ON, alone, chain, chained, compile, enqueue, run, upload};

#[test]
fn what_would_wait_is_not_queued() {
    alone(GRAPHS_ON, |subject| {
        let client = &subject.client;
        assert!(client.enqueue_upload(&[1]).is_none(), "nothing is reserved yet");
        let (code, input) = (compile(client, &chain(3)), upload(client, [1; 8]));
        assert!(client.enqueue_upload(&vec![1; 1 << 20]).is_none());
        let before = client.memory_statistics().in_use;
        assert!(enqueue(&code, &input).is_none(), "there is no arena yet");
        assert_eq!((client.memory_statistics().in_use, count("launches")), (before, 0));

        (0..2).for_each(|_| drop(run(&code, &[&input]).unwrap()));
        assert_eq!(enqueue(&code, &input).unwrap().to_vec(), Ok(chained([1; 8], 3)));
        let call = "graph main(%x: u32[8]) {\n%call = host_call %x id=0\nreturn %x\n}";
        assert!(enqueue(&compile(client, call), &input).is_none());
    });
}

#[test]
fn threads_that_queue_and_threads_that_launch_share_blocks_and_executables() {
    alone(GRAPHS_ON, |subject| {
        let client = &subject.client;
        let codes = [1, 3].map(|links| (links, compile(client, &chain(links))));
        let work = |seed: u32| {
            let mut rng = fastrand::Rng::with_seed(seed.into());
            for round in 0..60 {
                let (words, mut links) = ([seed * 1000 + round; 8], 0);
                let queued =
                    rng.bool().then(|| client.enqueue_upload(bytemuck::cast_slice(&words)));
                let mut value = queued.flatten().unwrap_or_else(|| upload(client, words));
                for _ in 0..5 {
                    let (count, code) = &codes[rng.usize(..2)];
                    let queued = (rng.u8(..4) > 0).then(|| enqueue(code, &value)).flatten();
                    value = queued.unwrap_or_else(|| run(code, &[&value]).unwrap());
                    links += count;
                }
                assert_eq!(value.to_vec(), Ok(chained(words, links)));
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        assert!(count("graph_launches") > 100);
    });
}

#[test]
fn a_failure_reaches_its_results_and_those_made_from_them_and_no_others() {
    alone(GRAPHS_ON, |subject| {
        let (client, input) = (&subject.client, upload(&subject.client, [1; 8]));
        let code = compile(client, "graph main(%x: u32[8]) {\n%y = add %x, %x\nreturn %y\n}");
        // The kernel is refused, and so is its portable form.
        set("REXLA_SIM_FAIL", "cuLaunchKernel:1:701,cuLaunchKernel:2:701");
        let failed = enqueue(&code, &input).unwrap();
        let (derived, other) = (enqueue(&code, &failed).unwrap(), enqueue(&code, &input).unwrap());

        let names_it = |error: Option<Error>| error.unwrap().to_string().contains("CUDA error 701");
        for buffer in [&derived, &failed, &enqueue(&code, &derived).unwrap()] {
            assert!(names_it(buffer.to_vec().err()) && names_it(run(&code, &[buffer]).err()));
            assert!(names_it(buffer.pointer().err()) && names_it(buffer.export(0).err()));
        }
        assert_eq!(other.to_vec().unwrap(), bytemuck::cast_slice::<u32, u8>(&[2; 8]));
        assert_eq!(count("launches"), 1);
        assert!(names_it(client.synchronize().err()));
        assert_eq!(client.synchronize(), Ok(()));
    });
}

#[test]
fn a_stopped_thread_has_issued_its_jobs_and_a_new_one_follows() {
    let threads = || {
        let names = std::fs::read_dir("/proc/self/task").unwrap();
        let names = names.filter_map(|task| std::fs::read(task.ok()?.path().join("comm")).ok());
        names.filter(|name| name == b"rexla-queue\n").count()
    };
    alone(GRAPHS_ON, |subject| {
        let (client, input) = (&subject.client, upload(&subject.client, [1; 8]));
        let code = compile(client, "graph main(%x: u32[8]) {\n%y = add %x, %x\nreturn %y\n}");
        for launches in [100, 200] {
            (0..100).for_each(|_| drop(enqueue(&code, &input).unwrap()));
            client.stop_thread(std::time::Duration::from_secs(200));
            assert_eq!(count("launches"), launches);
            while threads() > 0 {
                std::thread::yield_now();
            }
        }
    });
}
