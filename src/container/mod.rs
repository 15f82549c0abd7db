//! Facts about one container.

pub mod cgroup;
pub mod document;
pub mod entrypoint;
pub mod grants;
pub mod id;
pub mod identity;
pub mod launcher;
pub mod limits;
pub mod rootfs;
pub mod shm;
pub mod spec;
pub mod splice;
pub mod steering;
pub mod visible;

pub use spec::Spec;
