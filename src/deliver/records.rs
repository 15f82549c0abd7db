//! What was decided for each container.

use crate::state::StateDir;

/// Whether gpuhook has seen the container with this full id, even if it changed nothing.
pub fn exists(_state: &StateDir, _id: &str) -> bool {
    false
}
