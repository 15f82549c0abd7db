//! A containerd of the test's own.
