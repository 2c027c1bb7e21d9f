"""Every Python snippet of every page runs, and gives what its page says."""

import importlib.util
import os
import shlex
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubind as cb
from tests.manual.pages import DOCS, PAGES, blocks
from tests.manual.snippet_runner import Reader
from tests.support.command_line import cubind
from tests.support.user_kernels import module


def write_binaries():
    Path("kernels.ptx").write_text(module["add_one"].compile().ptx)
    Path("kernels.cubin").write_bytes(module["scale<float>"].compile().cubin)


def write_model():
    """A folder of the model's name takes the place of the download."""
    if importlib.util.find_spec("transformers"):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 16, "num_attention_heads": 2}
        LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=3)).save_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct"
        )


def write_video_model():
    if importlib.util.find_spec("diffusers"):
        from tests.models.diffusers_cases import wan

        wan("cpu")[0].save_pretrained("Wan-AI/Wan2.1-T2V-1.3B-Diffusers/transformer")


FILES = {"writing-ops.md": write_binaries, "other-kernels.md": write_binaries, "transformers.md": write_model}
FILES |= {"README.md": write_model, "diffusers.md": write_video_model}
CHECKS = {}


def at_the_end_of(page, section=""):
    """Adds a check, whose parameters are names of the page."""
    return lambda check: CHECKS.setdefault(page, []).append((section, check)) or check


def test_each_check_has_its_page():
    sections = {(page.name, block.section) for page in PAGES for block in blocks(page, "python")}
    assert {(page, section) for page, checks in CHECKS.items() for section, _ in checks} <= sections


def wide(array):
    return np.asarray(array.float().cpu() if hasattr(array, "cpu") else array, np.float32)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_page(device, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUBIND_TUNING_DIR", str(tmp_path / "tunings"))
    if device == "cpu":
        monkeypatch.setenv("CUBIND_ARCH", "" if page.name == "tutorial.md" else "sm_90a")  # The tutorial sets it.
    FILES.get(page.name, lambda: None)()
    planned, begin = set(), cb.PlanBuilder.__init__
    monkeypatch.setattr(cb.PlanBuilder, "__init__", lambda *args: planned.add(args[1].name) or begin(*args))

    reader = Reader(device == "cuda", monkeypatch)
    names = reader.read(page)
    if "" not in reader.missing:
        for section, check in CHECKS.get(page.name, []):
            if section not in reader.missing:
                check(**reader.results[section])
    if reader.missing:
        pytest.skip(f"ran all but the sections that lack a package: {reader.missing}")
    assert {value.__name__ for value in names.values() if isinstance(value, cb.Op)} <= planned


@at_the_end_of("README.md", "Your own kernel")
def _(scaled, **_):
    assert scaled(jax.numpy.arange(4.0), factor=2.0).tolist() == [0, 2, 4, 6]


@at_the_end_of("tutorial.md", "6. Train")
def _(x, y, silu, silu_backward, **_):
    assert_allclose(y, jax.nn.silu(x), rtol=1e-5, atol=1e-6)
    assert cb.check(silu, x)
    silu.defvjp(lambda x: (silu(x), x), lambda x, g: (silu_backward(x, g) / 2,))
    assert {fault.kind for fault in cb.check(silu, x).faults} == {"gradient"}


@at_the_end_of("writing-ops.md", "Fallbacks")
def _(x, y, z, rows, scaled, prebuilt, **_):
    assert_array_equal([y / 2, z - 0.5, rows[2, 4]], [x] * 3)
    assert_array_equal(jax.grad(lambda x: scaled(x, factor=3.0).sum())(x), 3)
    assert "scale<float>" in str(cb.op(outputs=lambda x, factor: x)(prebuilt).plan(x, factor=2.0))


@at_the_end_of("jax.md", "Export")
def _(text, q, out, y, **_):
    assert cb.XLA_TARGETS[0] in text
    assert out.sharding.is_equivalent_to(q.sharding, q.ndim)
    assert_array_equal(y, np.full((3, 4096), 2))


@at_the_end_of("pytorch.md")
def _(torch, x, y, q, **_):
    assert torch.equal(y, 2 * x.float())
    assert (q.data.dtype, q.scales.dtype) == (torch.float8_e4m3fn, torch.float8_e8m0fnu)


@at_the_end_of("pytorch.md", "One reference for both frameworks")
def _(torch, swiglu_reference, **_):
    x = np.linspace(-2, 2, 5, dtype=np.float32)
    for array in (torch.tensor(x), jax.numpy.asarray(x)):
        assert_allclose(wide(swiglu_reference(array, array)), x * x / (1 + np.exp(-x)), rtol=1e-5)


@at_the_end_of("plans.md", "Making one")
def _(cast, attend, **_):
    assert list(cb.Plan.load("scaled.plan").inputs) == ["x"]
    assert len(cast.outputs) == 4 and list(attend.outputs) == ["out", "lse"]


@at_the_end_of("other-kernels.md", "PTX and cubins")
def _(by_symbol, by_name, **_):
    assert "add_one" in by_symbol.compile().ptx and by_name.compile().resources.registers > 0


@at_the_end_of("writing-ops.md", "Pytrees and None")
def _(x, tree, **_):
    assert tree["bias"] is None
    assert_array_equal(tree["weight"], 2 * x)


@at_the_end_of("cutedsl.md", "Several steps")
def _(x, y, z, made, **_):
    assert_array_equal([y / 2, z / 4], [x] * 2)
    assert ".target sm_90a" in made.ptx


@at_the_end_of("attention.md", "Masks")
def _(mask, by_hand, dq, q, **_):
    assert f"# {mask}\n" in (DOCS / "guides/attention.md").read_text()
    assert dq.shape == q.shape
    by_hand.validate()


@at_the_end_of("paged-attention.md")
def _(out, **_):
    # The decoded token also sees 999 keys of zeros.
    assert_allclose(wide(out[0]), 1 / (1 + 999 * np.exp(-(128**0.5))), atol=0.005)
    assert_allclose(wide(out[1:]), np.ones((300, 8, 128)), atol=0.01)


@at_the_end_of("ring-attention.md")
def _(out, **_):
    assert_allclose(wide(out), np.ones((1, 2048, 2, 128)), atol=0.01)


@at_the_end_of("transformers.md", "Attention")
def _(model, **_):
    import torch

    assert model.config._attn_implementation == "streaming"
    assert model(torch.arange(5)[None]).logits.isfinite().all()


@at_the_end_of("transformers.md", "fp8 checkpoints")
def _(model, **_):
    import torch

    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.float8_e4m3fn
    assert model(torch.arange(5)[None]).logits.isfinite().all()


@at_the_end_of("diffusers.md", "Block masks")
def _(torch, model, top_k, **_):
    video, text = torch.ones(1, 4, 2, 24, 24).bfloat16(), torch.ones(1, 8, 16).bfloat16()
    assert model(video, torch.ones(1), text).sample.isfinite().all()
    assert top_k(*[torch.randn(1, 2000, 2, 8)] * 2).indices.shape == (1, 2, 16, 2)


@at_the_end_of("mxfp8.md")
def _(x, y, **_):
    assert_allclose(wide(y), wide(x), rtol=2**-4, atol=1e-4)


@at_the_end_of("mxfp8-matmul.md", "The MLA query projection")
def _(y, c, columns, **_):
    assert_array_equal(wide(y), wide(c))
    assert cb.mxfp8.dequantize(columns).shape == (64, 384)


@at_the_end_of("tuning.md")
def _(x, y, step=None, **_):
    if next(iter(x.devices())).platform == "cpu":
        assert_array_equal(y, 2 * x)
        return
    assert "6 configs in" in str(step.report)
    (table,) = Path(os.environ["CUBIND_TUNING_DIR"]).glob("*.json")
    assert "scaled(x: float32[65536]; factor)" in table.read_text()


@at_the_end_of("debugging.md")
def _(column_sums, x, **_):
    assert "fill" not in str(column_sums.plan(x))


@at_the_end_of("measuring.md", "Adding a suite")
def _(cases, **_):
    assert [len(case.contestants) for case in cases(None)] == [2]


@at_the_end_of("migrating.md", "From `cutlass.jax`")
def _(x, scale, with_cutlass, with_cubind, **_):
    assert jax.eval_shape(with_cutlass, x) == jax.eval_shape(with_cubind, x)
    assert list(scale.plan(x, factor=2.0).outputs.values()) == [cb.Spec(1000, "float32")]
    if jax.default_backend() != "cpu":
        assert_array_equal(with_cutlass(x), with_cubind(x))


@at_the_end_of("other-kernels.md", "Files with host code")
def _(doubled, **_):
    assert "run_scale<float>(stream, x, out, 1000, 2)" in str(doubled.plan(cb.Spec(1000, "float32")))


@at_the_end_of("other-kernels.md", "Triton")
def _(add, **_):
    x = np.arange(3000, dtype=np.float32)
    with cb.emulate("sm_90a"):
        assert_array_equal(add(x, x), 2 * x)


@at_the_end_of("migrating.md", "From CuPy")
def _(plan, **names):
    assert "scale(x, out, 1000, 2)" in str(plan)
    if "cupy" in names:
        assert_array_equal([names["theirs"].get(), names["ours"].get()], [2 * np.arange(1000)] * 2)


@at_the_end_of("migrating.md", "From FlexAttention")
def _(same, theirs, aux, ours, lse, **_):
    assert_allclose(wide(ours), wide(theirs), atol=0.03)
    assert_allclose(wide(lse), wide(aux.lse), atol=0.02)
    assert_allclose(wide(same), wide(theirs), atol=0.03)


@at_the_end_of("migrating.md", "From FlexAttention")
def _(torch, q, k, v, create_block_mask, flex_attention, **_):
    q, lengths = q[:, :, :200], torch.tensor([450], dtype=torch.int32, device=q.device)
    for visible, rules in [
        (lambda b, h, i, j: (i + 450 - 200 >= j) & (j < 450), {"causal": "bottom_right", "kv_lengths": lengths}),
        (lambda b, h, i, j: (i - j <= 3) & (j - i <= 2), {"window": (3, 2), "align": "top_left"}),
    ]:
        blocks = create_block_mask(visible, 1, None, 200, 512, device=q.device)
        theirs = flex_attention(q, k, v, block_mask=blocks, scale=0.2, enable_gqa=True)
        assert_allclose(wide(cb.attention(q, k, v, layout="bhsd", scale=0.2, **rules)), wide(theirs), atol=0.06)


def test_the_commands_of_the_debugging_page(tmp_path, monkeypatch):
    page = DOCS / "guides/debugging.md"
    source = blocks(page, "python")[0].code
    (tmp_path / "kernels.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "kernels", raising=False)  # Transformers imports a package of this name.
    (block,) = blocks(page, "sh")
    try:
        outcomes = [cubind(*shlex.split(line)[1:]) for line in block.code.splitlines()]
    finally:
        sys.modules.pop("kernels", None)
    assert [(outcome.status, outcome.err) for outcome in outcomes] == [(1, ""), (0, ""), (0, "")]
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "bug" / "source" / "kernels.py").read_text() == source
