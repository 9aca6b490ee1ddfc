//! The ranks' output, on its way from their pipes to the pod's log and to the job's log folder.

mod archive;
mod log;
mod pipes;
mod redraw;

pub use archive::Archive;
pub use log::{Author, Log};
pub use pipes::{Output, Sink, Unfinished, last_lines, plain_text};
pub use redraw::Drawn;
