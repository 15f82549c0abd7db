//! The rules. Each is a pure function from facts to a verdict: no I/O, and no knowledge of engines.

pub mod site;
mod verdict;

pub use verdict::{Part, Verdict};

use crate::plan::Facts;

pub struct Rule {
    pub name: &'static str,
    pub on_by_default: bool,
    /// These three are sentences for `gpuhook rules` and the manual.
    pub condition: &'static str,
    pub effect: &'static str,
    pub cost: &'static str,
    pub decide: fn(&Facts) -> Verdict,
}

/// Declares each module, and lists its `RULE`.
macro_rules! built_in {
    ($($module:ident,)*) => {
        $(pub mod $module;)*
        pub static BUILT_IN: &[Rule] = &[$($module::RULE),*];
    };
}

built_in! {
    flashinfer_cuda_norm,
    custom_all_reduce,
    vram,
    nccl_p2p,
    process_memory,
    cpu_threads,
    shared_memory,
    device_visibility,
    gpu_code,
    scratch_reclaim,
    tpu_bounds,
    tpu_hugepages,
}
