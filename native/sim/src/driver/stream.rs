//! Streams. Work runs as late as the API allows, so a missing synchronisation shows.
//!
//! Waiting for a stream runs its queue and whatever that waits for, and nothing else. A wait
//! always names work that was queued before it, so waits cannot form a cycle.

use std::collections::VecDeque;

use super::context::Context;
use super::work::Work;
use super::{Handle, new_handle};
use crate::status::{Outcome, Status, require};

pub const NULL_STREAM: Handle = 0;
const LEGACY_STREAM: Handle = 1;
/// A real queue makes its caller wait at about this depth too.
const MAX_QUEUED: usize = 1024;

/// The moment at which a stream has finished `count` items.
#[derive(Clone, Copy)]
pub struct Point {
    stream: Handle,
    count: u64,
}

pub struct Stream {
    queue: VecDeque<Work>,
    finished: u64,
    /// Its end at the last query.
    asked: u64,
    /// Whether it is ordered with the null stream.
    blocking: bool,
    /// A destroyed stream is kept until its work is done.
    destroyed: bool,
}

impl Stream {
    pub fn new(blocking: bool) -> Stream {
        Stream { queue: VecDeque::new(), finished: 0, asked: 0, blocking, destroyed: false }
    }

    fn end(&self, stream: Handle) -> Point {
        Point { stream, count: self.finished + self.queue.len() as u64 }
    }
}

impl Context {
    pub fn create_stream(&mut self, blocking: bool) -> Handle {
        let handle = new_handle();
        self.streams.insert(handle, Stream::new(blocking));
        handle
    }

    pub(super) fn created_streams(&self) -> usize {
        self.streams.values().filter(|stream| !stream.destroyed).count() - 1
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Outcome {
        require(self.end(handle)?.stream != NULL_STREAM, Status::INVALID_HANDLE)?;
        self.stream(handle).destroyed = true;
        self.streams.retain(|_, stream| !(stream.destroyed && stream.queue.is_empty()));
        Ok(())
    }

    fn stream(&mut self, handle: Handle) -> &mut Stream {
        self.streams.get_mut(&handle).expect("the handle was checked")
    }

    /// The end of what a stream holds now.
    pub(super) fn end(&self, handle: Handle) -> Outcome<Point> {
        let handle = if handle == LEGACY_STREAM { NULL_STREAM } else { handle };
        let stream = self.streams.get(&handle).filter(|stream| !stream.destroyed);
        stream.map(|stream| stream.end(handle)).ok_or(Status::INVALID_HANDLE)
    }

    /// Queues the waits by which the null stream and the blocking streams order each other.
    fn order(&mut self, handle: Handle) -> Outcome<Handle> {
        let handle = self.end(handle)?.stream;
        if self.streams[&handle].blocking {
            let earlier = self.streams.iter().filter(|&(&other, stream)| {
                stream.blocking
                    && !stream.queue.is_empty()
                    && (handle == NULL_STREAM) != (other == NULL_STREAM)
            });
            let waits: Vec<_> =
                earlier.map(|(&other, stream)| Work::Wait(stream.end(other))).collect();
            self.stream(handle).queue.extend(waits);
        }
        Ok(handle)
    }

    pub(super) fn enqueue(&mut self, stream: Handle, work: Work) -> Outcome {
        self.enqueue_all(stream, [work])
    }

    pub(super) fn enqueue_all(
        &mut self,
        stream: Handle,
        work: impl IntoIterator<Item = Work>,
    ) -> Outcome {
        require(self.pageable_readers.is_empty(), Status::BLOCKED)?;
        let handle = self.order(stream)?;
        if self.streams[&handle].queue.len() >= MAX_QUEUED {
            self.reach(self.end(handle)?)?;
        }
        self.stream(handle).queue.extend(work);
        self.run_eager_copies()
    }

    /// The opposite order, which shows a copy that does not wait for an earlier use of its memory.
    fn run_eager_copies(&mut self) -> Outcome {
        while self.config.monitor.lock().rules.eager_copies {
            let can_run = |work: &Work| match *work {
                Work::Copy { target, source, .. } => {
                    self.is_pinned(target) || self.is_pinned(source)
                }
                Work::Wait(point) => self.has_reached(point),
                Work::Write { .. } | Work::Stamp(_) => true,
                _ => false,
            };
            let mut streams = self.streams.iter();
            let Some((&stream, next)) = streams.find(|it| it.1.queue.front().is_some_and(can_run))
            else {
                break;
            };
            self.reach(Point { stream, count: next.finished + 1 })?;
        }
        Ok(())
    }

    pub(super) fn is_hung(&self) -> bool {
        self.streams.values().flat_map(|stream| &stream.queue).any(|work| self.hangs(work))
    }

    fn has_reached(&self, point: Point) -> bool {
        self.streams.get(&point.stream).is_none_or(|stream| stream.finished >= point.count)
    }

    pub(super) fn reach(&mut self, point: Point) -> Outcome {
        let mut goals = vec![point];
        while let Some(&goal) = goals.last() {
            if self.has_reached(goal) {
                goals.pop();
                continue;
            }
            match self.streams[&goal.stream].queue[0] {
                Work::Wait(other) if !self.has_reached(other) => goals.push(other),
                ref work if self.hangs(work) => return Err(Status::BLOCKED),
                _ => {
                    let stream = self.stream(goal.stream);
                    let work = stream.queue.pop_front().expect("the goal is not reached");
                    let outcome = self.perform(work);
                    match outcome {
                        Err(Status::BLOCKED) => {
                            self.stream(goal.stream).queue.push_front(Work::Deadlock)
                        }
                        _ => self.stream(goal.stream).finished += 1,
                    }
                    outcome?;
                }
            }
        }
        Ok(())
    }

    pub fn synchronise(&mut self) -> Outcome {
        let ends: Vec<_> =
            self.streams.iter().map(|(&handle, stream)| stream.end(handle)).collect();
        ends.into_iter().try_for_each(|end| self.reach(end))
    }

    pub fn synchronise_stream(&mut self, stream: Handle) -> Outcome {
        let handle = self.order(stream)?;
        self.reach(self.end(handle)?)
    }

    /// Pending work is "not ready" once, and then runs, so that a polling loop ends.
    pub(super) fn poll(&mut self, point: Point) -> Outcome {
        let ready = self.has_reached(point);
        match self.reach(point) {
            Ok(()) | Err(Status::BLOCKED) => require(ready, Status::NOT_READY),
            fault => fault,
        }
    }

    pub fn check_stream(&self, stream: Handle) -> Outcome {
        self.end(stream).map(drop)
    }

    /// Asking once runs nothing, so that a caller who only looks finds the stream busy afterwards.
    pub fn query_stream(&mut self, stream: Handle) -> Outcome {
        let end = self.end(stream)?;
        let asked = std::mem::replace(&mut self.stream(end.stream).asked, end.count);
        require(asked == end.count || self.has_reached(end), Status::NOT_READY)?;
        self.poll(end)
    }
}
