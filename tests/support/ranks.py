"""Runs a module's cases on a group of PyTorch processes, all in one launch, and keeps each case's failure apart."""

import datetime
import importlib
import json
import traceback
from pathlib import Path

from tests.support.stand_in_driver import output_of, start_python


def run_cases(module, device, folder, group="CASES"):
    """`group` names a list of the module's functions, which take the mesh. The CPU has two ranks, and a card one."""
    world = 2 if device == "cpu" else 1
    program = f"from tests.support import ranks; ranks.run_rank(*{(module, group, device, str(folder), world)}, {{}})"
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    ranks = [start_python(program.format(at), **settings) for at in range(world)]
    try:
        for rank in ranks:
            output_of(rank)
    finally:
        for rank in ranks:
            rank.kill()
    reports = [json.loads(Path(folder, f"{at}.json").read_text()) for at in range(world)]
    failures = [failure for report in reports for failure in report]
    assert not failures, "\n".join(failures)


def run_rank(module, group, device, folder, world, rank):
    import torch.distributed as dist

    backend = "gloo" if device == "cpu" else "nccl"
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/group", timeout, world_size=world, rank=rank)
    mesh = dist.init_device_mesh(device, (world,))
    report = []
    for case in getattr(importlib.import_module(module), group):
        try:
            case(mesh)
        except BaseException:  # pytest's failures are no Exceptions.
            report.append(f"{case.__name__}, on rank {rank}: {traceback.format_exc()}")
    Path(folder, f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()
