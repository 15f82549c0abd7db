//! Writes the first inputs of the binary formats into the folders under the first argument.

#![allow(dead_code)]

#[path = "../tests/nri/runtime/protobuf.rs"]
mod protobuf;
#[path = "../tests/targets/samples.rs"]
mod samples;

use std::path::PathBuf;

// For the coverage hooks, which every crate here is built with.
use libfuzzer_sys as _;
use protobuf::fields;
use samples::{ZLIB, ZSTD, amd_code_object, bundle, compressed, cuda_library, fatbin, hip_library};

fn main() -> std::io::Result<()> {
    let plain = bundle(&["gfx942:xnack-", "gfx1100"]);
    let gpu_code = vec![
        compressed(1, ZLIB, &plain),
        compressed(2, ZSTD, &plain),
        hip_library(&[compressed(3, ZSTD, &plain), plain.clone()]),
        cuda_library(&[fatbin(&["sm_90", "compute_90"])]),
        amd_code_object(0x4c),
        plain,
    ];
    let node = fields().with(1, "/dev/nvidia0").with(2, "c").number(3, 195);
    let container = fields().with(1, "id").with(7, "vllm").with(8, "A=1").with(11, fields().with(2, node));
    let payload = fields().with(1, fields().with(2, "pod")).with(2, container);
    let nri_frames = ["CreateContainer", "Configure", "Synchronize"].map(|method| {
        let request = fields().with(1, "nri.pkg.api.v1alpha1.Plugin").with(2, method).with(3, &payload);
        let (request, number) = (request.as_ref(), |number: usize| (number as u32).to_be_bytes());
        let headers = [1, request.len() + 10, request.len(), 1].map(number).concat();
        [&[200], &headers[..], &[1, 0], request].concat()
    });

    let corpus = PathBuf::from(std::env::args_os().nth(1).expect("a folder is named"));
    for (target, inputs) in [("gpu_code", gpu_code), ("nri_frames", nri_frames.into())] {
        std::fs::create_dir_all(corpus.join(target))?;
        for (number, input) in inputs.iter().enumerate() {
            std::fs::write(corpus.join(format!("{target}/seed-{number}")), input)?;
        }
    }
    Ok(())
}
