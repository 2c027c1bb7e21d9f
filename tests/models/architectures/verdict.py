"""Compares one model under cubind with itself under eager attention. A difference or a crash raises."""

import contextlib
import copy
import dataclasses
import inspect
import logging
import re
from unittest import mock

import torch
import transformers

import cubind as cb
from cubind._models.transformers import experts
from tests.models.architectures import tiny
from tests.models.architectures.checks import CHECKS, distance, padded
from tests.models.architectures.inputs import describe, guesses
from tests.models.architectures.oddities import MISREAD_BY_EAGER

TOLERANCE, TOLERANCE_IN_BF16 = 1e-3, 0.05
LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Verdict:
    attention: str
    compared: str = ""
    experts: str = ""


@dataclasses.dataclass(frozen=True)
class Stock:
    """A tiny model with eager attention, and inputs that it takes."""

    model: torch.nn.Module
    scale: tiny.Scale
    inputs: dict


def _attempt(function, *arguments):
    """For runs with eager attention, which fail where the model or the guess at its inputs allows no such run."""
    try:
        result = function(*arguments)
    except Exception:
        LOG.info("Eager attention did not run", exc_info=True)
        return None
    return result if result and all(x.isfinite().all() for x in result) else None


def _stock(kind, name):
    best = None
    for scale in tiny.SCALES:
        try:
            tiny.enliven(
                model := tiny.build(kind, name, scale, attn_implementation="eager", experts_implementation="eager")
            )
            inputs = next((inputs for inputs in guesses(model) if _attempt(padded, model, inputs)), {})
        except Exception:
            LOG.info("It was not built at %s", scale, exc_info=True)
            continue
        if len(inputs) > len(best.inputs if best else ()):
            best = Stock(model, scale, inputs)
        # A model of several parts may take images or audio at the next scale.
        if best and (describe(best.inputs) != ["text"] or not model.config.sub_configs or scale != tiny.SCALES[0]):
            break
    return best


def _refused(refusal):
    what = re.search(r": (?:a \S+ model that )?(.*?)(?: \(.*\))?,? is not supported", str(refusal))
    assert what, f"a refusal that does not come from the adapter: {refusal}"
    return f"refused: {'computes attention itself' if 'by themselves' in what[1] else what[1]}"


def _is_attention(layer):
    names = getattr(getattr(inspect.unwrap(type(layer).forward), "__code__", None), "co_names", ())
    return "ALL_ATTENTION_FUNCTIONS" in names or re.search("(?i)attention|attn|transformer", type(layer).__name__)


def _unrun(kind, name, why):
    """What can be told of a model that is only built, with no weights. A tiny one may lack a kind of layer."""
    verdict = "not tried: does not build"
    for scale in (tiny.SCALES[0], None):
        try:
            model = tiny.build(kind, name, scale, "meta", attn_implementation="cubind")
        except cb.Unsupported as refusal:
            return Verdict(_refused(refusal))
        except Exception as error:
            if package := re.search(r"requires the (\w+) library", str(error)):
                return Verdict(f"not tried: needs {package[1]}")
            continue
        if any(map(_is_attention, model.modules())):
            return Verdict(f"not tried: {why}")
        verdict = "has none"
    return Verdict(verdict)


@contextlib.contextmanager
def _watched(factor=1):
    """Gives a list of the calls that reach cubind, whose queries it multiplies."""
    attend, calls = transformers.AttentionInterface()["cubind"], []

    def watching(module, /, query, *arguments, **keywords):
        calls.append(module)
        return attend(module, factor * query, *arguments, **keywords)

    transformers.AttentionInterface.register("cubind", watching)
    try:
        yield calls
    finally:
        transformers.AttentionInterface.register("cubind", attend)


def _in_bf16(run, device, enabled=True):
    return torch.autocast(device, torch.bfloat16, enabled=enabled)(run)


def _attention(kind, name, stock, device, in_bf16, names="cubind"):
    """In bf16, which the GPU needs, cubind may be three times as far from float32 as eager attention is."""
    eager, inputs = stock.model, stock.inputs
    ours = tiny.build(kind, name, stock.scale, attn_implementation=names, experts_implementation="eager").to(device)
    ours.load_state_dict(eager.state_dict())
    with _watched(-1) as calls:
        disturbed = _in_bf16(padded, device, in_bf16)(ours, inputs)
    exact = padded(eager, inputs)
    if not calls:
        assert distance(disturbed, exact) < TOLERANCE or in_bf16, f"{name} differs, though it never calls cubind"
        return _unrun(kind, name, "no run reached cubind")
    if distance(disturbed, exact) < 10 * TOLERANCE:  # Then a match would say little.
        return Verdict("not tried: attention did not change its results")

    compared, refusals = [], []
    for check, run in CHECKS.items():
        expected = exact if run is padded else _attempt(run, eager, inputs)
        rounded = expected and in_bf16 and _attempt(_in_bf16(run, device), eager, inputs)
        if not (rounded if in_bf16 else expected):
            continue
        try:
            error = distance(_in_bf16(run, device, in_bf16)(ours, inputs), expected)
        except cb.Unsupported as refusal:
            refusals.append(f"; {check} {_refused(refusal)}")
            continue
        allowed = TOLERANCE_IN_BF16 + 3 * distance(rounded, expected) if in_bf16 else TOLERANCE
        assert error < allowed, f"{name}: {check} differs from eager attention by {error:.2g}, over {allowed:.2g}"
        compared.append("outputs" if check.endswith("padded") else check)

    expected = _in_bf16(padded, device, in_bf16)(ours, inputs)
    eager.set_attn_implementation(names)
    with _watched() as switched_calls:
        error = distance(_in_bf16(padded, device, in_bf16)(eager, inputs), expected)
    assert switched_calls, f"{name}: set_attn_implementation reaches no layer"
    assert error < TOLERANCE, f"{name}: set_attn_implementation differs from building with it by {error:.2g}"
    return Verdict(
        "matches" + "".join(refusals), f"{', '.join(describe(inputs))}: {', '.join(dict.fromkeys(compared))}"
    )


def _calls_of_experts(stock):
    """The arguments and the result of each layer of experts, by its path."""
    seen, hooks = {}, []
    for path, layer in stock.model.named_modules():
        if hasattr(layer, "_apply_gate") or type(layer).__name__.endswith("Experts"):

            def note(_, given, named, result, path=path):
                seen[path] = copy.deepcopy((given, named, result))

            hooks.append(layer.register_forward_hook(note, with_kwargs=True))
    if hooks:
        padded(stock.model, stock.inputs)
    for hook in hooks:
        hook.remove()
    return seen


@torch.no_grad()
def _experts(kind, name, stock, device):
    """Each layer is compared alone, on the float32 model's routing, which 16 bits would change."""
    if not (seen := _calls_of_experts(stock)):
        return ""
    ours = tiny.build(kind, name, stock.scale, attn_implementation="eager", experts_implementation="cubind").to(device)
    ours.load_state_dict(stock.model.state_dict())
    ops = set()
    for path, (given, named, expected) in seen.items():
        with (
            mock.patch.object(experts, "moe", wraps=experts.moe) as moe,
            mock.patch.object(experts, "grouped_linear", wraps=experts.grouped_linear) as grouped_linear,
        ):
            error = distance([_in_bf16(ours.get_submodule(path), device)(*given, **named).float()], [expected])
        assert error < TOLERANCE_IN_BF16, f"{name}: {path} differs from eager experts by {error:.2g}"
        ops.add("`moe`" if moe.called else "`grouped_linear`" if grouped_linear.called else "its own")
    return ", ".join(sorted(ops))


@mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Some default configs name a download.
def judge(kind, name, device="cpu", in_bf16=False):
    cb.transformers.register()
    unrun = _unrun(kind, name, "no tiny model ran")
    has_text_part = "text_config" in transformers.CONFIG_MAPPING[kind].sub_configs and kind not in MISREAD_BY_EAGER
    is_settled = unrun.attention == "has none" or (unrun.attention.startswith("refused") and not has_text_part)
    if is_settled or (stock := _stock(kind, name)) is None:
        return unrun
    stock = Stock(stock.model.to(device), stock.scale, {name: x.to(device) for name, x in stock.inputs.items()})
    try:
        served_by = _experts(kind, name, stock, device)
    except cb.Unsupported:
        served_by = "refused"
    try:
        verdict = _attention(kind, name, stock, device, in_bf16)
    except cb.Unsupported as refusal:
        verdict = Verdict(_refused(refusal))
        with contextlib.suppress(cb.Unsupported):
            names = {"": "eager", "text_config": "cubind"}
            part = has_text_part and _attention(kind, name, stock, device, in_bf16, names)
            if part and part.attention.startswith("matches"):
                verdict = Verdict(f"{verdict.attention}; `text_config` {part.attention}", part.compared)
    return dataclasses.replace(verdict, experts=served_by)
