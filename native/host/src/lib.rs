//! What the host's routines share: the threads that a device lends, working memory whose lack is an
//! error, and vectors.

#![forbid(unsafe_code)]

mod error;
pub mod lanes;
mod room;
mod workers;

pub use error::{Error, Result, check_room, collect, zeros};
pub use room::{Need, Room, Shares};
pub use workers::{PIECE, Workers, rows_per_piece};
