//! Each kind of kernel and routine has checkpoints inside one launch, even where that is one task,
//! and a cancelled one stops at the next and leaves nothing behind.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rexla_cpu::interrupt::Cancellation;
use rexla_cpu::{CpuDevice, Options};
use rexla_runtime::{Buffer, Client, Progress, Run};

/// Parameters, and statements that give `%y`.
const PROGRAMS: [(&str, &str); 19] = [
    ("%x: f32[4000000]", "%y = exp %x"),
    ("%x: f32[2000,2000]", "%y = transpose %x"),
    ("%x: f32[]", "%i = iota : f32[4000000]; %e = add %i, %x; %y = sum %e"),
    ("%x: f32[2000000]", "%y = argmax %x : s32[]"),
    ("%x: f32[64,40000]", "%y = dot %x, %x left=[1] right=[1]"),
    ("%x: f32[1,32,64,64], %k: f32[64,32,5,5]", "%y = conv %x, %k"),
    ("%x: f32[1,4,200,128], %k: f32[4,1,9,9]", "%y = conv %x, %k feature_groups=4"),
    (
        "%q: f32[24,64], %k: f32[20000,64]",
        "%s = dot %q, %k left=[1] right=[1]; %m = reduce_max %s axes=[1]
         %mm = reshape %m : f32[24,1]; %d = subtract %s, %mm; %e = exp %d; %t = sum %e axes=[1]
         %tt = reshape %t : f32[24,1]; %w = divide %e, %tt; %y = dot %w, %k left=[1] right=[0]",
    ),
    (
        "%q: f32[8,1500,16]",
        "%s = dot %q, %q left=[2] right=[2] left_batch=[0] right_batch=[0]; %m = reduce_max %s axes=[2]
         %mm = reshape %m : f32[8,1500,1]; %d = subtract %s, %mm; %e = exp %d; %t = sum %e axes=[2]
         %tt = reshape %t : f32[8,1500,1]; %w = divide %e, %tt
         %o = dot %w, %q left=[2] right=[1] left_batch=[0] right_batch=[0]
         %y = dot %w, %o left=[1] right=[1] left_batch=[0] right_batch=[0]",
    ),
    ("%x: u32[1000000]", "%y = rank_keys %x count=1000000"),
    ("%x: u32[2000000]", "%y = rank_keys %x count=10"),
    ("%x: f32[20,100000]", "%y = scan %x op=sum axis=0"),
    (
        "%x: f32[9,1], %at: s64[2000000], %u: f32[2000000,1]",
        "%y = scatter_rows %x, %at, %u add=true",
    ),
    ("%x: c64[1179648]", "%y = fft %x"),
    ("%x: f32[700,700]", "%y = cholesky %x"),
    ("%x: f32[700,700]", "%f = lu %x; %y = result %f index=1"),
    ("%x: f32[100000,6]", "%f = qr %x; %y = result %f index=0"),
    ("%x: f32[300,300]", "%f = eigh %x; %y = result %f index=1"),
    ("%x: f32[300,300]", "%f = svd %x; %y = result %f index=0"),
];

#[test]
fn every_kind_of_launch_stops_at_its_next_checkpoint() {
    let mut rng = fastrand::Rng::with_seed(1);
    let client =
        |threads| Client::new(Arc::new(CpuDevice::new(Options { level: None, threads }).unwrap()));
    let [alone, helped] = [Some(1), Some(3)].map(client);
    for (parameters, body) in PROGRAMS {
        let text = format!("graph main({parameters}) {{\n{body}\nreturn %y\n}}");
        let module = Arc::new(rexla_ir::syntax::parse(&text.replace(';', "\n")).unwrap());
        for (client, stop) in [(&alone, 10), (&helped, 2)] {
            let executable = client.compile(&module).unwrap();
            let mut input = |bytes| {
                let numbers: Vec<_> = (0..bytes / 4).map(|_| rng.f32().to_le_bytes()).collect();
                client.upload(numbers.as_flattened()).unwrap()
            };
            let inputs: Vec<Buffer> =
                executable.plan().inputs.iter().map(|it| input(it.ty.bytes())).collect();
            let run = || {
                let mut run = Run::new(executable.clone(), inputs.clone()).unwrap();
                assert!(matches!(run.advance(Duration::MAX), Ok(Progress::Done(_))));
            };
            let before = client.memory_statistics().in_use;
            let (cancellation, passed) = (Cancellation::default(), Rc::new(Cell::new(0)));
            let (cancels, counts) = (cancellation.clone(), passed.clone());
            let count = move || {
                if counts.replace(counts.get() + 1) + 1 == stop {
                    cancels.cancel();
                }
            };
            assert_eq!(cancellation.run(Some(Rc::new(count)), run), None, "{body}");
            // A caller that waits for its helpers looks again.
            assert!(passed.get() == stop || std::ptr::eq(client, &helped), "{body}");
            assert_eq!(client.memory_statistics().in_use, before, "{body}");
            run();
        }
    }
}
