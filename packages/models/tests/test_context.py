import multiprocessing
import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from kinoloom.models import WanConfig, WanTransformer

RANKS = 3


def compare(heads, height, width, compiled=False):
    torch.manual_seed(0)
    model = WanTransformer(WanConfig(12 * heads, 20, heads, 2, 4, 4, text_dim=8, image_dim=6))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    latents, target = torch.randn(2, 2, 4, 3, height, width)
    inputs = latents, 1000 * torch.rand(2, 3), torch.randn(2, 5, 8), torch.randn(2, 3, 6)

    def run():
        output = model(*inputs)
        gradients = torch.autograd.grad((output - target).square().mean(), list(model.parameters()))
        return output, torch.cat([gradient.flatten() for gradient in gradients])

    expected, expected_gradient = run()
    model.split_context(dist.group.WORLD)
    seen = []
    if compiled:
        for block in model.blocks:
            block.compile(backend="aot_eager", fullgraph=True)
    else:
        model.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[2]))
    output, gradient = run()
    dist.all_reduce(gradient)
    assert compiled or seen == [-(height * width // -4 // RANKS)]
    torch.testing.assert_close(output, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradient / RANKS, expected_gradient, atol=1e-5, rtol=0)


def rank_main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), RANKS, rank)
    compare(heads=3, height=4, width=6)
    compare(heads=4, height=4, width=10)
    compare(heads=2, height=2, width=4)  # The last rank has only padding.
    dist.destroy_process_group()


def test_ranks_that_share_a_clip_equal_one_process(tmp_path):
    """A fresh process forks the ranks, so that torch is imported once."""
    subprocess.run([sys.executable, __file__, tmp_path / "store"], check=True, timeout=300)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=rank_main, args=(rank, sys.argv[1])) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
