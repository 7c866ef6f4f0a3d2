from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from kinoloom.data_io.maze import Maze, Traces
from kinoloom.envs.maze.env import MazeEnv
from kinoloom.train import load_config
from kinoloom.train.cli import main
from kinoloom.train.loop.optim import Optimizers, learning_rate
from kinoloom.train.recipes.maze.solving import solve, unseen_seeds

CONFIG = Path(__file__).parents[3] / "configs" / "pc_bfs.toml"
SMALL = ("mazes={size=10, count=30}", "eval.clips=4", "eval.videos=1")


@pytest.fixture
def mazes(project):
    project.config.write_text(f'extends = "{CONFIG}"\nrun.dir = "run"')
    return project


def test_it_learns_to_search_and_solves_larger_mazes(mazes):
    assert main(mazes.words(*SMALL, "train.steps=400", "search.tests=[[10, 20], [19, 5]]")) == 0
    figures, rows = mazes.figures(), mazes.metrics()
    assert figures["success_rate"] >= 0.9 and figures["success_rate_19"] > figures["baseline_success_rate_19"]
    assert rows[0]["accuracy"] == 0 and rows[-1]["accuracy"] > 0.8
    assert (rows[0]["loss"], rows[0]["baseline_loss"]) == pytest.approx(np.log([5, 4]), abs=0.15)
    assert rows[-1]["loss"] < 0.1 and rows[-1]["baseline_accuracy"] > 0.8
    page = (mazes.run / "report.html").read_text()
    assert "Frames of the learned video" in page and "Baseline accuracy" in page


def test_sgd_on_two_ranks_resumes_to_the_figures_of_one(mazes, forker):
    settings = (*SMALL, "search.tests=[[10, 3]]", "optim={kind='sgd', cooldown=0}", "train.batch_size=5")
    assert main(mazes.words(*settings, "train.steps=6")) == 0
    rows, figures = mazes.metrics(), mazes.figures()
    mazes.run = mazes.run.with_name("ranks")
    assert main(mazes.words(*settings, "train.steps=3", f"run.dir={mazes.run}")) == 0
    forker.run(2, mazes.words(*settings, "train.steps=6", f"run.dir={mazes.run}"))
    for key in ("loss", "cell_accuracy", "baseline_loss"):
        assert list(mazes.curve(key).values()) == pytest.approx([row[key] for row in rows], abs=1e-5)
    assert mazes.figures()["held_out_loss"] == pytest.approx(figures["held_out_loss"], abs=1e-5)


def test_only_shortest_paths_count():
    def expert(observations, active):
        moves = []
        for planes in observations.numpy():
            goal, here = (tuple(np.argwhere(planes[..., n])[0].tolist()) for n in (1, 2))
            moves.append(int(Maze(planes[..., 0] == 1, goal, here).action_map(999)[here]))
        return torch.tensor(moves)

    first = iter([2])

    def dawdler(observations, active):
        return (expert(observations, active) + next(first, 0)) % 4

    assert all(solve(expert, 10, range(8), "cpu")) and not any(solve(dawdler, 10, range(8), "cpu"))


def test_tests_leave_out_the_walls_of_training():
    traces, env = Traces(10, 100, 1, 0), MazeEnv(10)
    seeds = list(islice(unseen_seeds(10, traces.mazes), 30))
    assert seeds != list(range(30))
    for seed in seeds:
        env.reset(seed=seed)
        assert not any(np.array_equal(env.maze.walls, maze.walls) for maze in traces.mazes)


def test_the_schedule_by_epoch_is_that_of_torch():
    settings = "warmup_steps=0, cooldown=0, warmup_epochs=3, warmup_lr=1e-4, decay_epochs=2, lr=0.5"
    config = load_config(CONFIG, [f"optim={{{settings}}}", "train.batch_size=4"])
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    decay, expected = torch.optim.lr_scheduler.StepLR(optimizer, 2), [1e-4] * 3 * 5
    for _ in range(5):
        expected += decay.get_last_lr() * 5
        optimizer.step()
        decay.step()
    assert [learning_rate(config, step, 20) for step in range(1, 41)] == pytest.approx(expected)


@pytest.mark.parametrize(("kind", "weight"), [("sgd", 0.855), ("adam", 0.8), ("adamw", 0.9025)])
def test_each_optimizer_decays_weights_in_its_own_way(kind, weight):
    config = load_config(CONFIG, [f"optim={{kind='{kind}', lr=0.1, weight_decay=0.5, momentum=0.95}}"])
    layer = torch.nn.RMSNorm(1)
    optimizer = Optimizers(config, config.build(), layer, torch.device("cpu"))
    for _ in range(2):
        layer.weight.grad = torch.zeros(1)
        optimizer.step(0.1)
    assert layer.weight.item() == pytest.approx(weight, abs=1e-3)
