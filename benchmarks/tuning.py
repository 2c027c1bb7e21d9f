"""Tunes attention's workloads, and leaves in a folder a table for the card, like the shipped one."""

import argparse
import functools
import os
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import cubind as cb
from cubind._bench.jax_replay import jax_replay
from cubind._bench.suites.workloads import input_sets, one_call
from cubind._bench.top_k import TopK
from cubind._bench.workloads import WORKLOADS, Workload
from cubind._op.library import LibraryOp
from cubind._tools import timer

FOR_FEW_QUERIES = ("forward_splits", "forward_tile_heads")
"""Knobs that make these workloads up to 100 times slower, and would use up most of the search."""

# By block size: with blocks of 64, there is no ping-pong and shared memory holds fewer stages.
FORWARD_SHAPES = {
    128: {"forward_stages": (4, 6), "forward_take_turns": (0, 1)},
    64: {"forward_stages": (2, 3), "forward_step_keys": (64, 128)},
}
FORWARD_GRID = {
    "forward_q_in_registers": (0, 1),
    "l2_mib": (16, 64),
}
BACKWARD_GRID = {
    "backward_dq": (0, 1, 2),
    "backward_stages": (2, 3),
    "backward_split_columns": (0, 1),
    "l2_mib": (16, 64),
}


def top_k(block: int, tiny: bool) -> Workload:
    pattern = TopK(12, 32768, block, 0.125)
    return Workload(pattern.heads, pattern.heads, block, np.argsort(pattern.order()[0]) < pattern.kept, training=True)


CHOICES = {f"top-k-{block}": functools.partial(top_k, block) for block in (128, 64)} | WORKLOADS


def tune(folder: str, function: Callable[..., Any], arguments: tuple[Any, ...], **options: Any) -> dict[bool, Any]:
    """The results, by whether they are of the backward pass."""
    os.environ.update(CUBIND_TUNINGS="on", CUBIND_TUNING_DIR=folder)
    report = cb.autotune(jax.jit(function), *arguments, **options).report
    return {"backward" in result.problem: result for result in report}


def replay(workload: Workload, sets: list[tuple[Any, ...]], backward: bool, config: Any) -> timer.Replay:
    os.environ["CUBIND_TUNINGS"] = "off"
    attend = functools.partial(cb.attention, causal=workload.causal, layout="bhsd", config=config or None)
    if not backward:
        return jax_replay(lambda mask, q, k, v, *_: attend(q, k, v, mask), sets)
    save = jax.jit(lambda mask, *qkv: jax.vjp(lambda *qkv: attend(*qkv, mask), *qkv)[1])
    return jax_replay(lambda pull_back, cotangent: pull_back(cotangent), [(save(*each[:4]), each[4]) for each in sets])


def tune_workload(name: str, folder: str, grid: bool = False) -> None:
    workload = CHOICES[name](False)
    mask, call = jax.device_put(workload.mask), one_call(workload.causal, None)
    sets = [(mask, *arrays) for arrays in input_sets(*workload.shapes)]
    declared = LibraryOp("attention").invocation((), {}).knobs
    knobs = {knob: values for knob, values in declared.items() if knob not in FOR_FEW_QUERIES}
    searched = tune(folder, call, sets[0], force=True, knobs=knobs)
    for result in searched.values():
        print(result, flush=True)
    if grid:
        compare(name, workload, sets, searched)


def compare(name: str, workload: Workload, sets: list[tuple[Any, ...]], searched: dict[bool, Any]) -> None:
    call = one_call(workload.causal, None)
    with tempfile.TemporaryDirectory() as other:
        whole = tune(other, call, sets[0][:4], knobs=FORWARD_GRID | FORWARD_SHAPES[workload.block])
        if workload.training:
            whole[True] = tune(other, call, sets[0], knobs=BACKWARD_GRID)[True]
    for backward, result in searched.items():
        timed = [each for each in whole[backward].candidates if each.seconds]
        configs = [result.winner.config, {}, min(timed, key=lambda each: each.seconds).config]
        replays = {str(config): replay(workload, sets, backward, config) for config in configs}
        samples = dict(zip(replays, timer.measure(list(replays.values()), rounds=12), strict=True))
        tuned, heuristic, best = (statistics.median(samples[str(config)]) for config in configs)
        print(
            f"{name} {'backward' if backward else 'forward'}: tuned in {result.wall_seconds:.1f} s to {configs[0]}, "
            f"which takes {tuned * 1e3:.3f} ms: {tuned / heuristic:.3f} of the heuristic's time, "
            f"and {tuned / best:.3f} of that of {configs[2]}, the best of {len(timed)} in the grid",
            flush=True,
        )


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(CHOICES)}; by default all")
    parser.add_argument("--grid", action="store_true", help="time each result beside the best of a whole grid")
    arguments = parser.parse_args()
    for name in arguments.workloads or CHOICES:
        tune_workload(name, arguments.folder, arguments.grid)
