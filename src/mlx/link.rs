//! MLX's distributed calls, behind a deadline.
//!
//! They have none of their own: a stalled peer blocks them for ever, and so does any call after one
//! that failed. So they run on a thread that the caller can walk away from, and a link that has
//! failed once is never used again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::tensor::{Memory, dims, element};
use super::{Tensor, checked, ffi};
use crate::common::dtype::DType;
use crate::common::error::{Error, Result, ensure, error};

type Call = Box<dyn FnOnce(&ffi::Group) + Send>;

pub struct Link {
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    /// The way to the thread, or why there is none any more.
    calls: Mutex<Result<Sender<Call>>>,
    thread: Option<JoinHandle<()>>,
}

/// Whether a thread may have been left inside MLX.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Ends the process. MLX's destructors finalise MPI, without which `mpirun` reports a failure. But
/// they wait for every peer, and crash if a thread is still inside MLX, so only a success runs them.
pub fn exit(code: u8) -> ! {
    if code != 0 || HAS_FAILED.load(Ordering::Relaxed) {
        ffi::exit_now(code.into()).ok();
    }
    std::process::exit(code.into())
}

fn wait<T>(answer: &Receiver<Result<T>>, timeout: Duration, what: &str) -> Result<T> {
    let answer = answer.recv_timeout(timeout);
    HAS_FAILED.fetch_or(!matches!(answer, Ok(Ok(_))), Ordering::Relaxed);
    match answer {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(error!(
            Distributed,
            "{what} failed, so another rank has died or cannot be reached; see its own output ({error})"
        )),
        Err(_) => Err(error!(
            Distributed,
            "{what} timed out after {timeout:?}, so another rank is absent, stalled or dead; check that all are running, or allow more time"
        )),
    }
}

impl Link {
    pub fn join(backend: &'static str, timeout: Duration) -> Result<Self> {
        let ((calls, incoming), (joined, answer)) = (mpsc::channel::<Call>(), mpsc::channel());
        let serve = move || {
            let group = checked(ffi::join(backend));
            let place = |group: &ffi::Group| {
                Ok((
                    checked(ffi::group_rank(group))? as usize,
                    checked(ffi::group_size(group))? as usize,
                ))
            };
            joined.send(group.as_deref().map_err(Error::clone).and_then(place)).ok();
            if let Ok(group) = group {
                incoming.into_iter().for_each(|call| call(&group));
            }
        };
        let thread = thread::Builder::new().name("lorafuse-link".into()).spawn(serve);
        let thread =
            thread.map_err(|error| error!(Distributed, "cannot start a thread: {error}"))?;
        let (rank, size) = wait(&answer, timeout, "joining the group")?;
        Ok(Self { rank, size, timeout, calls: Mutex::new(Ok(calls)), thread: Some(thread) })
    }

    /// Every rank's bytes, of which all must give equally many, in rank order.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (own, total) =
            (Tensor::from_bytes(DType::U8, &[bytes.len()], bytes)?, bytes.len() * self.size);
        ensure!(!bytes.is_empty(), InvalidArgument, "there is nothing to gather");
        dims(&[total])?;
        let all = self.call("an exchange between ranks", move |group| {
            Memory::of(checked(ffi::all_gather(group, &*own.share()?))?, total)
        })?;
        Ok(all.bytes().chunks(bytes.len()).map(Vec::from).collect())
    }

    /// Sends the bare bytes of a tensor that is not empty and has a type of MLX's.
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<()> {
        let (to, tensor) = (self.peer(to)?, tensor.clone());
        self.call("sending", move |group| checked(ffi::send(group, &*tensor.share()?, to)))
    }

    /// Receives them. Nothing tells whether the sender meant the same type and shape.
    pub fn recv(&self, dtype: DType, shape: &[usize], from: usize) -> Result<Tensor> {
        let (from, element, mlx_shape) = (self.peer(from)?, element(dtype)?, dims(shape)?);
        let len = shape.iter().product::<usize>() * dtype.bits() / 8;
        let memory = self.call("receiving", move |group| {
            let like = checked(ffi::allocate(&mlx_shape, element))?;
            Memory::of(checked(ffi::recv_like(group, &like, from))?, len)
        })?;
        Ok(Tensor::new(memory, dtype, shape.into()))
    }

    /// Marks the link as unusable, because the ranks no longer agree on what comes next.
    pub fn abandon(&self, why: Error) -> Error {
        *self.calls.lock().unwrap_or_else(PoisonError::into_inner) = Err(why.clone());
        why
    }

    pub fn peer(&self, rank: usize) -> Result<i32> {
        ensure!(
            rank < self.size && rank != self.rank,
            InvalidArgument,
            "{rank} is not another rank of this group of {}",
            self.size
        );
        Ok(rank as i32)
    }

    fn call<T: Send + 'static>(
        &self,
        what: &str,
        call: impl FnOnce(&ffi::Group) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut calls = self.calls.lock().unwrap_or_else(PoisonError::into_inner);
        let (done, answer) = mpsc::channel();
        calls
            .as_ref()
            .map_err(Error::clone)?
            .send(Box::new(move |group| drop(done.send(call(group)))))
            .ok();
        wait(&answer, self.timeout, what).inspect_err(|error| *calls = Err(error.clone()))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let calls = self.calls.get_mut().unwrap_or_else(PoisonError::into_inner);
        // The thread of a failed link may never end.
        let is_sound =
            std::mem::replace(calls, Err(error!(Distributed, "the group was left"))).is_ok();
        if let Some(thread) = self.thread.take().filter(|_| is_sound) {
            thread.join().ok();
        }
    }
}
