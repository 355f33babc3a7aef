//! Matrices in memory, and their decompositions.
//!
//! QR, SVD and eigenvectors come from the LAPACK that MLX links. On Linux that has only the
//! reference BLAS, so large products go to our own kernel, and LAPACK gets small or thin matrices.
//! The last bits of a decomposition may differ between two builds of LAPACK.

mod exact;
mod inverse;
mod leading;
mod low_rank;
mod matrix;
mod streamed;
#[cfg(test)]
mod tests;

pub use exact::Svd;
pub use low_rank::{LowRank, Rank};
pub use matrix::Matrix;
pub use streamed::Rows;
