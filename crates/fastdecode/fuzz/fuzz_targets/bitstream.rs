//! Any codec set-up and any sample give a role that makes sense, or none.

#![no_main]

use fastdecode::video::bitstream::{role, without_notes};
use fastdecode::video::container::{Codec, Coding};
use fastdecode::video::headers;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [length, rest @ ..] = input else { return };
    let Some((setup, sample)) = rest.split_at_checked(usize::from(length % 32)) else { return };
    for codec in [Codec::H264, Codec::Hevc, Codec::Vp9, Codec::Av1, Codec::Mpeg4, Codec::H263] {
        let extradata = setup.to_vec();
        let coding = Coding { codec, extradata, width: 16, height: 16, matrix: None, full_range: None };
        assert!(headers::setup(&coding, sample).len() <= sample.len());
        assert!(headers::pixel_aspect(&coding).is_none_or(|aspect| aspect > 0.0));
        if let Some(bare) = without_notes(&coding, sample) {
            assert_eq!(role(&coding, &bare), role(&coding, sample));
        }
        if let Some(role) = role(&coding, sample) {
            assert!(!role.disposable || !(role.closes_gop || role.reconfigures));
        }
    }
});
