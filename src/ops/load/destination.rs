//! The memory that a result is written to: MLX's, or the caller's.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crate::common::error::{Result, ensure, error};
use crate::common::part::Part;
use crate::common::threads;
use crate::exec::{Origin, Sink};
use crate::mlx::{Buffer, Tensor};

pub trait OutputMemory {
    type Tensor;

    /// Finds memory for the parts, has `write` set every byte of it, and gives it in their order.
    fn fill<T>(
        self,
        parts: &[Part],
        write: impl FnOnce(&dyn Sink) -> Result<T>,
    ) -> Result<(Vec<Self::Tensor>, T)>;
}

pub struct InMlx;

impl OutputMemory for InMlx {
    type Tensor = Tensor;

    fn fill<T>(
        self,
        parts: &[Part],
        write: impl FnOnce(&dyn Sink) -> Result<T>,
    ) -> Result<(Vec<Tensor>, T)> {
        let buffers = parts.iter().map(|part| Buffer::new(part.dtype, &part.shape));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let outcome = write(&Outputs::of(parts, &buffers))?;
        Ok((buffers.into_iter().map(Buffer::finish).collect::<Result<_>>()?, outcome))
    }
}

/// Holds the caller's function that supplies the buffer for a part.
pub struct InCaller<F>(pub F);

impl<B: AsMut<[u8]>, F: FnMut(&Part) -> Result<B>> OutputMemory for InCaller<F> {
    type Tensor = B;

    fn fill<T>(
        self,
        parts: &[Part],
        write: impl FnOnce(&dyn Sink) -> Result<T>,
    ) -> Result<(Vec<B>, T)> {
        let mut buffers = parts.iter().map(self.0).collect::<Result<Vec<_>>>()?;
        let lent = parts.iter().zip(&mut buffers).map(|(part, it)| Lent::new(part, it.as_mut()));
        let lent = lent.collect::<Result<Vec<_>>>()?;
        let outcome = write(&Outputs::of(parts, &lent))?;
        ensure!(lent.iter().all(Lent::is_filled), Mlx, "a tensor was not completely filled");
        Ok((buffers, outcome))
    }
}

/// Memory of which several threads fill different ranges.
trait Fill: Sync {
    fn fill(&self, bytes: Range<usize>, write: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()>;
}

impl Fill for Buffer {
    fn fill(&self, bytes: Range<usize>, write: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        Self::fill(self, bytes.start, bytes.len(), write)
    }
}

/// The pieces of a caller's buffer that have not been written yet, by their offsets.
struct Lent<'a>(Mutex<BTreeMap<usize, &'a mut [u8]>>);

impl<'a> Lent<'a> {
    fn new(part: &Part, buffer: &'a mut [u8]) -> Result<Self> {
        part.check_len(buffer.len())?;
        Ok(Self(Mutex::new([(0, buffer)].into())))
    }

    fn take(&self, bytes: Range<usize>) -> Option<&'a mut [u8]> {
        let mut free = threads::lock(&self.0);
        let start = *free.range(..=bytes.start).next_back()?.0;
        let (before, rest) = free.remove(&start)?.split_at_mut_checked(bytes.start - start)?;
        let (taken, after) = rest.split_at_mut_checked(bytes.len())?;
        let pieces = [(start, before), (bytes.end, after)];
        free.extend(pieces.into_iter().filter(|(_, piece)| !piece.is_empty()));
        Some(taken)
    }

    fn is_filled(&self) -> bool {
        threads::lock(&self.0).values().all(|piece| piece.is_empty())
    }
}

impl Fill for Lent<'_> {
    fn fill(&self, bytes: Range<usize>, write: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let taken = self.take(bytes.clone());
        write(taken.ok_or_else(|| error!(Mlx, "bytes {bytes:?} of a tensor are not free"))?)
    }
}

struct Outputs<'a, T>(BTreeMap<&'a str, &'a T>);

impl<'a, T> Outputs<'a, T> {
    fn of(parts: &'a [Part], memory: &'a [T]) -> Self {
        Self(parts.iter().map(|part| part.name.as_str()).zip(memory).collect())
    }
}

impl<T: Fill> Sink for Outputs<'_, T> {
    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0[name].fill(offset as usize..offset as usize + bytes.len(), |into| {
            into.copy_from_slice(bytes);
            Ok(())
        })
    }

    fn copy(&self, name: &str, origin: Origin, bytes: Range<u64>) -> Result<()> {
        let range = bytes.start as usize..bytes.end as usize;
        self.0[name].fill(range, |into| origin.read_at(bytes.start, into))
    }
}
