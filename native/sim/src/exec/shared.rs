//! A block's shared memory, with checks for bounds, initialisation and races.
//!
//! Each byte has a tag for who wrote it and one for who read it since the last barrier. Two
//! threads that touch a byte between barriers race if either writes, in whichever order they
//! happened to run. Lanes of one warp get no exemption unless `bar.warp.sync` separates them.

use std::ops::Range;

use crate::ptx::flat::Layout;

/// No access since the last barrier.
const NOBODY: u16 = 0;
/// Threads of more than one warp.
const MANY: u16 = 1;
const ATOMIC: u16 = 2;
/// Writer tags that survive a barrier.
const UNWRITTEN: u16 = 0xFFFE;
const GAP: u16 = 0xFFFF;
/// Any other tag is `(warp + 1) << 6`, plus a lane or one of these.
const WARP_BITS: u16 = !63;
const BEFORE_WARP_SYNC: u16 = 32;
const SEVERAL_LANES: u16 = 33;

#[derive(Clone, Copy)]
pub struct Thread(u16);

impl Thread {
    #[inline(always)]
    pub fn new(warp: usize, lane: usize) -> Thread {
        Thread(((warp + 1) << 6 | lane) as u16)
    }

    /// Whether the access that `tag` records happened before this thread's next one.
    #[inline(always)]
    fn follows(self, tag: u16) -> bool {
        (tag == NOBODY) | (tag == self.0) | (tag == self.0 & WARP_BITS | BEFORE_WARP_SYNC)
    }

    /// The tag for this thread together with whoever `tag` records.
    #[inline(always)]
    fn join(self, tag: u16) -> u16 {
        let others = if tag & WARP_BITS == self.0 & WARP_BITS {
            tag & WARP_BITS | SEVERAL_LANES
        } else {
            MANY
        };
        if self.follows(tag) { self.0 } else { others }
    }
}

pub enum Violation {
    OutOfBounds,
    Uninitialised,
    /// Describes the earlier access.
    Race(String),
}

#[cold]
fn race<T>(tag: u16, access: &str) -> Result<T, Violation> {
    Err(Violation::Race(match tag {
        ATOMIC => "an atomic update".into(),
        _ if tag == MANY || tag & 63 >= BEFORE_WARP_SYNC => format!("a {access} by other threads"),
        _ => format!("a {access} by thread {}", ((tag >> 6) - 1) * 32 + (tag & 31)),
    }))
}

pub struct Shared {
    bytes: Vec<u8>,
    writers: Vec<u16>,
    readers: Vec<u16>,
    variables: Vec<Range<usize>>,
}

impl Shared {
    pub fn new(layout: &Layout, dynamic_bytes: usize) -> Shared {
        let dynamic = layout.dynamic_shared_at as usize;
        let size = dynamic + dynamic_bytes;
        let mut variables = layout.shared.clone();
        variables.push(dynamic..size);
        Shared {
            bytes: vec![0; size],
            writers: vec![GAP; size],
            readers: vec![NOBODY; size],
            variables,
        }
    }

    pub fn reset(&mut self) {
        for range in &self.variables {
            self.writers[range.clone()].fill(UNWRITTEN);
            self.readers[range.clone()].fill(NOBODY);
        }
    }

    /// The writers' and the readers' tags of `N` bytes.
    #[inline(always)]
    fn tags<const N: usize>(&mut self, at: usize) -> Result<[&mut [u16; N]; 2], Violation> {
        match (
            self.writers.get_mut(at..).and_then(<[u16]>::first_chunk_mut),
            self.readers.get_mut(at..).and_then(<[u16]>::first_chunk_mut),
        ) {
            (Some(writers), Some(readers)) => Ok([writers, readers]),
            _ => Err(Violation::OutOfBounds),
        }
    }

    #[inline(always)]
    pub fn load<const N: usize>(
        &mut self,
        at: usize,
        thread: Thread,
        ordered: bool,
        value: &mut [u8; N],
    ) -> Result<(), Violation> {
        let [writers, readers] = self.tags::<N>(at)?;
        if *writers != [NOBODY; N] {
            check_readable(writers, |tag| ordered || thread.follows(tag))?;
        }
        if !ordered && *readers != [MANY; N] {
            for tag in readers {
                *tag = thread.join(*tag);
            }
        }
        value.copy_from_slice(&self.bytes[at..at + N]);
        Ok(())
    }

    #[inline(always)]
    pub fn store<const N: usize>(
        &mut self,
        at: usize,
        thread: Thread,
        ordered: bool,
        value: &[u8; N],
    ) -> Result<(), Violation> {
        let [writers, readers] = self.tags::<N>(at)?;
        if (*writers == [NOBODY; N] || *writers == [UNWRITTEN; N]) && *readers == [NOBODY; N] {
            *writers = [thread.0; N];
        } else {
            self.contested_store(at, thread, ordered, value)?;
        }
        self.bytes[at..at + N].copy_from_slice(value);
        Ok(())
    }

    /// Threads may write the same value to one place, since their order cannot matter.
    #[inline(never)]
    fn contested_store(
        &mut self,
        at: usize,
        thread: Thread,
        ordered: bool,
        value: &[u8],
    ) -> Result<(), Violation> {
        if self.writers[at..at + value.len()].contains(&GAP) {
            return Err(Violation::OutOfBounds);
        }
        for (at, &byte) in (at..).zip(value) {
            let writer = if self.writers[at] == UNWRITTEN { NOBODY } else { self.writers[at] };
            if !thread.follows(self.readers[at]) {
                return race(self.readers[at], "read");
            }
            if !ordered && !thread.follows(writer) && (writer == ATOMIC || self.bytes[at] != byte) {
                return race(writer, "write");
            }
            self.writers[at] = thread.join(writer);
        }
        Ok(())
    }

    /// Applies an atomic update, and returns the old bytes.
    pub fn update<const N: usize>(
        &mut self,
        at: usize,
        thread: Thread,
        new: impl Fn([u8; N]) -> [u8; N],
    ) -> Result<[u8; N], Violation> {
        let [writers, readers] = self.tags::<N>(at)?;
        check_readable(writers, |tag| tag == ATOMIC || thread.follows(tag))?;
        if let Some(&tag) = readers.iter().find(|&&tag| !thread.follows(tag)) {
            return race(tag, "read");
        }
        let old = self.bytes[at..at + N].try_into().expect("N bytes");
        self.bytes[at..at + N].copy_from_slice(&new(old));
        self.writers[at..at + N].fill(ATOMIC);
        Ok(old)
    }

    #[inline(always)]
    fn retag(&mut self, new: impl Fn(u16) -> u16) {
        for tags in [&mut self.writers, &mut self.readers] {
            tags.iter_mut().for_each(|tag| *tag = new(*tag));
        }
    }

    /// A barrier of the whole block.
    pub fn synchronise(&mut self) {
        self.retag(|tag| if tag >= UNWRITTEN { tag } else { NOBODY });
    }

    /// A barrier of some warps. What they did counts as visible to the others too.
    pub fn synchronise_warps(&mut self, warps: u32) {
        let took_part =
            |tag: u16| tag <= ATOMIC || warps.unbounded_shr(u32::from(tag >> 6) - 1) & 1 == 1;
        self.retag(|tag| if took_part(tag) { NOBODY } else { tag });
    }

    /// `bar.warp.sync`. What the `members` did counts as visible to their whole warp.
    pub fn synchronise_lanes(&mut self, warp: usize, members: u32) {
        let own = Thread::new(warp, 0).0;
        let took_part =
            |tag: u16| tag & WARP_BITS == own && (tag & 32 != 0 || members >> (tag & 31) & 1 == 1);
        self.retag(|tag| if took_part(tag) { own | BEFORE_WARP_SYNC } else { tag });
    }
}

#[inline(never)]
fn check_readable(writers: &[u16], visible: impl Fn(u16) -> bool) -> Result<(), Violation> {
    if writers.contains(&GAP) {
        return Err(Violation::OutOfBounds);
    }
    if writers.contains(&UNWRITTEN) {
        return Err(Violation::Uninitialised);
    }
    writers.iter().find(|&&tag| !visible(tag)).map_or(Ok(()), |&tag| race(tag, "write"))
}
