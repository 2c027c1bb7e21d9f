"""The examples that record other packages' functions."""

import importlib.util
import runpy

import pytest

from tests import ROOT
from tests.recording.programs import use_saved_recordings
from tests.support.lowering import lower
from tests.support.saved import needs_dsl_or_saved
from tests.support.transform_ops import plans_in

# By example, a kernel of its last Plan.
DSL = {
    "flash_attention": "FlashAttentionBackwardSm90",
    "cudnn_attention": "BlockSparseAttnBackwardSm90Blk128",
    "cudnn_nsa": "HopperSelectAttentionFwd",
    "quack_norm": "RMSNormBackward",
}
TRITON = {"liger_swiglu": "liger_kernel", "fla_delta_rule": "fla"}


def run(name, monkeypatch, **options):
    if name in DSL:
        use_saved_recordings(monkeypatch, name)
    elif importlib.util.find_spec(TRITON[name]) is None:
        pytest.skip(f"needs {TRITON[name]}")
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), **options)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        *(
            pytest.param(
                name, kernel, marks=[pytest.mark.saves, needs_dsl_or_saved, *[pytest.mark.long] * ("cudnn" in name)]
            )
            for name, kernel in DSL.items()
        ),
        ("fla_delta_rule", "chunk_fwd_kernel_o"),
    ],
)
def test_lowers(name, kernel, monkeypatch, for_hopper):
    example = run(name, monkeypatch)
    assert kernel in str(plans_in(lower(lambda: example["run"](example["recorded"])))[-1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*(pytest.param(name, marks=needs_dsl_or_saved) for name in DSL), "fla_delta_rule"])
def test_runs(name, monkeypatch):
    run(name, monkeypatch, run_name="__main__")


def test_liger_runs_on_the_card_or_in_the_emulator(device, monkeypatch):
    run("liger_swiglu", monkeypatch, run_name="__main__")
