use bytemuck::Pod;
use rexla_ir::DType;
use rexla_ir::routine::Routine;

use crate::{Tensor, run};

fn check<K: Pod + Ord>(dtype: DType, keys: &[K], length: usize) {
    let orders: Vec<Vec<i32>> = (keys.chunks(length))
        .map(|row| {
            let mut order: Vec<i32> = (0..length as i32).collect();
            order.sort_by_key(|&at| row[at as usize]);
            order
        })
        .collect();
    let keys = Tensor::new(dtype, &[orders.len(), length], keys);
    for count in [1, 5, length / 16, length / 2, length].map(|count| count.clamp(1, length)) {
        let expected: Vec<i32> = orders.iter().flat_map(|row| &row[..count]).copied().collect();
        let results = run(Routine::Argsort { count: count as i64 }, &[&keys]);
        assert!(results[0].data::<i32>() == expected, "{count} of {}", keys.ty);
    }
}

#[test]
fn positions_are_those_of_a_stable_sort() {
    let mut rng = fastrand::Rng::with_seed(1);
    let patterns: [fn(u64, u64) -> u64; 12] = [
        // Clusters whose keys differ only in bits that do not fit beside a position.
        |random, _| random & 0xc000_0000_0000_00ff,
        |random, at| if at % 50 == 7 { u64::MAX } else { random % 1000 },
        |random, _| random,
        // One key that nearly all have: the least, the greatest, or one between.
        |random, _| if random % 100 == 0 { random >> 8 } else { 0 },
        |random, _| if random % 1000 == 0 { random >> 61 } else { u64::MAX },
        |random, _| if random % 40 == 0 { random >> 60 } else { 7 },
        // A sample of some rows finds one, and there are too many others.
        |random, _| if random % 12 == 0 { random >> 60 } else { 7 },
        |random, _| random & 0x0300_0000_0001_0001,
        |_, _| 0,
        |_, _| u64::MAX,
        |_, at| at / 3,
        |_, at| u64::MAX - at / 3,
    ];
    let short = [(1, 1), (40, 1), (3, 2), (2, 16), (700, 33), (17, 64), (35, 128), (16, 129)];
    for (rows, length) in short.into_iter().chain([(3, 257), (9, 2500), (2, 50_257)]) {
        for pattern in patterns {
            let keys: Vec<u64> = (0..rows * length).map(|at| pattern(rng.u64(..), at)).collect();
            check(DType::U64, &keys, length as usize);
            let keys: Vec<u32> = keys.iter().map(|&key| key as u32).collect();
            check(DType::U32, &keys, length as usize);
        }
    }
}
