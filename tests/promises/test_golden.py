"""Files that an earlier version wrote, which this one must still read and run."""

import pickle

import jax
import numpy as np
import pytest

import cubind as cb
from cubind import _core
from tests.promises import golden_calls_0_2
from tests.promises.golden_programs import GOLDEN, as_bytes, every_op, every_op_inputs, library_program, problems
from tests.support.meshes import make_mesh, place, run
from tests.support.stand_in_driver import run_python
from tests.support.transform_ops import assert_same, plain_shifted, plans_in, whole_numbers

OF_0_1, OF_0_2 = (every_op, every_op_inputs), (golden_calls_0_2.program, golden_calls_0_2.inputs)


def load(name):
    return jax.export.deserialize(bytearray((GOLDEN / name).read_bytes()))


@pytest.mark.parametrize("name", ["plan_v1", "steps_v1", "alternatives_v2", "host_calls_v3"])
def test_a_plan_reads_as_it_did(name):
    assert f"{cb.Plan.load(GOLDEN / f'{name}.bin')}\n" == (GOLDEN / f"{name}.txt").read_text()


@pytest.mark.parametrize("name", ["plan_v1.bin", "steps_v1.bin", "alternatives_v2.bin", "host_calls_v3.bin"])
def test_a_plan_is_written_as_it_was(name):
    """If the format changes on purpose, raise its version, add a golden file and keep the old one."""
    stored = (GOLDEN / name).read_bytes()
    assert _core.Plan.deserialize(stored).serialize() == stored


def test_the_gpu_program_names_our_target_and_holds_its_plans():
    text = load("gpu_v1.exported").mlir_module()
    assert f"@{cb.XLA_TARGETS[0]}(" in text
    assert sorted(plan.name for plan in plans_in(text)) == ["shifted", "weighted"]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 5), (700, 33)])
def test_the_gpu_program_runs(shape):
    w, x = whole_numbers(shape[1:], shape)
    assert_same(load("gpu_v1.exported").call(w, x), plain_shifted(x * w))


def test_the_program_with_a_host_launcher_stays_out_of_graphs_and_runs(device):
    stored = load("gpu_unrecorded_v1.exported")
    assert f"@{cb.XLA_TARGETS[2]}(" in stored.mlir_module()
    assert [plan.name for plan in plans_in(stored.mlir_module())] == ["waited_for"]
    if device == "cuda":
        (x,) = whole_numbers((70,))
        assert_same(stored.call(x), -x)


@pytest.mark.parametrize(("batch", "length"), [(1, 3), (3, 70)])
def test_the_cpu_program_runs(batch, length):
    inputs = whole_numbers((batch, 4, length, 8), (batch, 2, length, 8), (4,))
    assert_same(load("cpu_v1.exported").call(*inputs), library_program(*inputs))


@pytest.mark.parametrize(("name", "program", "make_inputs"), [("every_op", *OF_0_1), ("ops_of_0_2", *OF_0_2)])
def test_every_op_runs_with_every_option_and_container(name, program, make_inputs):
    inputs = make_inputs()
    stored, fresh = load(f"{name}_v1.exported").call(*inputs), jax.jit(program)(*inputs)
    assert jax.tree.flatten(as_bytes(stored)) == jax.tree.flatten(as_bytes(fresh))


@pytest.mark.parametrize(("name", "program", "make_inputs"), [("problems", *OF_0_1), ("problems_of_0_2", *OF_0_2)])
def test_tuning_tables_name_problems_as_they_did(name, program, make_inputs):
    assert problems(program, make_inputs()) == (GOLDEN / f"{name}_v1.txt").read_text()


def test_pickled_containers_load_and_name_no_private_module():
    """In a process of its own: with an old ml_dtypes, unpickling an fp8 array spoils that dtype for JAX."""
    run_python("""
        import pickle, jax
        from tests.promises.golden_programs import GOLDEN, as_bytes, blockwise, containers

        for name, expected in (("containers_v1", containers()), ("fp8_v1", blockwise())):
            stored = pickle.loads((GOLDEN / f"{name}.pickle").read_bytes())
            assert jax.tree.flatten(as_bytes(stored)) == jax.tree.flatten(as_bytes(expected))
            assert b"cubind._" not in pickle.dumps(stored)
        """)


def test_a_pickled_mask_keeps_its_rule():
    mask = pickle.loads((GOLDEN / "mask_with_rule_v2.pickle").read_bytes())
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 512, 1, 8), np.float32)
    expected = cb.attention(q, k, v, causal=True, window=(100, 0))
    np.testing.assert_allclose(cb.attention(q, k, v, mask), expected, atol=1e-5)


def test_the_sharded_program_runs_without_communication():
    mesh = make_mesh("auto", data=4, model=2)
    q, k, sinks = whole_numbers((4, 4, 9, 8), (4, 2, 9, 8), (4,))
    placed = (place(mesh, q, "data", "model"), place(mesh, k, "data", "model"), place(mesh, sinks))
    results, communication = run(load("cpu_sharded_v1.exported").call, *placed)
    assert not communication
    jax.tree.map(np.testing.assert_array_equal, results, library_program(q, k, sinks))
