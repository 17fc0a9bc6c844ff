//! The simulator's counts: bank conflicts in the main loops, and the bytes that decoding moves.

use rexla_ir::DType::{BF16, F32};
use rexla_ir::{Kernel, Literal};
use rexla_ptx::Options;

use crate::gradients::{self, ALL};
use crate::harness::require_simulator;
use crate::heads::{Heads, Mask};
use crate::skipping::causal;
use crate::{Card, Problem, kernel, tensor_types, with};

impl Card {
    /// The totals of these counts over all launches, and the bytes of the kernel's buffers.
    fn count<const N: usize>(
        &self,
        kernel: &Kernel,
        options: Options,
        names: [&str; N],
    ) -> ([f64; N], f64) {
        self.count_of(&Problem::new(kernel), options, names)
    }

    fn count_of<const N: usize>(
        &self,
        problem @ Problem { kernel, .. }: &Problem,
        options: Options,
        names: [&str; N],
    ) -> ([f64; N], f64) {
        let report = self.launch(kernel, &problem.inputs, options).1.unwrap();
        let totals = names.map(|name| {
            let launches = report.lines().filter(|line| line.starts_with("launch"));
            let pairs =
                launches.flat_map(|line| line.split(' ').filter_map(|it| it.split_once('=')));
            pairs
                .filter(|pair| pair.0.starts_with(name))
                .map(|pair| pair.1.parse::<f64>().unwrap())
                .sum()
        });
        let bytes = kernel.buffers.iter().map(|it| it.elements * it.dtype.bytes() as i64);
        (totals, bytes.sum::<i64>() as f64)
    }
}

#[test]
fn more_keys_bring_no_bank_conflicts() {
    require_simulator();
    let card = Card::open();
    for head in [64, 80, 128] {
        let like = |dtype| Heads { heads: 1, ..Heads::new(dtype, [64, 0], head, Mask::None) };
        let tensors = tensor_types(&card.gpu).iter().map(|&dtype| like(dtype));
        let tensors = tensors.map(|heads| (heads, with(card.variants_like(heads)[0])));
        let exact = Heads { precision: "highest", heads: 8, ..like(F32) };
        for (heads, options) in tensors.chain([(exact, Options::default())]) {
            let counts = [128, 256].map(|keys| {
                card.count(
                    &kernel(Heads { keys, ..heads }),
                    options,
                    ["bank_conflicts", "instructions"],
                )
            });
            let [(few, _), (many, _)] = counts;
            assert!(many[0] == few[0] && many[1] > few[1], "{heads:?}: {few:?}, then {many:?}");
        }
    }
}

#[test]
fn more_columns_bring_a_chain_no_bank_conflicts() {
    require_simulator();
    let card = Card::at_least(8, 0);
    for (dtype, head) in [(F32, 64), (BF16, 64), (BF16, 128)] {
        // The kernel for `dQ` has the keys as its columns, and the other one the queries.
        for (chain, tokens) in [(1, [[64, 128], [64, 256]]), (2, [[128, 64], [256, 64]])] {
            let [(few, _), (many, _)] = tokens.map(|tokens| {
                let heads = Heads { heads: 1, ..Heads::new(dtype, tokens, head, Mask::None) };
                let (kernel, variants) =
                    gradients::on_tensor_cores(&card, heads, ALL).remove(chain);
                card.count(&kernel, variants[0], ["bank_conflicts", "instructions"])
            });
            assert!(
                many[0] == few[0] && many[1] > few[1],
                "{dtype} {head}: {few:?}, then {many:?}"
            );
        }
    }
}

#[test]
fn decoding_moves_its_operands_once_in_whole_sectors() {
    require_simulator();
    let card = Card::open();
    let cases = [(BF16, 128, 4, 2048), (BF16, 64, 1, 1000), (F32, 64, 1, 300), (F32, 128, 8, 1030)];
    for (dtype, head, group, keys) in cases {
        let heads = Heads { group, ..Heads::new(dtype, [1, keys], head, Mask::Causal) };
        let names = ["l2_sectors_", "sectors_", "bytes_"];
        let ([moved, sectors, bytes], least) =
            card.count_of(&causal(&kernel(heads), heads, 0), Options::default(), names);
        assert!((least..=1.1 * least).contains(&(32.0 * moved)), "{heads:?}: {moved} sectors");
        assert!(bytes >= 0.9 * 32.0 * sectors, "{heads:?}: {bytes} bytes in {sectors} sectors");
    }
}

#[test]
fn decoding_reads_the_filled_cache_and_its_mask() {
    require_simulator();
    let (card, keys) = (Card::open(), 2080);
    for (dtype, head, group) in [(F32, 64, 3), (BF16, 128, 4)] {
        let heads = Heads { group, ..Heads::new(dtype, [1, keys], head, Mask::Causal) };
        let kernel = kernel(heads);
        for filled in [0..64, 2016..2080, 1000..1064, 900..1412] {
            let mut problem = causal(&kernel, heads, filled.start);
            let mask = problem.inputs.iter_mut().find(|it| it.ty.elements() == keys).unwrap();
            let after = &mut mask.elements[filled.end as usize..];
            after.iter_mut().for_each(|it| *it = Literal::int(it.dtype, 0));
            card.check(&problem, Options::default());

            let names = ["dram_sectors_read", "l2_sectors_read"];
            let ([dram, l2], _) = card.count_of(&problem, Options::default(), names);
            let key = (2 * heads.heads * head) as f64 * dtype.bytes() as f64;
            let cache = (filled.end - filled.start) as f64 * key;
            // The mask, the queries and the splits' partial sums are a small share of the whole cache.
            let rest = [dram, l2].map(|sectors| (32.0 * sectors - cache) / (keys as f64 * key));
            assert!(
                (0.0..0.03).contains(&rest[0]) && rest[1] < 0.05,
                "{heads:?}, {filled:?}: {rest:?}"
            );
        }
    }
}
