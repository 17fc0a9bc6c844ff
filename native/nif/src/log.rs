//! Sends `tracing` events to an Elixir process as `{:log, level, message}`.
//!
//! A scheduler thread may only send with its NIF's environment, which an event does not have. So
//! events cross a queue to a thread of Rexla's own. Logging never blocks: a full queue drops them.

use std::fmt::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use once_cell::sync::OnceCell;
use parking_lot::RwLock;
use rexla_runtime::Error;
use rustler::{Atom, Env, LocalPid, OwnedEnv, Term};
use tracing::field::Field;
use tracing::subscriber::{Interest, Subscriber};
use tracing::{Event, Level, Metadata, span};

use crate::failure::Result;
use crate::reply::reply;
use crate::{atoms, terms};

/// Guessed.
const QUEUED_EVENTS: usize = 1024;

/// Who gets the events, and the most verbose level that they want.
static LISTENER: RwLock<Option<(LocalPid, Level)>> = RwLock::new(None);

fn levels() -> [(Level, Atom); 4] {
    [
        (Level::ERROR, atoms::error()),
        (Level::WARN, atoms::warning()),
        (Level::INFO, atoms::info()),
        (Level::DEBUG, atoms::debug()),
    ]
}

/// Replaces the listener.
#[rustler::nif]
fn log_to<'a>(env: Env<'a>, pid: Term<'a>, level: Term<'a>) -> Term<'a> {
    static STARTED: OnceCell<()> = OnceCell::new();
    reply(env, || {
        let pid = terms::decode(pid, "a local process")?;
        let found = levels().into_iter().find(|&(_, name)| name == level);
        let (level, _) = found.ok_or_else(|| terms::refuse(level, "a log level"))?;
        *LISTENER.write() = Some((pid, level));
        STARTED.get_or_try_init(start).map(|_| atoms::ok())
    })
}

fn start() -> Result<()> {
    let failed = |cause: &dyn fmt::Display| Error::Device(format!("cannot start the log: {cause}"));
    let (queue, events) = sync_channel(QUEUED_EVENTS);
    let thread = std::thread::Builder::new().name("rexla-log".into());
    thread.spawn(move || forward(events)).map_err(|cause| failed(&cause))?;
    Ok(tracing::subscriber::set_global_default(Queue(queue)).map_err(|cause| failed(&cause))?)
}

fn forward(events: Receiver<(Level, String)>) {
    let mut env = OwnedEnv::new();
    for (level, message) in events {
        let name = levels().into_iter().find(|&(known, _)| known == level);
        let listener = *LISTENER.read();
        if let (Some((pid, _)), Some((_, name))) = (listener, name) {
            // A listener that has died is about to be replaced by its supervisor.
            let _ = env.send_and_clear(&pid, |_| (atoms::log(), name, message));
        }
    }
}

struct Queue(SyncSender<(Level, String)>);

impl Subscriber for Queue {
    /// The level can change, so no answer is cached.
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && LISTENER.read().is_some_and(|(_, level)| *metadata.level() <= level)
    }

    fn event(&self, event: &Event) {
        let mut message = String::from("Rexla:");
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, " {value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        let _ = self.0.try_send((*event.metadata().level(), message));
    }

    // No span is ever enabled.
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
