//! Gives hf-hub the files of an upload a piece at a time.
//!
//! It reads each file twice: to hash it, and to send it. A file that goes to Xet is streamed by a
//! task on another thread. Any other is read whole, on the calling thread, and put into the commit
//! as base64. hf-hub does that to a shard of any size if the hub offers no Xet, so a second read of
//! a large file on the calling thread is refused.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::{io, iter};

use futures_util::stream;
use hf_hub::HFError;
use hf_hub::repository::{AddSource, SourceByteStream, StreamFactory, StreamSource};

use crate::common::threads;
use crate::exec::{Progress, RunOptions};

const PIECE_BYTES: u64 = 1 << 20;
/// The hub itself takes no larger file inside a commit.
const INLINE_BYTES: u64 = 10 << 20;

/// What the files of one upload share.
pub struct Sources {
    caller: ThreadId,
    options: RunOptions,
    sent: Mutex<Progress>,
}

impl Sources {
    pub fn new(total: u64, options: &RunOptions) -> Arc<Self> {
        let sent = Mutex::new(Progress { done: 0, total });
        Arc::new(Self { caller: thread::current().id(), options: options.clone(), sent })
    }

    pub fn of(self: &Arc<Self>, path: PathBuf, size: u64) -> AddSource {
        let source = Source { all: self.clone(), path, size, is_hashed: AtomicBool::new(false) };
        AddSource::stream(StreamSource::new(Arc::new(source), size))
    }

    fn count(&self, bytes: usize) {
        let mut sent = threads::lock(&self.sent);
        sent.done += bytes as u64;
        self.options.progress.iter().for_each(|observer| observer(&sent));
    }
}

struct Source {
    all: Arc<Sources>,
    path: PathBuf,
    size: u64,
    is_hashed: AtomicBool,
}

impl Source {
    fn pieces(&self) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
        let is_sending = self.is_hashed.swap(true, Ordering::Relaxed);
        if is_sending && self.size > INLINE_BYTES && thread::current().id() == self.all.caller {
            return Err(io::Error::other(format!(
                "the hub does not take {} by Xet, which is the only way that lorafuse sends a large file; use `hf upload`, after replacing the base's README.md",
                self.path.display()
            )));
        }
        let (file, all) = (File::open(&self.path)?, self.all.clone());
        let read = move || {
            all.options.proceed().map_err(io::Error::other)?;
            let mut piece = Vec::with_capacity(PIECE_BYTES as usize);
            let count = (&file).take(PIECE_BYTES).read_to_end(&mut piece)?;
            all.count(if is_sending { count } else { 0 });
            Ok((count > 0).then_some(piece))
        };
        Ok(iter::from_fn(move || read().transpose()))
    }
}

impl StreamFactory for Source {
    fn open(&self) -> SourceByteStream {
        match self.pieces() {
            Ok(pieces) => Box::pin(stream::iter(pieces.map(|piece| Ok(piece?.into())))),
            Err(error) => Box::pin(stream::iter([Err(HFError::Io(error))])),
        }
    }
}
