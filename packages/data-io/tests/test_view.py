import http.client
import json
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from kinoloom.data_io import Dataset, Episode, LeRobotWriter, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.curating import curate
from kinoloom.data_io.viewing.editor import Editor
from kinoloom.data_io.viewing.listfile import ListFile
from kinoloom.data_io.viewing.server import Server

MARKUP = "<img src=x onerror=\"document.title='owned'\"></script><b>lift</b>"


class Many(Dataset):
    """100,000 episodes of 40 steps. Camera "left" shows the step, and "right" 100 more."""

    format, path, fps = "many", Path("/data/many"), 30

    def __init__(self, draw, cameras=("left", "right"), columns=("action", "<i>force</i>")):
        self.draw, self.cameras, self.columns, self.action_columns = draw, cameras, columns, columns[:1]
        self.lengths, self.notes, self.labels = np.full(100_000, 40), (MARKUP,), {"action": ["x", MARKUP]}

    def _episode(self, index):
        return OneOfMany(self, index)


class OneOfMany(Episode):
    task = property(lambda self: "the needle" if self.index % 40_000 == 39_999 else f"job {self.index}")
    keyframes = (7, 33)
    depth_cameras = property(lambda self: self.cameras[:1])

    def task_at(self, step):
        return MARKUP if step >= 30 else self.task

    def _column(self, name):
        return np.stack([np.arange(40) + 0.5, np.full(40, np.nan)], 1)

    def _frames(self, camera, steps, size, crop):
        return self.dataset.draw(steps + 100 * (camera == "right"))

    def _depth(self, camera, steps):
        return np.tile(np.linspace(1, 3, 64, dtype=np.float32), (len(steps), 32, 1))


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(dataset):
            server = stack.enter_context(Server(dataset))
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


def fetch(port, path, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def test_only_this_dataset_is_served_and_only_to_this_machine(v3, serve):
    host, port = serve(open_dataset(v3)).server_address
    assert host == "127.0.0.1"
    assert fetch(port, "/dataset", Host="localhost:9000")[0] == 200
    for other in ("example.test", "localhost.example.test", f"127.0.0.1.example.test:{port}", ""):
        assert fetch(port, "/dataset", Host=other)[0] == fetch(port, "/", Host=other)[0] == 403
    files = ("/meta/info.json", "/../server.py", "/%2e%2e/server.py", f"/{v3}/meta/info.json")
    for path in (*files, "/episodes/3", "/episodes/-1", "/episodes/0/columns/99", "/episodes/0/streams/0/1"):
        assert fetch(port, path)[0] == 404, path


def test_the_command_prints_its_address_and_stops_on_ctrl_c(v3, capsys):
    with subprocess.Popen(
        [sys.executable, "-m", "kinoloom.data_io", "view", v3, "--port", "0"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            port = int(process.stdout.readline().rpartition(":")[2].strip("/\n"))
            assert json.loads(fetch(port, "/dataset")[1])["episodes"] == 3
            assert main(["view", str(v3), "--port", str(port)]) == 2
            assert "another --port" in capsys.readouterr().err
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1] and process.returncode == 0


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        names = ("chromium", "chromium-browser", "google-chrome", driver.chromium.executable_path)
        if not (path := next(filter(None, map(shutil.which, names)), None)):
            pytest.skip("no Chromium is installed")
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with closing(driver.chromium.launch(executable_path=path, args=[offline])) as chromium:
            yield chromium


@pytest.fixture
def visit(browser, serve):
    """Opens a dataset. The page must raise no error, and ask for nothing from elsewhere."""
    page, errors, asked, homes = browser.new_page(), [], [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: asked.append(request.url))

    def open_page(dataset):
        homes.append((server := serve(dataset)).home)
        page.goto(server.url)
        return page

    yield open_page
    page.close()
    assert errors == [] and all(url.startswith(tuple(homes)) for url in asked)


def shows(page, selector, text):
    page.locator(selector, has_text=text).first.wait_for()


SNAPSHOT = """() => ({
  position: parseInt(document.getElementById("position").textContent),
  plotted: parseFloat(document.querySelector(".legend button").lastChild.textContent),
  rows: [...document.querySelectorAll(".screen canvas")].map((canvas) =>
    [...canvas.getContext("2d").getImageData(0, 8, 64, 1).data]),
})"""


def pictures(snapshot):
    return np.array(snapshot["rows"]).reshape(-1, 1, 64, 4)


def test_cameras_and_plots_play_and_seek_in_step(visit, numbered):
    page = visit(Many(numbered.draw))

    def in_step():
        now = page.evaluate(SNAPSHOT)
        step = now["position"]
        assert numbered.read(pictures(now)[:2]) == [step, step + 100] and now["plotted"] == step + 0.5
        return step

    shows(page, ".legend", "0.5")
    shows(page, "#position", "0 / 39")
    depth = pictures(page.evaluate(SNAPSHOT))[2, 0, :, :3].sum(1)
    assert depth[0] > depth[32] > depth[63] and page.locator("#marks button").count() == 2

    page.select_option("#speed", "0.5")
    page.keyboard.press("Space")
    seen = set()
    while 39 not in seen:
        seen.add(in_step())
        assert page.inner_text("#play") == "Pause" or in_step() == 39
    assert len(seen) > 2

    keys = {"Home": 0, "]": 7, "Shift+ArrowRight": 17, "ArrowLeft": 16, "End": 39, "[": 33}
    for key, step in keys.items():
        page.keyboard.press(key)
        page.wait_for_selector(f"#position:text-matches('^{step} /')")
        assert in_step() == step
    assert page.inner_text("#instruction") == MARKUP

    chart = page.locator(".chart")
    chart.click(position={"x": chart.bounding_box()["width"] * 20 / 39, "y": 20})
    shows(page, "#position", "20 / 39")
    assert in_step() == 20
    page.select_option("#more", label="<i>force</i>")
    shows(page, ".plot:nth-child(2)", "40 NaN")
    assert page.locator("body img, body i, h2 b").count() == 0 and "owned" not in page.title()


def test_the_names_of_datasets_cameras_and_robots_stay_text(visit, numbered):
    dataset = Many(numbered.draw, cameras=(MARKUP,), columns=(f"force {MARKUP}",))
    dataset.path, dataset.robot, dataset.splits = Path("/data/<img src=x>"), MARKUP, {MARKUP: range(9)}
    page = visit(dataset)
    shows(page, ".legend", "0.5")
    page.click("#notes summary")
    text = page.inner_text("body")
    assert "<img src=x>" in text and text.count(MARKUP) >= 6, text
    assert page.locator("body img, body b:text-is('lift')").count() == 0 and "owned" not in page.title()


def test_a_large_dataset_is_paged_and_searched(visit, numbered):
    page = visit(Many(numbered.draw, cameras=()))
    shows(page, "#range", "49 of 100,000")
    page.fill("#search", "99950")
    page.keyboard.press("Enter")
    shows(page, "#instruction", "job 99950")
    page.keyboard.press("ArrowUp")
    shows(page, "#list [aria-current]", "job 99949")
    assert page.locator("#list a").count() == 50

    page.keyboard.press("/")
    page.keyboard.type("NEEDLE\n")
    shows(page, "#facts", "Episode 39999")
    page.keyboard.press("ArrowDown")
    shows(page, "#facts", "Episode 79999")
    page.go_back()
    shows(page, "#facts", "Episode 39999")
    page.goto(page.url.replace("#39999", "#100000"))
    shows(page, "#errors", "there is no episode 100000")


def test_what_is_missing_is_explained_and_the_rest_is_shown(visit, v2, numbered):
    next(v2.glob("videos/*/*/*0.mp4")).unlink()
    page = visit(open_dataset(v2))
    shows(page, ".screen", "is missing")
    page.keyboard.press("End")
    shows(page, ".legend", "-11")

    page = visit(Many(numbered.draw, columns=()))
    shows(page, "#position", "0 / 39")
    assert page.locator(".plot").count() == 0 and page.locator(".screen canvas").count() == 3


def editor_of(path, dataset=None):
    return Editor(ListFile(path, dataset, None, allow_outside=False), curate)


def press(page, *keys):
    """Returns the status, once all that the keys asked for is done."""
    for key in keys:
        page.keyboard.press(key)
    page.locator("#saved").filter(has_not_text="Saving").wait_for()
    return page.inner_text("#saved")


def test_a_list_is_made_by_keyboard_and_mouse(tmp_path, numbered, visit):
    with LeRobotWriter(tmp_path / "takes", 10) as writer:
        for episode, idle in enumerate((0, 0, 0, 25, 0)):
            moment = (np.arange(60) - idle).clip(0)
            joints = np.sin(moment[:, None] / 9 + [episode, 2]).astype(np.float32)
            pictures = {"top": numbered.draw(np.arange(60) + 1)}
            writer.add_episode("lift", {"action": joints, "observation.state": joints}, pictures)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    page = visit(editor_of(path := tmp_path / "edits.toml", tmp_path / "takes"))
    shows(page, "#proposals", "1 proposal")
    assert not path.exists()

    assert press(page, "d", "ArrowDown", "f") == "Saved to edits.toml"
    shows(page, "#facts", "Episode 1")
    press(page, "Shift+ArrowRight", "i", "End", "ArrowLeft", "o", "Shift+ArrowLeft", "s", "t")
    page.keyboard.type(f"{MARKUP} add ü")
    press(page, "Enter")
    shows(page, "#list a[data-edit*='add ü']", "lift")
    press(page, "n")
    shows(page, "#facts", "Episode 3")
    shows(page, "#proposal", "the robot is idle for the first")
    press(page, "a")
    shows(page, "#proposal", "Done")
    track, handle = (page.locator(name).bounding_box() for name in ("#parts", ".part .stop"))
    page.mouse.move(handle["x"] + 4, height := handle["y"] + 4)
    page.mouse.down()
    page.mouse.move(track["x"] + track["width"] * 49 / 59, height, steps=3)
    shows(page, "#position", "49 / 59")
    page.mouse.up()
    shows(page, "#list a[data-edit$='49']", "lift")
    start, dataset = curate(open_dataset(tmp_path / "takes")).proposals[0].keep.start, open_dataset(path)
    assert [numbered.read(each.frames("top", [0, -1])) for each in dataset] == [
        [first + 1, last + 1] for first, last in ((10, 47), (48, 58), (0, 59), (start, 49), (0, 59))
    ]
    assert [each.task for each in dataset[:3]] == ["lift", f"{MARKUP} add ü", "lift"]
    assert dataset.failed.tolist() == [True, True, False, False, False] and "owned" not in page.title()

    text = path.read_text()
    press(page, "Control+z", "u", "u")
    shows(page, "#facts", "Episode 1")
    assert "add ü" not in path.read_text() and "episodes.3" not in path.read_text()
    for _ in range(3):
        page.click("#redo")
    press(page)
    assert path.read_text() == text

    path.write_text(text.replace("drop = [0]", "drop = [0, 3]  # by hand"))
    shows(page, "#facts", "Episode 3")
    assert "episode 3 was changed in edits.toml meanwhile" in press(page, "w")
    assert page.get_attribute("#drop", "aria-pressed") == "true"
    assert press(page, "ArrowDown", "d") == "Saved to edits.toml"
    assert "drop = [0, 3, 4]  # by hand" in path.read_text()
    assert {it: it.read_bytes() for it in tmp_path.rglob("*") if it.is_file() and it != path} == before


def test_each_source_of_a_list_has_its_own_page(v3, visit):
    shutil.copytree(v3, v3.with_name("v2"))
    (path := v3.with_name("edits.toml")).write_text("[[source]]\npath = 'v3'\n[[source]]\npath = 'v2'\n")
    page = visit(editor_of(path))
    page.click("#sources a:has-text('v2')")
    shows(page, "#sources a[aria-current]", "v2")
    press(page, "d")
    assert path.read_text().startswith("[[source]]\npath = 'v3'\n[[source]]\npath = 'v2'\ndrop = [0]\n")


def test_only_the_page_with_the_key_can_write(v3, serve):
    server = serve(editor_of(path := v3.with_name("edits.toml"), v3))
    unedited = {"drop": False, "failed": False, "parts": []}
    edit = json.dumps({"episode": 1, "before": unedited, "after": unedited | {"drop": True}})

    def post(server, key, **headers):
        with closing(http.client.HTTPConnection(*server.server_address)) as connection:
            connection.request("POST", f"/edits?key={key}", edit, headers)
            return connection.getresponse().status

    ours, plain = server.home.rstrip("/"), serve(open_dataset(v3))
    assert post(server, "", Origin=ours) == post(server, plain.key, Origin=ours) == 403
    assert post(server, server.key) == post(server, server.key, Origin="http://127.0.0.1:1") == 403
    assert post(server, server.key, Origin="http://example.test", Host="example.test") == 403
    assert post(plain, plain.key, Origin=plain.home.rstrip("/")) == 403
    assert server.key.encode() not in fetch(server.server_address[1], "/", Host="example.test")[1]
    assert not path.exists() and post(server, server.key, Origin=ours) == 200
    assert open_dataset(path).lengths.tolist() == [12, 20]
