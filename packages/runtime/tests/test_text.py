import codecs

import pytest

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.text import decode_text, open_text, preview_text

TEXT = "lift the café cup\r\n数据\r"


def whole(path):
    return decode_text(path.read_bytes(), path)


def streamed(path):
    with open_text(path) as file:
        file.read(3)
        file.seek(0)
        return file.read()


@pytest.mark.parametrize("read", [whole, streamed])
@pytest.mark.parametrize("text", [TEXT, "", "a"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_utf8_and_marked_utf16_are_read(tmp_path, read, text, mark, encoding):
    (tmp_path / "a.txt").write_bytes(mark + text.encode(encoding))
    assert read(tmp_path / "a.txt") == text


@pytest.mark.parametrize("read", [whole, streamed])
@pytest.mark.parametrize("text", ["café", "a" * 100_000 + "é"], ids=["short", "long"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_other_encodings_are_refused_by_name(tmp_path, read, text, encoding):
    (tmp_path / "a.txt").write_text(text, encoding)
    with pytest.raises(UsageError, match=r"a\.txt is not UTF-8 text; save it as UTF-8"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_preview_shows_a_header_in_any_encoding(encoding):
    assert preview_text("video,caption\ncafé".encode(encoding)[:-1]).startswith("video,caption\n")
