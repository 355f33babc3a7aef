//! Repositories on the Hugging Face hub. Their ids are always understood, and the feature
//! `hub-client` adds the client that fetches them and uploads to them.

#[cfg_attr(not(feature = "hub-client"), path = "no_client.rs")]
mod client;
mod event;
mod id;
mod need;

pub use client::{Hub, Writable};
pub use event::{Event, Observer};
pub use id::HubId;
pub use need::Need;
