"""Follows each page from top to bottom, in a folder with the checkout's configs and the files that it names.

Python blocks share their names, TOML blocks are loaded as configs, and commands run in this process. A
comment on the line before a block changes that:

    <!-- not run: REASON -->          it is only parsed, as are its commands and their settings
    <!-- not run (TEXT): REASON -->   the same for the commands that hold TEXT; `|` parts several
    <!-- save as: NAME -->            it is written to that file too
    <!-- file: PATH -->               it quotes that file, which has tests of its own
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import reference
from PIL import Image
from simulators import Simulator, write_libero

from kinoloom.data_io import DatasetError, open_dataset, tabletop, write_video
from kinoloom.data_io.cli import main as episodes
from kinoloom.train import load_config
from kinoloom.train.cli import main as train

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md"), *ROOT.glob("[cp]*/*/README.md")])
BENCHMARKS = ROOT / "docs/reference/benchmarks.md"
"""Its commands take minutes each, and are only parsed. Some of its scripts have a command `train` too."""

PARSERS = reference.parsers()
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

SHORTER = {
    "train.steps": "2",
    "train.batch_size": "2",
    "data.tabletop.episodes": "8",
    "codec.clips": "16",
    "eval.clips": "2",
    "eval.videos": "1",
    "rollout.episodes": "2",
    "mazes.count": "4",
    "search.tests": "[[16, 1]]",
    "search.max_bfs_steps": "2",
}
"""What `--set` adds to a run, where its recipe has the key."""

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1


def test_generated_text_is_current():
    """In a process of its own, since the API's page follows the classes as they are, and tests patch them."""
    code = "from reference import *; print(*(p for p, t in pages().items() if p.read_text('utf-8') != t))"
    stale = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "docs", text=True).split()
    assert not stale, "run `uv run python docs/reference.py`"


def test_the_page_on_extending_has_the_entry_points_of_the_example():
    blocks = BLOCK.findall((ROOT / "docs/guides/extending.md").read_text(encoding="utf-8"))
    (shown,) = [tomllib.loads(text) for _, language, text in blocks if language == "toml"]
    real = tomllib.loads((ROOT / "examples/lab/pyproject.toml").read_text())
    assert shown["project"]["entry-points"] == real["project"]["entry-points"]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w/-]+\.md)\)", prose(ROOT / "README.md").partition("## Manual")[2]))
    assert listed == {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}


def test_the_pages_that_code_names_exist():
    folders = ("benchmarks", "configs", "examples", "crates/*/src", "crates/*/python", "packages/*/src")
    patterns = [f"{folder}/**/*.{suffix}" for folder in folders for suffix in ("py", "rs", "toml", "html")]
    texts = [path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern)]
    named = {name for text in texts for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).is_file()] == []


@every_page
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@every_page
def test_the_keys_and_flags_in_the_text_exist(page):
    keys = set(re.findall(r"^\| `([\w.]+)`", reference.keys(), re.MULTILINE))
    sections, unknown = {key.partition(".")[0] for key in keys}, []
    for span in re.findall(r"`([^`]+)`", prose(page)):
        key = re.match(r"(?:--set )?((\w+)\.[\w.]*\w)(?: ?=|$)", span)
        is_key = key and key[2] in sections and not re.search(r"\.(py|json|toml|sh|sbatch)$|NAME", key[1])
        if is_key and not any(f"{each}.".startswith(f"{key[1]}.") for each in keys):
            unknown.append(span)
        if page != BENCHMARKS and (command := command_of(words := span.split())):
            flags = {word.partition("=")[0] for word in words if word.startswith("--")} - {"--help"}
            unknown += [f"{command} {flag}" for flag in flags - set(PARSERS[command]._option_string_actions)]
    assert unknown == []


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The files that the pages name, and do not make themselves."""
    folder = tmp_path_factory.mktemp("inputs")
    tabletop.generate(folder / "DATASET", 8)
    episode = open_dataset(folder / "DATASET")[0]
    frames = episode.frames(episode.cameras[0], range(len(episode)))
    for name in ("scene.png", "scene.jpg"):
        Image.fromarray(frames[0]).save(folder / name)
    write_video(folder / "episode.mp4", np.tile(frames, (3, 2, 2, 1)), 30)
    np.save(folder / "plan.npy", episode.actions[:16])
    write_libero(folder / "libero_dataset")
    for task in ("open_drawer", "close_jar"):
        Simulator.write(folder / "RAW" / task / "variation0/episodes/episode0")
    return folder


@pytest.fixture
def checkout(inputs, lab, tmp_path, monkeypatch):
    for path in inputs.iterdir():
        (tmp_path / path.name).symlink_to(path)
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "wan_i2v.toml", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(inputs.with_name("cache")))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if {each[1] for each in BLOCK.findall(page.read_text("utf-8"))} - {"text"}],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_examples_run(page, checkout, monkeypatch):
    names = {"__name__": "example"}
    if "`BAGS`" in prose(page):
        pytest.importorskip("bags").write_demonstrations(Path("BAGS"))
    for mark, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if mark.startswith("save as: "):
            Path(mark.removeprefix("save as: ")).write_text(text)
        excuse = re.fullmatch(r"(?:not run|file)(?: \((.+?)\))?: .+", mark)
        if language in ("python", "py"):
            code = compile(text, str(page), "exec")
            if not excuse:
                exec(code, names)
        elif language == "toml":
            check_config(text)
        elif language in ("sh", "bash", "console"):
            for line in commands_in(text, language):
                held_back = excuse and any(part in line for part in (excuse[1] or "").split("|"))
                follow(line, monkeypatch, run=not held_back and page != BENCHMARKS)
        else:
            assert language in ("text", "csv", "json", "rust"), f"name the language of this block:\n{text}"


def check_config(text):
    """A fragment that is no edit list is taken to change the default run."""
    if "source" in (settings := tomllib.loads(text)):
        Path("fragment.toml").write_text(text)
        # Every key is checked before the path.
        with pytest.raises(DatasetError, match="does not exist; give the path"):
            open_dataset("fragment.toml")
    elif "project" not in settings:
        start = "" if {"recipe", "extends"} & set(settings) else 'extends = "wan_i2v.toml"\n'
        Path("fragment.toml").write_text(start + text)
        load_config("fragment.toml")


def commands_in(text, language):
    lines = text.replace("\\\n", " ").splitlines()
    if language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    subprocess.run(["bash", "-n"], input="\n".join(lines), text=True, check=True)
    return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]


def command_of(words):
    return next((name for name in (" ".join(words[:2]), *words[:1]) if name in PARSERS), None)


def follow(line, monkeypatch, *, run):
    for script in re.findall(r"\bbenchmarks/\w+\.py", line):
        assert (ROOT / script).is_file()
    ours = re.match(r"\s*(?:\w+=\S+ +)*(?:uv run )?((?:train|episodes|python -m) .*)", line)
    if not ours or (not run and ours[1].startswith("python")):
        assert not run, f"only train, episodes and python -m are run; mark this as not run: {line}"
        return
    words = shlex.split(ours[1], comments=True)
    if words[0] == "python":
        monkeypatch.setattr(sys, "argv", words[2:])
        runpy.run_module(words[2], run_name="__main__")
        return
    command = command_of(words)
    arguments = PARSERS[command].parse_args(words[len(command.split()) :])
    if (config := getattr(arguments, "config", None)) and (run or config.exists()):
        keys = load_config(config, arguments.set).flat()
        if command == "train":
            words += [f"--set={key}={value}" for key, value in SHORTER.items() if key in keys]
    if run:
        assert {"train": train, "episodes": episodes}[words[0]](words[1:]) == 0, line
