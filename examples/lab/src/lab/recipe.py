"""Behaviour cloning: the next action, from one picture and the state."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from kinoloom.data_io import DatasetError, Window, Windows, open_dataset, split_dataset
from kinoloom.train.recipes.base import Assets, Batch, Evaluation, Figure, Recipe, Spread

from .config import CloningConfig


def sample(window: Window) -> Batch:
    assert window.state is not None and window.actions is not None
    pixels = np.stack(list(window.frames.values())) / 255
    return {"seen": np.append(pixels, window.state).astype(np.float32), "action": window.actions[0]}


class Stream(Dataset[Batch]):
    def __init__(self, windows: Windows, seed: int) -> None:
        self.windows, self.seed = windows, seed

    def __getitem__(self, position: int) -> Batch:
        return sample(self.windows.at(position, self.seed))


class Cloning(Recipe):
    def __init__(self, config: CloningConfig) -> None:
        self.config = config

    def open_data(self, part: slice) -> None:
        data = self.config.data
        if data.path is None:
            raise DatasetError("this recipe needs a dataset; set data.path")
        dataset = open_dataset(data.path, name=data.name)
        if not (dataset.state_columns and dataset.action_columns):
            raise DatasetError(f"{data.path} has no state or no actions; set data.name")
        sides = split_dataset(dataset, data.held_out)
        if not all(sides):
            raise DatasetError(f"nothing of {data.path} is held out; add episodes, or raise data.held_out")
        self.training, self.held_out = (Windows(dataset, size=data.size, episodes=each) for each in sides)

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        first, width = sample(self.training[0]), self.config.network.width
        inputs, outputs = len(first["seen"]), len(first["action"])
        return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, outputs))

    def samples(self) -> Stream:
        return Stream(self.training, self.config.run.seed)

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        error: Tensor = model(batch["seen"]) - batch["action"]
        return error.abs().mean(1)

    def held_out_loss(self, model: nn.Module, spread: Spread) -> float:
        chosen = self.held_out.spread(self.config.eval.clips)
        losses = spread(
            len(chosen),
            lambda number: sample(self.held_out[chosen[number]]),
            lambda batch: self.loss(model, batch, ()).tolist(),
        )
        return float(np.mean(losses))

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        error = Figure(self.held_out_loss(model, spread), "The mean absolute error of held-out actions.")
        return Evaluation({"action_error": error})
