//! The public types that span several layers. Each wraps the data of a lower layer, and has all of
//! its methods in one file here.

pub mod adapter;
pub mod catalog;
pub mod checkpoint;
pub mod distributed;
pub mod extract;
pub mod fused;
pub mod fusion;
pub mod inputs;
pub mod model_info;
pub mod need;
pub mod plan;
pub mod repository;
pub mod slot;
pub mod source;
pub mod stage;
pub mod summary;
pub mod tensor_info;
pub mod weights;
