//! Matrices in memory, and their decompositions.
//!
//! QR, SVD and eigenvectors come from the LAPACK that MLX links. On Linux that has only the
//! reference BLAS, so large products go to our own kernel, and LAPACK gets small or thin matrices.
//! The last bits of a decomposition may differ between two builds of LAPACK.
#![allow(dead_code)]

mod exact;
mod inverse;
mod leading;
mod matrix;
#[cfg(test)]
mod tests;

#[allow(unused_imports)]
pub use {exact::Svd, matrix::Matrix};
