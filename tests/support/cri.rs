//! Pods through containerd's CRI.
