#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(gpuhook::fuzzing::gpu_code(bytes)));
