//! HIP and CUDA programs and runtimes.
