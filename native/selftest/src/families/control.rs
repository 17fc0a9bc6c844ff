//! Loops and branches, whose flags the host reads while the card works, or which the card runs as a
//! region.

use crate::case::Case;

/// Collatz steps on a scalar decide how long the loop runs, and which way each iteration goes.
const GRAPHS: &str = "graph unfinished(%n: u32[], %x: u32[3,259]) {
    %one = const value=1 : u32[]
    %go = greater %n, %one
    return %go
}
graph odd(%n: u32[], %x: u32[3,259]) {
    %three = const value=3 : u32[]
    %one = const value=1 : u32[]
    %tripled = multiply %n, %three
    %next = add %tripled, %one
    %sums = cumulative %x op=sum
    return %next, %sums
}
graph even(%n: u32[], %x: u32[3,259]) {
    %one = const value=1 : u32[]
    %next = right_shift %n, %one
    %back = reverse %x
    %mixed = bitwise_xor %back, %n
    return %next, %mixed
}
graph step(%n: u32[], %x: u32[3,259]) {
    %one = const value=1 : u32[]
    %low = bitwise_and %n, %one
    %is_odd = nonzero %low
    %both = cond %is_odd, %n, %x then=@odd else=@even
    %next = result %both index=0
    %state = result %both index=1
    return %next, %state
}";

pub fn control_flow() -> Vec<Case> {
    let statements = "%mask = const value=7 : u32[]; %low = bitwise_and %seed, %mask
        %least = const value=9 : u32[]; %n = add %low, %least
        %loop = while %n, %x test=@unfinished body=@step; %y = result %loop index=1";
    // Only the scan keeps the loop from being a region.
    let sums = "%rows = sum %x axes=[1]\n%each = broadcast %rows axes=[0] : u32[3,259]\n%sums = add %each, %x";
    let in_region = GRAPHS.replace("%sums = cumulative %x op=sum", sums);
    let case = |graphs| Case::bitwise("%seed: u32[], %x: u32[3,259]", statements).calling(graphs);
    vec![case(GRAPHS), case(&in_region)]
}
