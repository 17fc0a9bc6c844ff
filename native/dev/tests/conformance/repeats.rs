//! Loops whose state repeats along an axis, or nearly does, as a KV cache of grouped heads.

use fastrand::Rng;
use rexla_compile::{Target, bytes_copied_in_loops, compile, peak_bytes};
use rexla_dev::data::Values;
use rexla_dev::subjects;

use crate::{assert_none, case};

/// How the heads of a tensor `[rows, 12, 4]` come from its source's.
#[derive(Clone, Copy, Debug)]
enum Heads {
    Interleaved(i64),
    Tiled(i64),
}

const DISTINCT: Heads = Heads::Interleaved(1);

impl Heads {
    /// Statements that make `%name` of the first rows of `source`, which is `[2, 12, 4]`.
    fn text(self, name: &str, source: &str, rows: i64) -> String {
        let (own, axes, spread) = match self {
            Self::Interleaved(count) => (12 / count, "[0,1,3]", [12 / count, count]),
            Self::Tiled(count) => (12 / count, "[0,2,3]", [count, 12 / count]),
        };
        format!(
            "%{name}0 = slice {source} : s32[{rows},{own},4]
             %{name}1 = broadcast %{name}0 axes={axes} : s32[{rows},{},{},4]
             %{name} = reshape %{name}1 : s32[{rows},12,4]",
            spread[0], spread[1]
        )
    }
}

/// Ways to make `%next` of the state `%cache` and the row `%new`. `ROWS` is the state's length.
const UPDATE: &str = "%next = update_slice %cache, %new, %i, %zero, %zero";
const GUARDED: &str = "%put = update_slice %cache, %new, %i, %zero, %zero
     %odd = bitwise_and %i, %one; %flag = nonzero %odd; %next = select %flag, %put, %cache";
const SCATTER: &str = "%at = reshape %i : s32[1,1]; %next = indexed_add %cache, %at, %new axes=[0]";
const OTHER_UPDATES: [&str; 6] = [
    "%next = add %cache, %new",
    "%old = slice %cache starts=[1,0,0] : s32[LESS,12,4]; %next = concatenate %old, %new axis=0",
    "%part = slice %new : s32[1,5,4]; %next = update_slice %cache, %part, %i, %one, %zero",
    "%flat = reshape %cache : s32[ROWS,48]; %row = reshape %new : s32[1,48]
     %put = update_slice %flat, %row, %i, %zero; %next = reshape %put : s32[ROWS,12,4]",
    "%fill = const value=7 : s32[]; %shifted = pad %cache, %fill low=[0,1,0] high=[0,-1,0]
     %next = update_slice %shifted, %new, %i, %zero, %zero",
    "%turned = reverse %cache axes=[1]; %next = add %turned, %new",
];

/// Ways to make `%read`, which is `[12, 4]`, of `%next`.
const SUM: &str = "%read = sum %next axes=[0]";
const ROW: &str = "%got = dynamic_slice %next, %i, %zero, %zero : s32[1,12,4]
     %read = reshape %got : s32[12,4]";
const GATHER: &str = "%where = reshape %i : s32[1]; %read = gather %next, %where axes=[0]";
const BRANCH: &str = "%late = greater %i, %one
     %branch = cond %late, %next, %i then=@total else=@row; %read = result %branch index=0";
const GATHER_IN_BRANCH: &str = "%late = greater %i, %one
     %branch = cond %late, %next, %i then=@total else=@gathered; %read = result %branch index=0";
const CORNER: &str = "%got = dynamic_slice %next, %i, %i, %zero : s32[1,1,4]
     %corner = reshape %got : s32[4]; %read = broadcast %corner : s32[12,4]";

#[derive(Clone, Copy, Debug)]
struct Program {
    rows: i64,
    /// Of the rows that are written before the loop, and of those in it.
    heads: [Heads; 2],
    update: &'static str,
    read: &'static str,
    returns_state: bool,
}

impl Program {
    fn text(&self) -> String {
        let Self { rows, heads: [first, later], update, read, returns_state } = *self;
        let state = "%i: s32[], %end: s32[], %cache: s32[ROWS,12,4], %x: s32[2,12,4]";
        let sides = [("total", SUM), ("row", ROW), ("gathered", GATHER)].map(|(name, read)| {
            format!(
                "graph {name}(%next: s32[ROWS,12,4], %i: s32[]) {{
                   %zero = const value=0 : s32[]; {read}
                   return %read
                 }}"
            )
        });
        let sides = sides.join("\n");
        let text = format!(
            "# input 0: 5
             # input 1: 1
             {sides}
             graph test({state}) {{
               %go = less %i, %end
               return %go
             }}
             graph body({state}) {{
               %zero = const value=0 : s32[]; %one = const value=1 : s32[]
               {}; {update}; {read}
               %j = add %i, %one; %y = add %x, %read
               return %j, %end, %next, %y
             }}
             graph main(%end: s32[], %start: s32[], %x: s32[2,12,4]) {{
               %zero = const value=0 : s32[]; %empty = broadcast %zero : s32[ROWS,12,4]
               {}
               %cache = update_slice %empty, %prompt, %start, %zero, %zero
               %seen = sum %cache axes=[0]; %first = add %x, %seen
               %loop = while %start, %end, %cache, %first test=@test body=@body
               %last = result %loop index=2; %y = result %loop index=3
               return %y{}
             }}",
            later.text("new", "%x", 1),
            first.text("prompt", "%x", 2),
            if returns_state { ", %last" } else { "" },
        );
        let text = text.replace("ROWS", &rows.to_string()).replace("LESS", &(rows - 1).to_string());
        text.replace(';', "\n")
    }

    /// The plan's peak as a share of the whole state, and the bytes that an iteration copies.
    fn cost(&self, target: &Target) -> (f64, u64) {
        let plan = compile(&case(&self.text(), Values::Small).module, target).unwrap();
        (peak_bytes(&plan) as f64 / (self.rows * 12 * 4 * 4) as f64, bytes_copied_in_loops(&plan))
    }
}

#[test]
fn a_loop_gives_the_same_results_whatever_its_state_repeats() {
    let (mut rng, subjects) = (Rng::with_seed(20), subjects());
    let heads = [2, 3, 4, 6, 12].map(|count| [Heads::Interleaved(count), Heads::Tiled(count)]);
    let heads = [heads.as_flattened(), &[DISTINCT]].concat();
    let updates = [&[UPDATE, GUARDED, SCATTER][..], &OTHER_UPDATES].concat();
    let programs = (0..12 * updates.len()).map(|nth| {
        let [first, other] = [(); 2].map(|()| heads[rng.usize(..heads.len())]);
        Program {
            rows: 6,
            heads: [first, if rng.bool() { first } else { other }],
            update: updates[nth % updates.len()],
            read: [SUM, ROW, GATHER, CORNER, BRANCH, GATHER_IN_BRANCH][nth / updates.len() % 6],
            returns_state: rng.bool(),
        }
    });
    assert_none(programs.filter_map(|program| {
        let error = case(&program.text(), Values::Small).check(&subjects).err()?;
        Some(format!("{program:?}: {error}"))
    }));
}

#[test]
fn repeated_state_is_held_once_and_updated_in_place() {
    use Heads::{Interleaved, Tiled};
    let shares = [
        ([Interleaved(4); 2], 4.0),
        ([Tiled(3); 2], 3.0),
        ([Interleaved(6), Interleaved(4)], 2.0),
        ([Interleaved(4), DISTINCT], 1.0),
        ([DISTINCT, Interleaved(4)], 1.0),
        ([Interleaved(4), Tiled(4)], 1.0),
    ];
    for (heads, count) in shares {
        for (update, read) in
            [(UPDATE, SUM), (UPDATE, ROW), (UPDATE, BRANCH), (GUARDED, SUM), (SCATTER, ROW)]
        {
            let program = Program { rows: 1000, heads, update, read, returns_state: false };
            for target in [Target::CPU, Target::GPU] {
                let (share, copied) = program.cost(&target);
                assert!((1.0..1.2).contains(&(share * count)), "{program:?}: {share}");
                assert_eq!(copied, 0, "{program:?}");
            }
        }
    }
}

#[test]
fn state_that_each_iteration_needs_in_a_buffer_is_not_expanded_again_and_again() {
    for read in [GATHER, CORNER, GATHER_IN_BRANCH] {
        let heads = [Heads::Interleaved(4); 2];
        let program = Program { rows: 1000, heads, update: UPDATE, read, returns_state: false };
        // One copy and its expansion would be a quarter more.
        let (share, copied) = program.cost(&Target::CPU);
        assert!(share < 1.1 && copied == 0, "{program:?}: {share}, {copied}");
    }
}
