//! What can be done with a plan or an adapter.

pub mod distributed;
pub mod export;
pub mod extract;
pub mod layer;
pub mod load;
mod record;
pub mod save;
pub mod verify;
