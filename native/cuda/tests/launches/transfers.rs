//! Large copies, copies between cards, and memory that another library owns.

use std::sync::Arc;

use rexla_cuda::{CudaDevice, Driver};
use rexla_runtime::{Client, Error};

use crate::child::{count, spawn, split};
use crate::{GRAPHS_ON, alone, chain, chained, compile, counting, enqueue, run, upload};

#[test]
fn large_transfers_go_in_chunks() {
    alone(GRAPHS_ON, |subject| {
        for (bytes, chunks) in [(600_001, 1), (8 << 20, 2), ((12 << 20) + 1, 4)] {
            let mut data = vec![0; bytes];
            fastrand::Rng::with_seed(bytes as u64).fill(&mut data);
            let names = ["calls.cuMemcpyHtoDAsync", "calls.cuMemcpyDtoHAsync"];
            let mut buffers = Vec::new();
            let copies = counting(names, || {
                let other = vec![7; bytes];
                buffers = [&data, &other].map(|data| subject.client.upload(data).unwrap()).into();
                assert!(buffers[0].to_vec().unwrap() == data);
            });
            assert_eq!(copies, [2 * chunks, chunks]);
        }
    });
}

#[test]
fn two_cards_copy_between_themselves_after_queued_work() {
    alone(&[("REXLA_SIM_DEVICES", "2")], |subject| {
        let other = Client::new(Arc::new(CudaDevice::open(&Driver::load().unwrap(), 1).unwrap()));
        let client = &subject.client;
        let code = compile(client, "graph main(%x: u32[8]) {\n%y = reverse %x\nreturn %y\n}");
        let source = enqueue(&code, &upload(client, [1, 2, 3, 4, 5, 6, 7, 8])).unwrap();
        let mut copy = None;
        let names = ["calls.cuMemcpyPeerAsync", "calls.cuMemcpyDtoHAsync"];
        assert_eq!(counting(names, || copy = other.import(&source).ok()), [1, 0]);
        let wanted: [u32; 8] = [8, 7, 6, 5, 4, 3, 2, 1];
        assert_eq!(copy.unwrap().to_vec().unwrap(), bytemuck::cast_slice::<_, u8>(&wanted));
    });
}

#[test]
fn cards_that_have_a_link_copy_over_it() {
    let copy = |through_host: &str| {
        let open =
            |at| Client::new(Arc::new(CudaDevice::open(&Driver::load().unwrap(), at).unwrap()));
        let [one, other] = [0, 1].map(open);
        let back = one.import(&other.import(&upload(&one, [7; 8])).unwrap()).unwrap();
        assert_eq!(back.to_vec().unwrap(), bytemuck::cast_slice::<u32, u8>(&[7; 8]));
        assert_eq!(count("peer_copies_through_host").to_string(), through_host);
    };
    split(copy, || {
        let (two, linked) = (("REXLA_SIM_DEVICES", "2"), ("REXLA_SIM_PEERS", "1"));
        spawn("0", &[two, linked]);
        spawn("2", &[two]);
        spawn("2", &[two, linked, ("REXLA_SIM_FAIL", "cuCtxEnablePeerAccess:1:711:always")]);
    });
}

#[test]
fn transfers_work_where_no_memory_can_be_pinned() {
    alone(&[("REXLA_SIM_FAIL", "cuMemHostAlloc:1:2:always")], |subject| {
        for data in [vec![1, 2, 3], vec![7; 600_001]] {
            assert!(subject.client.upload(&data).unwrap().to_vec() == Ok(data));
        }
    });
}

#[test]
fn another_allocation_is_borrowed_or_copied_within_its_bounds() {
    alone(GRAPHS_ON, |subject| {
        let (client, code) = (&subject.client, compile(&subject.client, &chain(1)));
        let start = client.device().reserve(33).unwrap().unwrap();
        // SAFETY: the range is the allocation, which is never freed.
        unsafe { client.device().write(start, &[1; 33]) }.unwrap();
        // SAFETY: the same, and a range that leaves it is refused.
        let borrow = |offset, bytes| unsafe { client.borrow(start + offset, bytes) };
        for offset in [0, 1] {
            let buffer = borrow(offset, 32).unwrap();
            assert_eq!(buffer.pointer() == Ok(start), offset == 0);
            assert_eq!(run(&code, &[&buffer]).unwrap().to_vec(), Ok(chained([0x0101_0101; 8], 1)));
        }
        assert!(matches!(borrow(2, 32), Err(Error::Invalid(why)) if why.contains("shorter")));
    });
}
