"""The whole tuner: on the card, and with the stand-in driver, whose kernels do nothing."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubind as cb
from tests.sources.cutedsl.programs import repeated
from tests.support.command_line import cubind, error_of
from tests.support.saved import needs_dsl_or_saved
from tests.support.stand_in_driver import run_python
from tests.tools.tune.tuned_ops import launch_scale, op_with_flaws, unscaled

X = np.linspace(1, 2, 256, dtype=np.float32)


def entries_in(folder):
    (table,) = folder.glob("*.json")
    return {entry["problem"]: entry["config"] for entry in json.loads(table.read_text())["entries"]}


def outcomes(result):
    return {each.config.get("way"): (each.status, each.detail) for each in result.candidates}


@pytest.mark.gpu
@pytest.mark.parametrize("reference", [None, lambda x: 2 * x], ids=["heuristic", "reference"])
def test_a_fast_but_wrong_candidate_never_wins(reference, tuning_dir):
    op = op_with_flaws(("slow", "skips a tile", "never zeroes", "is inexact", "changes x", "quick"), reference)
    with pytest.warns(RuntimeWarning, match="way='skips a tile': wrong"):
        tuned = cb.autotune(jax.jit(op), jnp.asarray(X))
    assert entries_in(tuning_dir) == {"doubled(x: float32[256])": {"way": "'quick'"}}
    found = outcomes(tuned.report[0])
    assert found["skips a tile"][1].startswith("out[224] is")
    assert found["skips a tile"][1].endswith("(32 of 256 differ)")
    assert found["is inexact"][1].startswith("out[77] is")
    assert found["never zeroes"][0] == "wrong"
    assert found["changes x"][1].startswith("it changes an input: x[5] is")
    assert_array_equal(tuned(X), 2 * X)


@pytest.mark.gpu
def test_a_fault_or_a_hang_costs_neither_the_process_nor_any_result(tuning_dir):
    op = op_with_flaws(("slow", "faults", "hangs", "quick"))
    with pytest.warns(RuntimeWarning, match="way='faults': fault"):
        tuned = cb.autotune(jax.jit(lambda x: op(unscaled(x, factor=3.0))), jnp.asarray(X), timeout=2)
    found = outcomes(tuned.report[1])
    assert [found[way][0] for way in ("faults", "hangs", "quick")] == ["fault", "hang", "sound"]
    assert list(entries_in(tuning_dir).values()) == [{"way": "'quick'"}, {"delay": 0}]
    assert_array_equal(tuned(X), X * 3 * 2)


@pytest.mark.gpu
def test_the_reference_overrules_a_wrong_heuristic(tuning_dir):
    op = op_with_flaws(("skips a tile", "slow"), lambda x: 2 * x)
    with pytest.warns(RuntimeWarning, match="failed: no config gives the results of the reference"):
        cb.autotune(op_with_flaws(("skips a tile", "is inexact"), lambda x: 2 * x), X)
    assert entries_in(tuning_dir) == {}
    with pytest.warns(RuntimeWarning, match="heuristic: wrong"):
        assert cb.autotune(op, X).report[0].winner.config == {"way": "slow"}


@pytest.mark.gpu
def test_the_fresh_function_has_the_winner_and_an_input_in_use_is_unchanged():
    @cb.op(outputs=lambda x: x, aliases={0: 0}, knobs={"waits": (8, 0)})
    def negated(plan, x, out, *, waits):
        for _ in range(waits):
            launch_scale(plan, out, plan.scratch(x.shape, x.dtype), 1.0, 128, 200)
        launch_scale(plan, out, out, -1.0, 128)

    x, old = jnp.asarray(X), jax.jit(negated, donate_argnums=0)
    before = old.lower(x).as_text()
    tuned = cb.autotune(old, x)
    assert_array_equal(x, X)
    assert tuned.report[0].winner.config == {"waits": 0}
    assert len(tuned.lower(x).as_text()) < len(before)
    assert_array_equal(tuned(x), -X)
    assert "has it already" in cb.autotune(old, jnp.asarray(X)).report[0].skipped


@pytest.mark.gpu
def test_pytorch_takes_the_winner_at_once(capture):
    torch = pytest.importorskip("torch")

    @cb.op(outputs=lambda x: x, knobs={"delay": (2000, 0)})
    def telling(plan, x, out, *, delay):
        launch_scale(plan, x, out, 1.0 if delay else 1 + 2**-20, 128, delay)

    x = torch.ones(256, device="cuda")
    assert telling(x)[0] == telling(x)[0] == 1
    tuned = cb.autotune(telling, x)
    assert telling(x)[0] == tuned(x)[0] == 1 + 2**-20
    with capture(torch.cuda.CUDAGraph()):
        telling(x)
        with pytest.raises(cb.Unsupported, match="a graph is captured"):
            cb.autotune(telling, x)


@pytest.mark.gpu
def test_attention_forward_and_backward(tuning_dir):
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 256, 1, 128), jnp.bfloat16)
    mask = cb.BlockMask(jnp.array([[[[0, 1], [1, 0]]]]), jnp.array([[[2, 1]]]), block_size=128)
    step = jax.jit(jax.grad(lambda *qkv: jnp.square(cb.attention(*qkv, mask).astype(jnp.float32)).sum(), (0, 1, 2)))
    tuned = cb.autotune(step, q, k, v, knobs={"forward_take_turns": (0, 1), "backward_dq": (0, 2)})
    assert [[each.status for each in result.candidates] for result in tuned.report] == [["sound"] * 2] * 2
    assert [problem.partition("(")[0] for problem in entries_in(tuning_dir)] == ["attention", "attention.backward"]
    assert {each.config_source for each in cb.explain(step, *(cb.Spec(x.shape, x.dtype) for x in (q, k, v))).ops} == {
        "user table"
    }
    for got, expected in zip(tuned(q, k, v), step(q, k, v), strict=True):
        assert_allclose(np.asarray(got, np.float32), np.asarray(expected, np.float32), atol=0.02, rtol=0.02)


@pytest.mark.gpu
def test_a_norms_configs_are_sound_though_their_last_bits_differ():
    x, gamma = jax.random.normal(jax.random.key(0), (2048, 7168)), jnp.linspace(0.5, 2, 7168)
    tuned = cb.autotune(cb.mxfp8.quantize_norm, x, gamma, kind="layer", direction="both", knobs={"cluster": (0, 8, 16)})
    outcomes = [(each.status, each.detail) for each in tuned.report[0].candidates]
    assert len(outcomes) > 1 and all(status == "sound" for status, _ in outcomes), outcomes


@pytest.mark.saves
@needs_dsl_or_saved
def test_each_value_of_a_launchers_knob_has_its_own_code(for_hopper):
    assert pickle.dumps(repeated.plan(X, times=8)) != pickle.dumps(repeated.plan(X, times=1))


@pytest.mark.gpu
@needs_dsl_or_saved
def test_a_cute_dsl_launcher():
    tuned = cb.autotune(repeated, jnp.asarray(X))
    assert tuned.report[0].winner.config == {"times": 1}
    assert_array_equal(tuned(jnp.asarray(X)), 2 * X)


@pytest.mark.gpu
def test_the_command(tuning_dir):
    outcome = cubind(
        "tune", "tests.tools.tune.tuned_ops:scaled", "f32[256]", "factor=2.0", "--gradients", "--framework=jax"
    )
    assert outcome.status == 0, outcome.err
    assert "delay=0 wins" in outcome.out
    assert "Tuned 2 of 2 problems" in outcome.out
    assert entries_in(tuning_dir)["unscaled(dy: float32[256]; factor)"] == {"delay": 0}


def test_the_command_with_no_kernel_running(tuning_dir):
    program = """
        from tests.support.command_line import cubind, error_of

        arguments = ["tune", "mxfp8.quantize", "bf16[64,4096]", "--framework=numpy", "--knob", "warps_down=1,2"]
        print(cubind(*arguments).out, cubind(*arguments).out)
        print(error_of(*arguments, "--knob=warps_down=3"), error_of(*arguments, "--knob=stages=(1,2),(3,4)"))
        print(error_of("tune", "numpy:zeros", "3"))
    """
    output = run_python(program, stand_in=True)
    for part in (
        "warps_down=1 ",
        "2 configs in",
        "Tuned 1 of 1 problems",
        f"{tuning_dir / 'stand-in-0.json'} has it already",
        "knobs has warps_down=3; pass some of 1, 2, 4, 8",
        "no op has a knob stages",
        "numpy:zeros ran no cubind op",
    ):
        assert part in output
    assert len(entries_in(tuning_dir)) == 1


def test_a_worker_that_dies_or_stops_is_replaced(tuning_dir):
    program = """
        import signal
        import numpy as np
        import cubind as cb
        from cubind._tools.tune.trials import Trials

        def time(self, candidate, calls, time=Trials.time):
            if sent := {1: signal.SIGKILL, 4: signal.SIGSTOP}.get(candidate.config.get("warps_down")):
                self._worker._process.send_signal(sent)
            return time(self, candidate, calls)

        Trials.time = time
        x = np.ones((64, 4096), "bfloat16")
        print(cb.autotune(cb.mxfp8.quantize, x, knobs={"warps_down": (1, 4)}, timeout=2).report)
    """
    output = run_python(program, stand_in=True)
    assert "fault: its process ended with status -9" in output
    assert "hang: it was still running after" in output
    assert list(entries_in(tuning_dir).values()) == [{}]


def test_a_worker_that_cannot_load_the_problem_is_reported(tuning_dir):
    program = """
        import numpy as np
        import cubind as cb
        from cubind._tools.tune.trials import Trials

        def begin(self, *args, begin=Trials.begin):
            self._worker._process.kill()
            begin(self, *args)

        Trials.begin = begin
        print(cb.autotune(cb.mxfp8.quantize, np.ones((64, 4096), "bfloat16")).report)
    """
    assert "it needs a context of its own on the card" in run_python(program, stand_in=True)


def test_tuning_needs_a_gpu_and_something_to_tune(monkeypatch):
    monkeypatch.setattr(cb._core, "why_no_gpu", lambda: "there is none")
    with pytest.raises(cb.Unsupported, match="needs a GPU, but there is none"):
        cb.autotune(unscaled, X, factor=2.0)
    monkeypatch.setenv("CUBIND_TUNINGS", "off")
    with pytest.raises(cb.InvalidArgument, match="CUBIND_TUNINGS is off"):
        cb.autotune(unscaled, X, factor=2.0)
    assert "name what to tune" in error_of("tune")
    assert "pass a knob and its values" in error_of("tune", "attention", "--knob", "l2_mib")
