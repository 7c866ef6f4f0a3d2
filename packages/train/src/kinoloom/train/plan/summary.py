import json
from collections.abc import Callable, Sequence
from typing import Any

from kinoloom.runtime.terminal import say, show

from ..config import Config
from ..distributed.ranks import check_ranks
from .advice import remedies, speed_up
from .capacity import footprint_of
from .cluster import Cluster
from .memory import Plan


def show_plan(configure: Callable[[Sequence[str]], Config], cluster: Cluster, *, as_json: bool) -> None:
    """Print the plan and its advice. `configure` gives the config with further `--set` settings."""

    def planner(cluster: Cluster, settings: Sequence[str]) -> Plan:
        config = configure(settings)
        if cluster.gpus and config.train.precision in ("auto", "native"):
            config = configure([*settings, "train.precision=bfloat16"])
        check_ranks(config, cluster.ranks, training=True)
        return Plan(config, cluster, footprint_of(config.build()))

    plan = planner(cluster, ())
    if plan.config.train.freeze and not plan.footprint.counts_freeze:
        say("warning: this plan counts the parts in train.freeze as trained, so the run will take less")
    facts = _facts(plan)
    facts["remedies"] = [
        {"set": settings, "nodes": changed.cluster.nodes, "memory_gb": round(changed.total / 1e9, 3)}
        for settings, changed in (() if plan.fits else remedies(plan, planner))
    ]
    facts["faster"] = None
    if plan.fits and (advice := speed_up(plan, planner)):
        facts["faster"] = {"set": advice[0], "memory_gb": round(advice[1].total / 1e9, 3)}
    show(json.dumps(facts, indent=2) if as_json else "\n".join(_lines(plan, facts)))


def _facts(plan: Plan) -> dict[str, Any]:
    batch, (when, memory) = plan.config.train.batch_size, plan.peak()
    return {
        "parameters": sum(part.trained + part.frozen for part in plan.parts),
        "trained_parameters": sum(part.trained for part in plan.parts),
        "tokens_per_sample": plan.footprint.tokens,
        "tokens_per_step": batch * plan.footprint.tokens,
        "flops_per_step": round(batch * plan.footprint.flops),
        "ranks": plan.cluster.ranks,
        "shards": plan.shards,
        "samples_per_pass": plan.micro_batch_size,
        "memory_gb": round(plan.total / 1e9, 3),
        "memory_parts_gb": {name: round(size / 1e9, 3) for name, size in memory.items()},
        "peak_during": when,
        "available_gb": round(plan.cluster.memory / 1e9, 3),
        "fits": plan.fits,
    }


def _lines(plan: Plan, facts: dict[str, Any]) -> list[str]:
    config, cluster = plan.config, plan.cluster
    unit = "GPU" if cluster.gpus else "CPU rank"
    layout = f"{cluster.ranks // plan.shards} x {plan.shards} (copies x shards)"
    precision, batch = str(plan.dtype).removeprefix("torch."), plan.micro_batch_size
    rows = {
        "parameters": f"{facts['parameters']:,}, of which {facts['trained_parameters']:,} are trained",
        "tokens": f"{facts['tokens_per_sample']:,} a sample, {facts['tokens_per_step']:,} a step",
        "FLOPs": f"{facts['flops_per_step']:.3g} a step, without recomputation",
        "ranks": f"{cluster.nodes} x {cluster.per_node} (machines x {unit}s), as {layout}",
        "context": f"{config.parallel.context} of them for each sample",
        "passes": f"{config.train.accumulation} a step, each with a batch of {batch}, in {precision}",
        "memory": f"{plan.total / 1e9:.1f} GB for each {unit}, during {facts['peak_during']}",
    }
    if len(config.data.shapes) > 1:
        rows["buckets"] = f"{len(config.data.shapes)}, and these figures are those of the largest"
    if not facts["tokens_per_sample"]:
        del rows["tokens"]
    lines = [f"{name:12}{text}" for name, text in rows.items()]
    lines += [f"{size:16.1f}  {name}" for name, size in facts["memory_parts_gb"].items()]
    lines.append(f"It {'fits' if plan.fits else 'does not fit'} in {cluster.memory / 1e9:.3g} GB.")
    for remedy in facts["remedies"]:
        words = [f"--nodes {remedy['nodes']}"] * (remedy["nodes"] != cluster.nodes)
        words += [f"--set {setting}" for setting in remedy["set"]]
        lines.append(f"It would take {remedy['memory_gb']:.1f} GB with {' '.join(words)}")
    if faster := facts["faster"]:
        settings = " ".join(f"--set {setting}" for setting in faster["set"])
        lines.append(f"It would recompute less, and take {faster['memory_gb']:.1f} GB, with {settings}")
    if not plan.fits and not facts["remedies"]:
        lines.append("No setting of the trainer makes it fit; use smaller samples or a smaller model.")
    return lines
