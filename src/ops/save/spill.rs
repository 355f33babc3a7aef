//! Factors that have been computed, and wait in a file so that memory does not grow with the adapter.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::common::dtype::DType;
use crate::common::error::{IoContext, Result};
use crate::io::header::Stored;
use crate::io::input::Input;
use crate::io::staging::Staging;
use crate::linalg::LowRank;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;

pub struct Spill {
    path: PathBuf,
    file: File,
    end: AtomicU64,
}

/// Where the factors of one approximation are, and how good it is.
pub struct Spilled {
    offset: u64,
    shape: [usize; 2],
    pub rank: usize,
    pub kept: f64,
    pub total: f64,
}

impl Spill {
    pub fn beside(staging: &Staging) -> Result<Self> {
        let path = staging.scratch();
        let file = File::create_new(&path).or_cannot("write", &path)?;
        Ok(Self { path, file, end: AtomicU64::new(0) })
    }

    pub fn put(&self, LowRank { left, right, kept, total }: LowRank) -> Result<Spilled> {
        let [first, second]: [&[u8]; 2] =
            [&left, &right].map(|it| bytemuck::cast_slice(&it.values));
        let offset = self.end.fetch_add((first.len() + second.len()) as u64, Ordering::Relaxed);
        (self.file.write_all_at(first, offset))
            .and_then(|()| self.file.write_all_at(second, offset + first.len() as u64))
            .or_cannot("write", &self.path)?;
        Ok(Spilled { offset, shape: [left.cols, right.cols], rank: left.rows, kept, total })
    }

    /// The file, to be read from now on.
    pub fn finish(self) -> Result<Arc<Input>> {
        drop(self.file);
        Input::at(&self.path).map(Arc::new)
    }
}

impl Spilled {
    pub fn pair(&self, module: &str, input: &Arc<Input>) -> Pair {
        let factor = |offset: u64, cols: usize| {
            let (name, shape, input) = (module.into(), [self.rank, cols][..].into(), input.clone());
            Matrix::of(&Arc::new(Stored { name, dtype: DType::F32, shape, input, offset }))
        };
        let [rows, cols] = self.shape;
        let second = self.offset + (self.rank * rows * size_of::<f32>()) as u64;
        Pair::new(factor(self.offset, rows).t(), factor(second, cols))
    }
}
