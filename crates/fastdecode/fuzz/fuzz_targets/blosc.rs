//! Any bytes decompress or are refused, and any bytes survive a round trip.

#![no_main]

use std::num::NonZeroU8;

use fastdecode::blosc::{BlockTable, Codec, Settings, Shuffle, compress};

fn decompress(frame: &[u8], filler: u8) -> Option<Vec<u8>> {
    let table = BlockTable::of_frame(frame).ok().filter(|table| table.data_bytes() < 1 << 20)?;
    let mut data = vec![filler; table.data_bytes()];
    table.decompress(frame, 0, 0, &mut data, None).ok().map(|()| data)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let &[choice, level, _, typesize, ..] = input else { return };

    // With its stated length put right, a frame gets past the header far more often.
    let mut frame = input.to_vec();
    if let Some(length) = frame.get_mut(12..16) {
        length.copy_from_slice(&(input.len() as u32).to_le_bytes());
    }
    assert!(decompress(&frame, 0) == decompress(&frame, 0xAA), "some bytes were left unwritten");
    if let (Ok(table), Some(data)) = (BlockTable::of_frame(&frame), decompress(&frame, 0)) {
        let (blocks, stored) = table.locate(data.len() / 3..data.len() / 2);
        let mut part = vec![0; blocks.len()];
        if table.decompress(&frame[stored.clone()], stored.start, blocks.start, &mut part, None).is_ok() {
            assert!(part == data[blocks], "a part differs from the whole");
        }
    }

    let settings = Settings {
        typesize: NonZeroU8::new(typesize).unwrap_or(NonZeroU8::MIN),
        codec: Codec::ALL[usize::from(choice / 3) % 5],
        level: level % 10,
        shuffle: [Shuffle::None, Shuffle::Byte, Shuffle::Bit][usize::from(choice % 3)],
    };
    let frame = compress(input, settings, None).unwrap().concat();
    assert!(decompress(&frame, 0).as_deref() == Some(input));
});
