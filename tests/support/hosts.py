"""Runs a program in two processes that jax.distributed joins, over the loopback address."""

import socket
import textwrap

from tests.support.stand_in_driver import output_of, start_python

_JOIN = """
import functools, os
import jax
from jaxlib import _jax

# Gloo would listen on the address of the host's name.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
address = os.environ["ADDRESS"]
jax.distributed.initialize(
    address, 2, int(os.environ["RANK"]), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
"""


def run_on_two_hosts(program, devices):
    """What each printed. Both must succeed, with that many CPU devices each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {
        "ADDRESS": address,
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices} --xla_backend_optimization_level=0",
        "no_grpc_proxy": "127.0.0.1",
    }
    processes = [start_python(_JOIN + textwrap.dedent(program), RANK=rank, **settings) for rank in range(2)]
    try:
        return [output_of(process, timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
