//! The seeded run. `REXLA_FUZZ_SEED` and `REXLA_FUZZ_GRAPHS` choose other texts, or more, and
//! `REXLA_FUZZ_TRACE` prints each before it is tried, to find one that hangs or aborts.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ops::Range;

use fastrand::Rng;
use rexla_dev::fuzz::setting;

use crate::grow::grow;
use crate::mutate::mutate;
use crate::trial::{Fault, Reached, Trial};

const MUTANTS: usize = 4;

/// The shortest text for each kind of fault.
#[derive(Default)]
struct Findings(BTreeMap<String, (u64, String)>);

impl Findings {
    fn note<T>(&mut self, seed: u64, text: &str, outcome: Result<T, Fault>) -> Option<T> {
        let note = |fault: Fault| {
            // A later text may hang or abort, and take the report with it.
            if !self.0.contains_key(&fault.kind) {
                println!("seed {seed}: {}: {}", fault.kind, fault.detail);
            }
            let known = self.0.entry(fault.kind).or_insert((seed, text.into()));
            if text.len() < known.1.len() {
                *known = (seed, text.into());
            }
        };
        outcome.map_err(note).ok()
    }

    fn assert_none(self) {
        let report = |(kind, (seed, text)): (String, (u64, String))| {
            let text = shrink(text, &kind);
            let detail = Trial(&text).run().err().map(|fault| fault.detail).unwrap_or_default();
            format!("seed {seed}: {kind}: {detail}\n{text}")
        };
        let reports: Vec<_> = self.0.into_iter().map(report).collect();
        assert!(reports.is_empty(), "{} faults:\n\n{}", reports.len(), reports.join("\n"));
    }
}

/// Returns the earliest value that still fails, and drops the lines that it does not need.
fn shrink(text: String, kind: &str) -> String {
    let fails = |lines: &Vec<String>| Trial(&lines.concat()).run().is_err_and(|it| it.kind == kind);
    let mut lines: Vec<String> = text.split_inclusive('\n').map(String::from).collect();
    let returning = |at: usize| {
        let name = lines[at].split_once(" = ")?.0;
        Some([&lines[..=at], &[format!("return {name}\n}}\n")]].concat())
    };
    lines = (0..lines.len()).filter_map(returning).find(fails).unwrap_or(lines);
    for at in (0..lines.len()).rev() {
        lines = Some([&lines[..at], &lines[at + 1..]].concat()).filter(fails).unwrap_or(lines);
    }
    lines.concat()
}

/// `count` seeds, unless the environment asks for others.
pub fn seeds(count: u64) -> Range<u64> {
    let first = setting("REXLA_FUZZ_SEED", 0);
    first..first + setting("REXLA_FUZZ_GRAPHS", count)
}

#[test]
fn odd_texts_are_refused_or_go_through_every_stage() {
    let seeds = seeds(500);
    let (mut findings, mut reached) = (Findings::default(), BTreeMap::new());
    for seed in seeds.clone() {
        let mut rng = Rng::with_seed(seed);
        let grown = grow(&mut rng, |text| findings.note(seed, text, Trial(text).parse())?);
        let mutants = [(); MUTANTS].map(|()| mutate(&mut rng, &grown));
        for text in [&grown].into_iter().chain(mutants.iter().filter(|&it| *it != grown)) {
            if env::var_os("REXLA_FUZZ_TRACE").is_some() {
                println!("seed {seed}\n{text}");
            }
            *reached.entry(findings.note(seed, text, Trial(text).run())).or_insert(0) += 1;
        }
    }
    println!("{reached:?}");
    findings.assert_none();
    for stage in [Reached::Refused, Reached::Loaded, Reached::Ran] {
        assert!(
            reached.get(&Some(stage)).unwrap_or(&0) >= &((seeds.end - seeds.start) / 10),
            "{reached:?}"
        );
    }
}

#[test]
fn the_grown_texts_have_every_documented_op() {
    let paragraphs = include_str!("../../../../docs/internals/graphs.md").split("\n\n");
    let tables = paragraphs.filter(|it| it.starts_with("| op |"));
    let rows = tables.flat_map(str::lines).filter(|it| it.starts_with("| `"));
    let names = rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2));
    let mut missing: BTreeSet<&str> = names.collect();
    assert!(missing.len() > 100, "{missing:?}");
    for seed in 0..20_000 {
        let text = grow(&mut Rng::with_seed(seed), |text| rexla_ir::syntax::parse(text).ok());
        for (_, statement) in text.lines().filter_map(|line| line.split_once(" = ")) {
            missing.remove(statement.split(' ').next().unwrap());
        }
        if missing.is_empty() {
            return;
        }
    }
    panic!("statements.txt never gives {missing:?}");
}

#[test]
fn a_reduction_over_a_huge_transposed_reshape_does_not_overflow() {
    let text = "graph main(%x: s8[4096,4096,4096,17]) {
        %r = reshape %x : s8[17,4096,4096,4096]
        %t = transpose %r
        %y = argmax %t : u8[]
        return %y
    }";
    assert_eq!(Trial(text).run().map_err(|fault| fault.kind), Ok(Reached::Loaded));
}

#[test]
fn the_launches_for_a_huge_matrix_do_not_exhaust_the_heap() {
    let (only, second) = ("negate %r", "result %r index=1");
    let solves = [("triangular_solve %a, %a", only), ("cholesky %a", only)];
    for (statement, result) in solves.into_iter().chain([("lu %a", second), ("qr %a", second)]) {
        for n in [1 << 20, 1 << 23] {
            let text = format!(
                "graph main(%a: f32[{n},{n}]) {{\n%r = {statement}\n%y = {result}\nreturn %y\n}}"
            );
            let reached = Trial(&text).run().map_err(|fault| fault.kind);
            assert_eq!(reached, Ok(Reached::Loaded), "{text}");
        }
    }
}
