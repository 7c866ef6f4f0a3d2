"""Bytes to arrays, in Rust."""

from fastdecode._native import (
    BloscReader,
    DecodeError,
    VideoReader,
    blosc_compress,
    blosc_decompress,
    blosc_write,
    decode_clips,
    decode_images,
    resize_images,
)

__all__ = [
    "BloscReader",
    "DecodeError",
    "VideoReader",
    "blosc_compress",
    "blosc_decompress",
    "blosc_write",
    "decode_clips",
    "decode_images",
    "resize_images",
]
