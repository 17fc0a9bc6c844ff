//! Drops large values on a thread of its own. A resource's destructor runs on a normal scheduler,
//! and a big executable has millions of allocations to free.

use std::sync::mpsc::{Sender, channel};

use once_cell::sync::OnceCell;

use crate::failure::surviving;

type Remains = Box<dyn Send>;

/// Drops `value` soon, or here if there is no thread to be had.
pub fn discard(value: impl Send + 'static) {
    static QUEUE: OnceCell<Sender<Remains>> = OnceCell::new();
    if let Ok(queue) = QUEUE.get_or_try_init(start) {
        let _ = queue.send(Box::new(value));
    }
}

/// Waits until all that was discarded so far is gone.
pub fn wait() {
    let (alive, dropped) = channel::<()>();
    discard(alive);
    let _ = dropped.recv();
}

fn start() -> std::io::Result<Sender<Remains>> {
    let (queue, values) = channel::<Remains>();
    let reap = move || values.into_iter().for_each(|value| surviving(|| drop(value)));
    std::thread::Builder::new().name("rexla-reaper".into()).spawn(reap).map(|_| queue)
}
