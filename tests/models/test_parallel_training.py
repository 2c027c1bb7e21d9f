"""examples/parallel_training.py on a mesh, beside one device and the same model in plain JAX."""

import functools
import pickle
import runpy

import jax
import numpy as np
import pytest

from tests.support.hosts import run_on_two_hosts
from tests.support.meshes import assert_no_more_traffic

pytest.importorskip("optax")

from tests.models.parallel_model import PATH, Stock, example, train

STEPS = 3


@functools.cache
def first_step(ops, devices):
    return train(ops, jax.devices()[:devices], 1)


def assert_agree(run, other, in_loss, in_gradients):
    assert run.losses[0] == pytest.approx(other.losses[0], rel=in_loss)
    for name, expected in other.gradients.items():
        assert np.linalg.norm(run.gradients[name] - expected) < in_gradients * np.linalg.norm(expected), name


def check(run):
    """The order of a sum moves some elements to the next fp8 value, and a few tokens to another expert."""
    stock = first_step(Stock, 8)
    assert_no_more_traffic(run.traffic, stock.traffic)
    assert_agree(run, first_step(example.Cubind, 1), 0.004, 0.03)
    assert_agree(run, stock, 0.02, 0.15)
    assert max(run.losses[1:]) < 0.5 * run.losses[0], run.losses


def test_on_eight_devices():
    assert dict(example.make_mesh(jax.devices()).shape) == {"fsdp": 2, "expert": 2, "tensor": 2}
    check(train(example.Cubind, jax.devices(), STEPS))


def test_on_two_hosts(tmp_path):
    program = f"""
        import pathlib, pickle
        from tests.models.parallel_model import example, train

        run = train(example.Cubind, jax.devices(), {STEPS})
        pathlib.Path({str(tmp_path)!r}, str(jax.process_index())).write_bytes(pickle.dumps(run))
    """
    run_on_two_hosts(program, devices=4)
    run, other = (pickle.loads((tmp_path / rank).read_bytes()) for rank in "01")
    assert run.losses == other.losses
    assert np.isnan(run.gradients["['blocks']['w_in']"]).mean() == 0.5
    run.gradients = jax.tree.map(np.fmax, run.gradients, other.gradients)
    check(run)


@pytest.mark.long
def test_the_example_learns_from_new_batches(device):
    runpy.run_path(PATH, run_name="__main__")


@pytest.mark.gpu
def test_on_one_gpu():
    assert_agree(first_step(example.Cubind, 1), first_step(Stock, 1), 0.02, 0.2)
