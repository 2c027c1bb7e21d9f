"""The table of architectures is true. CI tries some of its rows, and --long all of them."""

import contextlib
import random

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import cubind as cb
from tests.models.architectures import page, tiny
from tests.models.architectures.verdict import judge

# Each asks something of the adapter that the others do not.
MATCHING = {
    "llama": "grouped heads",
    "gemma2": "a sliding window, and soft-capping",
    "gpt_oss": "sinks",
    "inkling2_text": "sinks by query",
    "llama4_text": "chunks",
    "modernbert": "a window on both sides",
    "t5": "a position bias, and cross-attention",
    "gemma3": "a mask function, for images",
    "gemma4_text": "layers that keep only the last queries",
    "bridgetower": "a mask made for one query, and a layer that wrongly says it is causal",
    "decision_transformer": "positions that are all zero",
    "qwen4_text": "an indexer over grouped heads",
    "hy_v4": "an indexer with sinks",
    "dots3_note_text": "an indexer in only some layers",
}
REFUSED = ("deepseek_v4", "got_ocr2")
ON_THE_GPU = ("gemma4_text", "t5", "bridgetower")

# The table is the list, so a newer Transformers adds no test, and an older one has fewer.
RECORDED = page.read()
INSTALLED = sorted(RECORDED.keys() & tiny.architectures())
SAMPLE = random.Random(0).sample([x for x in sorted(RECORDED) if RECORDED[x].compared.startswith("text")], 10)


def case(kind, name):
    is_short = kind in MATCHING or kind in REFUSED or (kind, name) in SAMPLE
    return pytest.param(kind, name, id=f"{kind}-{name}", marks=() if is_short else pytest.mark.long)


@pytest.mark.parametrize(("kind", "name"), [case(*x) for x in INSTALLED])
def test_it_matches_eager_attention_or_is_refused(kind, name):
    """`judge` raises if it does neither. Which of the two may change with the version of Transformers."""
    verdict = judge(kind, name)
    if page.is_of_this_version():
        assert verdict == RECORDED[kind, name], f"run python -m tests.models.architectures {kind}"


def test_the_table_is_whole():
    attention = {kind: verdict.attention for (kind, _), verdict in RECORDED.items()}
    assert {attention[kind] for kind in MATCHING} == {"matches"}
    assert all(attention[kind].startswith("refused") for kind in REFUSED)
    if page.is_of_this_version():
        assert RECORDED.keys() == set(tiny.architectures()), "run python -m tests.models.architectures --missing"


@pytest.mark.long
@pytest.mark.parametrize(("kind", "name"), [x for x in INSTALLED if x[0] in ON_THE_GPU])
def test_it_matches_in_bfloat16(kind, name, device):
    """With no GPU, Hopper's kernels run in the emulator."""
    with cb.emulate("sm_90a") if device == "cpu" else contextlib.nullcontext():
        assert judge(kind, name, device, in_bf16=True).attention == "matches"
