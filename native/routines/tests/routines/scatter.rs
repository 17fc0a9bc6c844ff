use bytemuck::Pod;
use rexla_ir::DType;
use rexla_ir::routine::Routine;

use crate::{Tensor, run};

fn check<T: Pod + PartialEq>(dtype: DType, element: fn(i64) -> T, add: Option<fn(T, T) -> T>) {
    let mut rng = fastrand::Rng::with_seed(3);
    let few = [(1, 1, 1), (1, 200, 9), (31, 1, 257), (7, 3, 40), (10, 129, 60)];
    for (rows, width, count) in few.into_iter().chain([(50, 1, 100_001), (9, 3, 40_000)]) {
        let mut positions: Vec<i64> = (0..count).map(|_| rng.i64(-2..rows as i64 + 2)).collect();
        positions.extend([i64::MIN, i64::MAX, 0]);
        let mut fill = |rows| (0..rows * width).map(|_| element(rng.i64(..))).collect::<Vec<T>>();
        let (mut expected, updates) = (fill(rows), fill(positions.len()));
        let args = [
            &Tensor::new(dtype, &[rows, width], &expected),
            &Tensor::new(DType::S64, &[positions.len()], &positions),
            &Tensor::new(dtype, &[positions.len(), width], &updates),
        ];
        for (at, &update) in updates.iter().enumerate() {
            if (0..rows as i64).contains(&positions[at / width]) {
                let old = &mut expected[positions[at / width] as usize * width + at % width];
                *old = add.map_or(update, |add| add(*old, update));
            }
        }
        let results = run(Routine::Scatter { add: add.is_some() }, &args);
        assert!(results[0].data::<T>() == expected, "{}", args[0].ty);
    }
}

#[test]
fn the_last_put_wins_and_strays_are_dropped() {
    check(DType::U8, |n| n as u8, None);
    check(DType::BF16, |n| n as u16, None);
    check(DType::F32, |n| n as f32, None);
    check(DType::C64, |n| [n as f32, -n as f32], None);
    check(DType::C128, |n| [n as f64, -n as f64], None);
}

#[test]
fn updates_are_added_in_their_order() {
    check(DType::S32, |n| n as i32, Some(i32::wrapping_add));
    check(DType::U64, |n| n as u64, Some(u64::wrapping_add));
    check(DType::F32, |n| n as f32, Some(|a, b| a + b));
    check(DType::F64, |n| n as f64, Some(|a, b| a + b));
}
