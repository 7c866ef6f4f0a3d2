//! Any bytes decode or are refused, and the outcome does not depend on what was decoded before.

#![no_main]

use std::num::NonZeroUsize;

use fastdecode::geometry::Rect;
use fastdecode::images::{Batch, Fit};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let Ok(Batch { layout, .. }) = Batch::open(&[file], Fit::default()) else { return };
    if layout.bytes() > 1 << 18 {
        return;
    }
    let size = file.len().is_multiple_of(4).then_some((1 + file.len() as i64 % 23, 9));
    let (top, left) = (file.len() % layout.height, file.len() / 7 % layout.width);
    let (height, width) = (layout.height - top, (layout.width - left).div_ceil(2));
    let crop = file.len().is_multiple_of(5).then_some(Rect { top, left, height, width });
    let batch = Batch::open(&[file, file], Fit { crop, size, rgb: file.len().is_multiple_of(3) }).unwrap();
    let mut samples = vec![0u16; batch.layout.bytes()];
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut samples);
    bytes[..batch.layout.bytes()].fill(0xAA);
    if batch.decode(bytes, Some(NonZeroUsize::MIN)).is_ok() {
        let (first, second) = bytes.split_at(batch.layout.bytes());
        assert!(first == second, "some samples were left unwritten");
    }
});
