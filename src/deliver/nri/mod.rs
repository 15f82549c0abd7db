//! The NRI service, for containerd and CRI-O.
