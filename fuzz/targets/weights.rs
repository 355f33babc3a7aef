//! An adapter's weights file, byte for byte: a safetensors header, or torch's zip.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    lorafuse_fuzz::open(file, None);
});
