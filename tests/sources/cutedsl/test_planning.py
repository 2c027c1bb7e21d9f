"""Compiling and lowering, with no GPU."""

import pickle
import runpy

import jax
import pytest

import cubind as cb
from cubind.cutedsl import TensorSpec
from tests import ROOT
from tests.sources.cutedsl.programs import SMALL, WITHOUT_TORCH, like, needs_dsl, scale, stacked, triple
from tests.support.lowering import lower
from tests.support.stand_in_driver import run_python

pytestmark = [needs_dsl, pytest.mark.usefixtures("for_hopper")]

LAUNCHERS = "tests.sources.cutedsl.launchers"
X = cb.Spec(1000, "float32")


def test_the_example_runs_on_the_cpu_and_lowers():
    pytest.importorskip("cutlass")
    example = runpy.run_path(str(ROOT / "examples" / "cutedsl_scale.py"))
    assert "cubind_plan_v1" in lower(lambda x: example["scale"](x, factor=2.0), example["x"])


def test_shards_need_no_gathering():
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    function, _, inputs = SMALL["gradient"]
    sharded = jax.device_put(stacked(inputs), jax.NamedSharding(mesh, jax.P("batch")))
    calls = [line for line in lower(function, *sharded).splitlines() if "@cubind_plan_v1" in line]
    assert len(calls) == 2 and all("sharding_rule" in call for call in calls)


def test_a_symbolic_shape_is_an_argument():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in cb.XLA_TARGETS]
    export = jax.export.export(jax.jit(SMALL["scale"][0]), platforms=["cuda"], disabled_checks=checks)
    assert "cubind_plan_v1" in export(x).mlir_module()


def test_a_plan_prints_and_survives_being_stored():
    plan = triple.plan(X)
    assert "call    triple_in_place(stream, operand1, 1000) [sm_90a host library" in str(plan)
    assert str(pickle.loads(pickle.dumps(plan))) == str(plan)


def test_artifacts_and_a_second_process():
    (made,) = cb.cutedsl.artifacts(scale, X, factor=2.0)
    assert ".target sm_90a" in made.ptx and made.cubin.startswith(b"\x7fELF") and "llvm.func" in made.ir
    program = f"""{WITHOUT_TORCH}
    import cubind as cb
    op = cb.cutedsl.op("tests.sources.cutedsl.launchers:scale", outputs=lambda x, factor: x)
    (made,) = cb.cutedsl.artifacts(op, cb.Spec(1000, "float32"), factor=2.0)
    print(cb._core.cache_stats()["compilations"], len(made.ptx), len(made.ir))
    """
    assert run_python(program).split() == ["0", str(len(made.ptx)), str(len(made.ir))]


def test_a_function_is_cached_like_a_name_and_takes_the_dsls_own_spec(monkeypatch, tmp_path):
    monkeypatch.setenv("CUBIND_CACHE_DIR", str(tmp_path))
    program = f"""{WITHOUT_TORCH}
    import cubind as cb, cutlass.jax
    from tests.sources.cutedsl import launchers as cutedsl_launchers
    op = cb.cutedsl.op(
        cutedsl_launchers.scale, outputs=lambda x, factor: x, input_spec=cutlass.jax.TensorSpec(divisibility=4),
        output_spec=cb.cutedsl.TensorSpec(divisibility=4))
    for size in SIZES:
        op.plan(cb.Spec(size, "float32"), factor=7.0)
    print(cb._core.cache_stats()["compilations"])
    """
    assert [run_python(program.replace("SIZES", sizes)).strip() for sizes in ("8, 12", "16,")] == ["1", "0"]


@pytest.mark.parametrize(
    ("launcher", "options", "message"),
    [
        ("scale", {}, "module:function"),
        ("no_such_module:scale", {}, "there is no module no_such_module"),
        (f"{LAUNCHERS}:absent", {}, "has no attribute 'absent'"),
        (f"{LAUNCHERS}:forget_the_stream", {}, "on the default stream.*pass stream=stream"),
        (f"{LAUNCHERS}:scale", {"input_spec": [None, None]}, "2 entries for 1 tensors"),
        (f"{LAUNCHERS}:scale", {"input_spec": 3}, "pass a TensorSpec"),
        (f"{LAUNCHERS}:scale", {"input_spec": TensorSpec(mode=(1,))}, r"list each of \[0\] once"),
        (f"{LAUNCHERS}:scale", {"input_spec": TensorSpec(divisibility=16)}, r"divisibility is \(16,\)"),
        (f"{LAUNCHERS}:scale", {"input_spec": TensorSpec(divisibility=0)}, "give each size a factor"),
        (f"{LAUNCHERS}:scale", {"input_spec": TensorSpec(ptr_assumed_align=3)}, "power of two"),
    ],
)
def test_bad_input(launcher, options, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        cb.cutedsl.op(launcher, outputs=like, **options).plan(X)
