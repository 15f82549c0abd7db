#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| gpuhook::fuzzing::kfd(text));
