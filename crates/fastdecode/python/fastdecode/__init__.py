"""Bytes to arrays, in Rust."""

from fastdecode._native import (
    DecodeError,
    VideoReader,
    blosc_compress,
    blosc_decompress,
    decode_clips,
    decode_images,
    resize_images,
)

__all__ = [
    "DecodeError",
    "VideoReader",
    "blosc_compress",
    "blosc_decompress",
    "decode_clips",
    "decode_images",
    "resize_images",
]
