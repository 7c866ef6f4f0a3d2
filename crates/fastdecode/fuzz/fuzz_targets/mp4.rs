#![no_main]

mod container;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if !file.starts_with(b"\x1a\x45\xdf\xa3") {
        container::check(file);
    }
});
