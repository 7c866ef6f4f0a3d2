"""A recipe that uses every hook: a frozen bfloat16 base from the meta device, with small trained parts."""

from typing import ClassVar

import torch
from torch import nn

from kinoloom.train import TrainError
from kinoloom.train.config import Config, Section
from kinoloom.train.recipes.base import Evaluation, Figure, Recipe, Work

NAME = "toy_recipe:ToyConfig"
WIDTH = 7


class Toy(Section):
    base_seed: int = 0
    lacks: str | None = None
    bad_every: int = 0
    most_skipped: int = 1000
    not_finite: tuple[int, ...] = ()


class ToyConfig(Config):
    model_keys: ClassVar = ("recipe",)
    toy: Toy = Toy()

    def build(self):
        return ToyRecipe(self.toy)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.empty(WIDTH, WIDTH, dtype=torch.bfloat16, device="meta"), False)
        self.bias = nn.Parameter(torch.empty(WIDTH, device="meta"))
        self.down, self.up = nn.Linear(WIDTH, 1), nn.Linear(1, WIDTH)

    def forward(self, x):
        return x + torch.tanh(x @ self.base.float() + self.up(self.down(x)) + self.bias)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.head(self.blocks(x)).sum(1)


def sample(position):
    x = torch.randn(WIDTH, generator=torch.Generator().manual_seed(position))
    return {"x": x, "y": x[0] * x[1] + x[2]}


class Samples(torch.utils.data.Dataset):
    def __init__(self, toy):
        self.toy = toy

    def __getitems__(self, positions):
        return [self._one(position) for position in positions]

    def _one(self, position):
        bad = self.toy.bad_every and position % self.toy.bad_every == 0
        poison = {"y": torch.tensor(torch.nan)} if position in self.toy.not_finite else {}
        return sample(position) | poison | {"skipped": f"episode {position % 2}: <cut>" if bad else ""}


class ToyRecipe(Recipe):
    def __init__(self, toy):
        self.toy = toy

    def open_data(self, part):
        pass

    def build_model(self, assets, device):
        return Net()

    def blocks(self, model):
        return model.blocks

    def initial_weights(self, model):
        generator = torch.Generator().manual_seed(self.toy.base_seed)
        for name, tensor in model.state_dict().items():
            if name.endswith((".base", "0.bias", "1.bias", "2.bias", "3.bias")) and name != self.toy.lacks:
                yield name, torch.randn(tensor.shape, generator=generator) / 3

    def samples(self):
        return Samples(self.toy)

    def loss(self, model, batch, generators):
        return (model(batch["x"]) - batch["y"]).square()

    def work(self, batch):
        return Work(10 * len(batch["x"]), 1e6 * len(batch["x"]))

    def check_skipped(self, causes):
        if sum(causes.values()) > self.toy.most_skipped:
            raise TrainError(f"skipped {sum(causes.values())}")

    def held_out_loss(self, model, spread):
        return (
            sum(spread(5, lambda n: sample(-1 - n), lambda batch: self.loss(model, batch, []).tolist())) / 5
        )

    def evaluate(self, model, spread):
        return Evaluation({"again": Figure(self.held_out_loss(model, spread), "The held-out loss.")})
