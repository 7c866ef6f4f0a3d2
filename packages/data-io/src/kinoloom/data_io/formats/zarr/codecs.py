"""The codecs that a chunk may have. They are a fixed list, since a store can also name one that runs code."""

from typing import Any

import google_crc32c

import fastdecode

from ...errors import DatasetError

_NUMCODECS = (
    *("zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "shuffle"),
    *("delta", "astype", "fixedscaleoffset", "quantize", "bitround", "packbits"),
    *("crc32", "adler32", "fletcher32"),
)
_IMAGECODECS = {
    f"imagecodecs_{name}": f"{name}_decode" for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp")
}

KNOWN = frozenset({"blosc", "crc32c", *_NUMCODECS, *_IMAGECODECS})


def decode(codec: dict[str, Any], data: Any) -> Any:
    """Undo one codec, given as zarr v2 describes it. Takes and gives any buffer."""
    name = codec["id"]
    if name == "blosc":
        return fastdecode.blosc_decompress(data, threads=1)
    if name == "crc32c" and "location" not in codec:
        data = bytes(data)
        if google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise ValueError("it fails its checksum")
        return data[:-4]
    if name in _IMAGECODECS:
        try:
            import imagecodecs
        except ImportError:
            raise DatasetError(f"the codec {name} needs another library; install imagecodecs") from None
        return getattr(imagecodecs, _IMAGECODECS[name])(data)
    import numcodecs

    return numcodecs.get_codec(codec).decode(data)
