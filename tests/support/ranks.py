"""Runs a module's cases on a group of PyTorch processes, all in one launch, and keeps each case's failure apart."""

import datetime
import importlib
import json
import traceback
from pathlib import Path

from tests.support.stand_in_driver import output_of, start_python


def failures_of(module, device, folder):
    """By case, what it raised on any rank, or "". There are two ranks on the CPU, and one on a card."""
    world = 2 if device == "cpu" else 1
    program = "from tests.support import ranks; ranks.run_rank({!r}, {!r}, {!r}, {}, {})"
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    ranks = [start_python(program.format(module, device, str(folder), at, world), **settings) for at in range(world)]
    try:
        for rank in ranks:
            output_of(rank)
    finally:
        for rank in ranks:
            rank.kill()
    reports = [json.loads(Path(folder, f"{at}.json").read_text()) for at in range(world)]
    return {name: "".join(report[name] for report in reports) for name in reports[0]}


def run_rank(module, device, folder, rank, world):
    """Each of the module's CASES takes the mesh."""
    import torch.distributed as dist

    backend = "gloo" if device == "cpu" else "nccl"
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/group", timeout, world_size=world, rank=rank)
    mesh = dist.init_device_mesh(device, (world,))
    report = {}
    for name, case in importlib.import_module(module).CASES.items():
        try:
            case(mesh)
            report[name] = ""
        except BaseException:  # pytest's failures are no Exceptions.
            report[name] = f"On rank {rank}: {traceback.format_exc()}"
    Path(folder, f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()
