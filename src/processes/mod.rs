//! GPU memory per process.
