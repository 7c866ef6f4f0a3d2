import argparse
from pathlib import Path

import pytest

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.paths import local_path


@pytest.mark.parametrize("given", ["/a b", Path("/a b"), "file:///a%20b", "FILE://localhost/a b"])
def test_names_and_file_urls_are_local(given):
    assert local_path(given) == Path("/a b")


def test_a_file_whose_name_looks_escaped_wins(tmp_path):
    (tmp_path / "a%20b").touch()
    assert local_path(f"file://{tmp_path}/a%20b") == tmp_path / "a%20b"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://bucket/out", "s3://bucket/out"),
        ("s3://me:secret@b", "s3://..."),
        ("http://h?secret", "http://..."),
    ],
)
def test_another_url_is_refused_without_its_secret(url, shown):
    with pytest.raises(UsageError) as raised:
        local_path(url)
    assert str(raised.value).startswith(f"{shown} is a URL")


def test_an_argument_expands_the_home_folder_and_is_neither_empty_nor_a_url(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert path_only("~/a") == tmp_path / "a"
    for text, cause in (("", "empty"), ("s3://bucket", "URL")):
        with pytest.raises(argparse.ArgumentTypeError, match=cause):
            path_only(text)
