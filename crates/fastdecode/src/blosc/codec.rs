//! The codecs inside a frame.

use lz4::block::CompressionMode;

use super::blosclz;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codec {
    BloscLz,
    Lz4,
    /// Writes the same format as `Lz4`, with more effort.
    Lz4Hc,
    Zlib,
    Zstd,
}

impl Codec {
    pub const ALL: [Self; 5] = [Self::BloscLz, Self::Lz4, Self::Lz4Hc, Self::Zlib, Self::Zstd];

    pub fn name(self) -> &'static str {
        match self {
            Self::BloscLz => "blosclz",
            Self::Lz4 => "lz4",
            Self::Lz4Hc => "lz4hc",
            Self::Zlib => "zlib",
            Self::Zstd => "zstd",
        }
    }

    /// The number in a frame's header.
    pub fn format(self) -> u8 {
        match self {
            Self::BloscLz => 0,
            Self::Lz4 | Self::Lz4Hc => 1,
            Self::Zlib => 3,
            Self::Zstd => 4,
        }
    }

    /// The most bytes that one byte of a stream can stand for.
    pub fn max_ratio(self) -> usize {
        match self {
            Self::BloscLz | Self::Lz4 | Self::Lz4Hc => 255,
            Self::Zlib => 1032,
            Self::Zstd => 32768,
        }
    }
}

/// Keeps its working memory from stream to stream.
#[derive(Default)]
pub struct Decompressor {
    zlib: Option<libdeflater::Decompressor>,
    zstd: Option<zstd_safe::DCtx<'static>>,
}

impl Decompressor {
    /// `None` unless the stream is sound and fills `out` exactly.
    pub fn decompress(&mut self, codec: Codec, stream: &[u8], out: &mut [u8]) -> Option<()> {
        let written = match codec {
            Codec::BloscLz => blosclz::decompress(stream, out),
            Codec::Lz4 | Codec::Lz4Hc => {
                lz4::block::decompress_to_buffer(stream, Some(out.len() as i32), out).ok()
            }
            Codec::Zlib => self.zlib.get_or_insert_default().zlib_decompress(stream, out).ok(),
            Codec::Zstd => self.zstd.get_or_insert_default().decompress(out, stream).ok(),
        };
        (written? == out.len()).then_some(())
    }
}

/// Keeps its working memory from stream to stream, which must all have the same level.
#[derive(Default)]
pub struct Compressor {
    zlib: Option<libdeflater::Compressor>,
    zstd: Option<zstd_safe::CCtx<'static>>,
}

impl Compressor {
    /// Appends `data` to `out`: compressed if that is shorter, and otherwise as it is. `level` is 1 to 9.
    pub fn compress(&mut self, codec: Codec, level: u8, data: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        if codec != Codec::BloscLz {
            out.resize(start + data.len(), 0);
        }
        let effort = i32::from(level);
        let written = match codec {
            Codec::BloscLz => {
                blosclz::compress(data, level, out);
                Some(out.len() - start)
            }
            Codec::Lz4 | Codec::Lz4Hc => {
                let mode = match codec {
                    Codec::Lz4 => CompressionMode::FAST(10 - effort),
                    _ => CompressionMode::HIGHCOMPRESSION(effort),
                };
                lz4::block::compress_to_buffer(data, Some(mode), false, &mut out[start..]).ok()
            }
            Codec::Zlib => {
                let effort = libdeflater::CompressionLvl::new(effort).unwrap_or_default();
                let zlib = self.zlib.get_or_insert_with(|| libdeflater::Compressor::new(effort));
                zlib.zlib_compress(data, &mut out[start..]).ok()
            }
            Codec::Zstd => {
                self.zstd.get_or_insert_default().compress(&mut out[start..], data, 2 * effort - 1).ok()
            }
        };
        match written {
            Some(length) if length < data.len() => out.truncate(start + length),
            _ => {
                out.truncate(start);
                out.extend_from_slice(data);
            }
        }
    }
}
