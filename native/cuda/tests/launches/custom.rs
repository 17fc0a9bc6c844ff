//! A user's kernel in graphs and caches, and what the driver can say of a cubin.

use std::sync::Arc;

use rexla_runtime::{CodeCache, Error};

use crate::child::{self, Scratch, count, set};
use crate::{GRAPHS_ON, alone, compile, counting, run, upload};

/// `y[i] += x[i] + n`, for a block of 8 threads.
const PTX: &str = "
    .version 6.0
    .target sm_50
    .address_size 64
    .visible .entry accumulate(.param .u64 x, .param .u64 y, .param .u32 n) {
        .reg .b32 %r<4>;
        .reg .b64 %rd<3>;
        ld.param.u64 %rd0, [x];
        ld.param.u64 %rd1, [y];
        ld.param.u32 %r0, [n];
        mov.u32 %r1, %tid.x;
        mul.wide.u32 %rd2, %r1, 4;
        add.u64 %rd0, %rd0, %rd2;
        add.u64 %rd1, %rd1, %rd2;
        ld.global.u32 %r2, [%rd0];
        ld.global.u32 %r3, [%rd1];
        add.u32 %r2, %r2, %r0;
        add.u32 %r2, %r2, %r3;
        st.global.u32 [%rd1], %r2;
        ret;
    }";

const ADD_FIVE: &str = "[0,1,0x05000000]";

/// Three calls in a row, each into zeros.
fn program(format: &str, code: &[u8], parameters: &str) -> String {
    let code: String = code.iter().map(|byte| format!("{byte:02x}")).collect();
    let call = |n| {
        format!(
            "%c{n} = custom_call %x{n} entry=accumulate {format}=0x{code} grid=[1] block=[8] \
             results=[u32[8]] zeroed=[0] parameters={parameters}\n%x{} = result %c{n} index=0\n",
            n + 1
        )
    };
    format!("graph main(%x0: u32[8]) {{\n{}return %x3\n}}", (0..3).map(call).collect::<String>())
}

fn bytes(word: u32) -> Vec<u8> {
    word.to_le_bytes().repeat(8)
}

#[test]
fn a_custom_kernel_and_its_zeros_replay_as_one_graph() {
    alone(GRAPHS_ON, |subject| {
        let client = &subject.client;
        let code = compile(client, &program("ptx", PTX.as_bytes(), ADD_FIVE));
        let call = |n| {
            let output = run(&code, &[&upload(client, [n; 8])]).unwrap();
            assert_eq!(output.to_vec().unwrap(), bytes(n + 15));
        };
        (0..2).for_each(call);
        assert_eq!(counting(["launches", "graph_launches"], || (2..12).for_each(call)), [0, 10]);
    });
}

#[test]
fn the_disk_cache_serves_the_same_code_and_never_other_code() {
    alone(GRAPHS_ON, |_| {
        let scratch = Scratch::new();
        let compilations = |ptx: &str, expected| {
            let client = child::subject(Some(&scratch.0.join("cache"))).unwrap().client;
            let module = rexla_ir::syntax::parse(&program("ptx", ptx.as_bytes(), ADD_FIVE));
            let before = count("jit_compilations");
            let code = client.compile(&Arc::new(module.unwrap())).unwrap();
            let output = run(&code, &[&upload(&client, [100; 8])]).unwrap();
            assert_eq!(output.to_vec().unwrap(), bytes(expected));
            count("jit_compilations") - before
        };
        let changed = PTX.replace("add.u32 %r2, %r2, %r0", "sub.u32 %r2, %r2, %r0");
        assert!(compilations(PTX, 115) > 0);
        assert_eq!([compilations(PTX, 115), compilations(&changed, 85)], [0, 1]);
    });
}

#[test]
fn a_refused_launch_names_the_kernel_and_nothing_takes_its_place() {
    alone(GRAPHS_ON, |subject| {
        let client = &subject.client;
        let code = compile(client, &program("ptx", PTX.as_bytes(), ADD_FIVE));
        set("REXLA_SIM_REFUSE_LAUNCH", "accumulate:701");
        let [compiled] = counting(["jit_compilations"], || {
            let error = run(&code, &[&upload(client, [0; 8])]).err().unwrap().to_string();
            assert!(
                error.contains("accumulate was not launched") && error.contains("701"),
                "{error}"
            );
        });
        assert_eq!(compiled, 0);
        set("REXLA_SIM_REFUSE_LAUNCH", "");
        assert_eq!(run(&code, &[&upload(client, [0; 8])]).unwrap().to_vec().unwrap(), bytes(15));
    });
}

#[test]
fn a_driver_from_cuda_12_4_on_tells_the_parameters_of_a_cubin() {
    alone(&[("REXLA_SIM_PROFILE", "a100")], |subject| {
        let scratch = Scratch::new();
        let file = scratch.0.join("file");
        let compile = |text: String, cache| {
            subject.client.compile_with(&Arc::new(rexla_ir::syntax::parse(&text).unwrap()), &cache)
        };
        // With no zeros to write, the file has one record.
        let text = program("ptx", PTX.as_bytes(), ADD_FIVE).replace("zeroed=[0]", "");
        compile(text, CodeCache::File(file.clone())).unwrap();
        let saved = std::fs::read(file).unwrap();
        let cubin = &saved[saved.windows(4).position(|it| it == b"\x7FELF").unwrap()..];

        assert!(compile(program("cubin", cubin, ADD_FIVE), CodeCache::Off).is_ok());
        for wrong in ["[0,1]", "[0,1,0]", "[0,1,0x05000000,0]"] {
            let error = compile(program("cubin", cubin, wrong), CodeCache::Off).err();
            let wanted = "takes 3 parameters of [8, 8, 4] bytes";
            assert!(matches!(&error, Some(Error::Invalid(it)) if it.contains(wanted)), "{error:?}");
        }
    });
}
