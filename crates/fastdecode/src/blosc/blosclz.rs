//! BloscLZ, a byte-oriented LZ77 of the FastLZ family.
//!
//! A control byte below 32 announces that many literals plus one. Otherwise its top three bits hold a match's
//! length less two (7: add the bytes that follow, up to one below 255), and its low five bits with one more
//! byte hold the distance less one (all ones: add a big-endian 16-bit number). A stream starts and ends with
//! literals, and the top three bits of its first byte mean nothing.

const MAX_LITERALS: usize = 32;
const MAX_NEAR: usize = 8191;
const MAX_FAR: usize = MAX_NEAR + 65535;
const LONG_MATCH: usize = 7;
/// Short copies move this many bytes whatever their length, when there is room.
const WIDE: usize = 32;

/// Returns how many bytes were written, or `None` if the stream is damaged or does not fit.
pub fn decompress(stream: &[u8], out: &mut [u8]) -> Option<usize> {
    let mut control = usize::from(stream.first()? & 31);
    let (mut read, mut written) = (1, 0);
    loop {
        if control < MAX_LITERALS {
            let length = control + 1;
            match (stream.get(read..read + WIDE), out.get_mut(written..written + WIDE)) {
                (Some(from), Some(to)) => to.copy_from_slice(from),
                _ => {
                    out.get_mut(written..written + length)?.copy_from_slice(stream.get(read..read + length)?)
                }
            }
            read += length;
            written += length;
        } else {
            let mut next = || {
                read += 1;
                stream.get(read - 1).map(|&byte| usize::from(byte))
            };
            let mut length = (control >> 5) + 2;
            let mut more = control >> 5 == LONG_MATCH;
            while more {
                let extra = next()?;
                length += extra;
                more = extra == 255;
            }
            let mut distance = (control & 31) << 8 | next()?;
            if distance == MAX_NEAR {
                distance += next()? << 8 | next()?;
            }
            copy_match(out, written.checked_sub(distance + 1)?, written, length)?;
            written += length;
        }
        let Some(&byte) = stream.get(read) else { return Some(written) };
        control = byte.into();
        read += 1;
    }
}

#[inline(always)]
fn copy_match(out: &mut [u8], from: usize, to: usize, length: usize) -> Option<()> {
    let (distance, end) = (to - from, to + length);
    if length <= WIDE && to + WIDE <= out.len() {
        if distance >= length {
            out.copy_within(from..from + WIDE, to);
        } else if distance == 1 {
            let byte = out[from];
            out[to..to + WIDE].fill(byte);
        } else {
            (0..length).for_each(|i| out[to + i] = out[from + i]);
        }
    } else if end > out.len() {
        return None;
    } else if distance == 1 {
        let byte = out[from];
        out[to..end].fill(byte);
    } else {
        // The source repeats with period `distance`, so each copy can be twice as long as the one before.
        let mut at = to;
        while at < end {
            let count = (at - from).min(end - at);
            out.copy_within(from..from + count, at);
            at += count;
        }
    }
    Some(())
}

/// Appends a stream for `data` to `out`. A higher level, up to 9, remembers more and skips less.
pub fn compress(data: &[u8], level: u8, out: &mut Vec<u8>) {
    let hash_bits = (10 + u32::from(level)).min(14);
    let patience = 4 + u32::from(level) / 3;
    let mut last_seen = vec![0u32; 1 << hash_bits];
    let word = |at: usize| bytemuck::pod_read_unaligned::<u32>(&data[at..at + 4]);

    // The C decoder drops a match that ends the stream, so the last byte is always a literal.
    let body = &data[..data.len().saturating_sub(1)];
    let (mut pending, mut at, mut misses) = (0, 1, 0usize);
    while at + 4 <= body.len() {
        let slot = &mut last_seen[(word(at).wrapping_mul(0x9E37_79B1) >> (32 - hash_bits)) as usize];
        let candidate = std::mem::replace(slot, at as u32) as usize;
        let distance = at - candidate - 1;
        if word(candidate) == word(at) && distance <= MAX_FAR {
            let length = common_prefix(&body[candidate..], &body[at..]);
            // A shorter match saves next to nothing, and every match costs the decoder a branch.
            if length >= if distance < MAX_NEAR { 5 } else { 7 } {
                push_literals(&data[pending..at], out);
                push_match(length, distance, out);
                at += length;
                (pending, misses) = (at, 0);
                continue;
            }
        }
        at += 1 + (misses >> patience);
        misses += 1;
    }
    push_literals(&data[pending..], out);
}

fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let words = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
    let whole = 8 * words.take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

fn push_literals(literals: &[u8], out: &mut Vec<u8>) {
    for run in literals.chunks(MAX_LITERALS) {
        out.push(run.len() as u8 - 1);
        out.extend_from_slice(run);
    }
}

fn push_match(length: usize, distance: usize, out: &mut Vec<u8>) {
    let near = distance.min(MAX_NEAR);
    out.push(((length - 2).min(LONG_MATCH) << 5 | near >> 8) as u8);
    if let Some(extra) = (length - 2).checked_sub(LONG_MATCH) {
        out.resize(out.len() + extra / 255, 255);
        out.push((extra % 255) as u8);
    }
    out.push(near as u8);
    if near == MAX_NEAR {
        out.extend_from_slice(&((distance - MAX_NEAR) as u16).to_be_bytes());
    }
}
