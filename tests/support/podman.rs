//! A podman of the test's own.
