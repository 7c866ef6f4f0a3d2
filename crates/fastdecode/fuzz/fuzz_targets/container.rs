//! What the two container targets check: a file is refused, or its index holds together.

use fastdecode::video::index::Index;
use fastdecode::video::source::Source;

pub fn check(file: &[u8]) {
    let Ok(index) = Index::read(&Source::Memory(file)) else { return };
    assert!(index.fps().is_finite() && index.duration().is_finite() && index.seconds(0) == 0.0);
    for frame in (0..index.len()).step_by(index.len().div_ceil(64)) {
        let sample = index.sample(frame);
        let place = index.track.samples[sample];
        assert!(place.size > 0 && place.offset + u64::from(place.size) <= file.len() as u64);
        assert!(index.entry(sample) <= sample);
        assert!(index.frame_at(index.seconds(frame)).is_some_and(|found| found >= frame));
    }
}
