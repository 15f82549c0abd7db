//! Facts about one container.

pub mod document;
pub mod id;
pub mod rootfs;
pub mod spec;

pub use spec::Spec;
