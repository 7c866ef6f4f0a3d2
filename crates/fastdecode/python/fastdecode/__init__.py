"""Bytes to arrays, in Rust."""

from fastdecode._native import DecodeError, VideoReader, decode_clips

__all__ = ["DecodeError", "VideoReader", "decode_clips"]
