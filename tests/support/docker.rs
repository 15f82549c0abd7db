//! A dockerd of the test's own.
