//! Events. Each holds the point of a stream at which it was last recorded, and the time there.

use std::sync::{Arc, OnceLock};

use super::context::Context;
use super::stream::Point;
use super::work::Work;
use super::{Handle, new_handle};
use crate::status::{Outcome, Status};

pub struct Event {
    timed: bool,
    record: Option<(Point, Arc<OnceLock<u64>>)>,
}

impl Context {
    pub fn create_event(&mut self, timed: bool) -> Handle {
        let handle = new_handle();
        self.events.insert(handle, Event { timed, record: None });
        handle
    }

    pub fn destroy_event(&mut self, event: Handle) -> Outcome {
        self.events.remove(&event).map(drop).ok_or(Status::INVALID_HANDLE)
    }

    /// Where the event was last recorded.
    fn recorded(&self, event: Handle) -> Outcome<Option<Point>> {
        let event = self.events.get(&event).ok_or(Status::INVALID_HANDLE)?;
        Ok(event.record.as_ref().map(|record| record.0))
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle) -> Outcome {
        self.recorded(event)?;
        let time = Arc::<OnceLock<_>>::default();
        self.enqueue(stream, Work::Stamp(time.clone()))?;
        let point = self.end(stream)?;
        self.events.entry(event).and_modify(|event| event.record = Some((point, time)));
        Ok(())
    }

    pub fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Outcome {
        match self.recorded(event)? {
            Some(point) => self.enqueue(stream, Work::Wait(point)),
            None => self.check_stream(stream),
        }
    }

    pub fn synchronise_event(&mut self, event: Handle) -> Outcome {
        self.recorded(event)?.map_or(Ok(()), |point| self.reach(point))
    }

    pub fn query_event(&mut self, event: Handle) -> Outcome {
        self.recorded(event)?.map_or(Ok(()), |point| self.poll(point))
    }

    /// A measure of the work done between two events, which says nothing about a card's time.
    pub fn elapsed_milliseconds(&self, start: Handle, end: Handle) -> Outcome<f32> {
        let time = |event| match self.events.get(&event) {
            Some(Event { timed: true, record: Some((_, time)) }) => {
                time.get().copied().ok_or(Status::NOT_READY)
            }
            _ => Err(Status::INVALID_HANDLE),
        };
        let (start, end) = (time(start)?, time(end)?);
        Ok((end as i64 - start as i64) as f32 / 1e6)
    }
}
