//! Host trees.
