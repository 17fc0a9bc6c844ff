//! A routine's scratch memory is the device allocator's, or is asked for in a way that can fail.

use std::sync::Arc;

use rexla_ir::{Module, syntax};
use rexla_runtime::Error;

use crate::trial::run;
use crate::{client, heap};

/// A module that needs no input, since the test's own copy of one would be on the heap too.
fn of_iota(ty: &str, statement: &str) -> Arc<Module> {
    let mut text = format!("graph main() {{\n%x = iota : {ty}\n%y = {statement}\n");
    let has_several = ["lu", "qr", "eigh", "svd"].iter().any(|op| statement.starts_with(op));
    text += if has_several { "%r = result %y index=0\nreturn %r\n}" } else { "return %y\n}" };
    Arc::new(syntax::parse(&text).unwrap())
}

#[test]
fn sorts_and_transforms_work_in_the_devices_memory() {
    for (ty, statement, tensors) in [
        ("u32[131072]", "rank_keys %x count=131072", 1 << 20),
        ("u64[131072]", "rank_keys %x count=4096", (1 << 20) + 4 * 4096),
        ("c64[65536]", "fft %x", 1 << 20),
        ("c64[59049]", "fft %x", 16 * 59049),
        ("c128[30030]", "fft %x", 32 * 30030),
        ("c64[32771]", "fft %x", 16 * 32771),
    ] {
        let (client, module) = (client(), of_iota(ty, statement));
        run(&client, &module).unwrap();
        let (outcome, usage) = heap::measure(0, || run(&client, &module));
        assert_eq!(outcome, Ok(()), "{statement} of {ty}");
        assert!(usage.peak < 32 << 10, "{statement} of {ty}: {usage:?}");
        assert!(client.memory_statistics().peak_in_use >= tensors + (64 << 10), "{ty}");
    }
}

#[test]
fn a_routine_with_too_little_heap_gives_an_error_and_then_works() {
    for (ty, statement) in [
        ("f32[64,16384]", "scan %x op=sum axis=0"),
        ("c64[16384]", "fft %x"),
        ("c128[13122]", "fft %x"),
        ("c64[12289]", "fft %x"),
        ("c128[8219]", "fft %x"),
        ("f32[60,60]", "triangular_solve %x, %x"),
        ("f32[60,60]", "cholesky %x"),
        ("c64[96,96]", "lu %x"),
        ("f64[150,60]", "qr %x complete=true"),
        ("f32[130,130]", "eigh %x"),
        ("f32[130,130]", "svd %x"),
        ("c64[40,120]", "svd %x complete=true"),
    ] {
        let (client, module) = (client(), of_iota(ty, statement));
        client.compile(&module).unwrap();
        // A thread keeps scratch memory from earlier factorisations, so each case gets a new one.
        let search = std::thread::spawn(move || {
            let mut room = 0;
            while let (Err(error), _) = heap::measure(room, || run(&client, &module)) {
                assert!(matches!(error, Error::OutOfMemory { .. }), "{statement}: {error}");
                room += room / 8 + (16 << 10);
            }
            room
        });
        assert!(search.join().unwrap() > 0, "{statement} of {ty} needs no heap");
    }
}

#[test]
fn a_long_transform_is_not_planned_on_loading_and_has_no_large_plan() {
    let client = client();
    let absurd = of_iota("f32[2]", "fft %x length=1099511627791");
    let (loaded, usage) = heap::measure(1 << 20, || client.compile(&absurd).map(drop));
    assert_eq!(loaded, Ok(()), "{usage:?}");
    assert!(matches!(run(&client, &absurd), Err(Error::OutOfMemory { .. })));

    let long = of_iota("c64[1179648]", "fft %x");
    let (outcome, usage) = heap::measure(1 << 30, || run(&client, &long));
    assert!(outcome.is_ok() && usage.peak < 1 << 20, "{usage:?}");
}
