"""A MkDocs hook that gives the site the repository's layout, so that a link works in both.

The site starts from the README, and holds every file that can be reached from it by links.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"\]\((?!https?:)([^)#\s]+)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        path = waiting.pop().resolve()
        if path in reached or not path.is_file():  # MkDocs itself reports a link that leads nowhere.
            continue
        reached.add(path)
        if path.suffix == ".md":
            waiting += [path.parent / link for link in LINK.findall(path.read_text(encoding="utf-8"))]

    theme = [file for file in files if file.src_dir != config.docs_dir]
    names = sorted(path.relative_to(ROOT).as_posix() for path in reached)
    pages = [File(name, str(ROOT), config.site_dir, config.use_directory_urls) for name in names]
    return Files([*theme, *pages])
