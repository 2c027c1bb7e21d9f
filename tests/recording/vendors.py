"""Public functions of five packages, with inputs. docs/guides/from-torch.md lists them."""

import dataclasses
import functools
import importlib
from collections.abc import Callable

import ml_dtypes
import numpy as np

import cubind as cb
from cubind._bench.peers import cudnn_sparse

BF16 = ml_dtypes.bfloat16


@dataclasses.dataclass(frozen=True)
class Case:
    path: str
    inputs: Callable
    """Takes a Draw."""
    attributes: dict = dataclasses.field(default_factory=dict)
    plain: Callable | None = None
    """For a CuTe DSL function, whose compiler the GPU's machine may lack. Others are compared with themselves."""
    has_gradient: bool = True
    mutates: tuple = ()
    call: Callable | None = None
    """Takes the place of the op, where that needs glue."""
    pick: Callable = lambda results: results
    """The results that are compared."""

    @functools.cached_property
    def op(self):
        return cb.from_torch(self.path, mutates=self.mutates)

    def recorded(self, *inputs):
        return self.pick((self.call or self.op)(*inputs, **self.attributes))

    def in_pytorch(self, *inputs):
        if self.plain:
            return self.plain(
                *(x.float() if x is not None and x.is_floating_point() else x for x in inputs), **self.attributes
            )
        module, _, name = self.path.partition(":")
        return self.pick(getattr(importlib.import_module(module), name)(*inputs, **self.attributes))


class Draw:
    """`rows` scales the Triton functions' problems."""

    def __init__(self, seed, rows=256):
        self.rng, self.rows = np.random.default_rng(seed), rows

    def normal(self, *shape, dtype=BF16, scale=1.0):
        return (scale * self.rng.standard_normal(shape, np.float32)).astype(dtype)

    def several(self, count, *shape, **options):
        return [self.normal(*shape, **options) for _ in range(count)]

    def matrix(self, count=1, **options):
        return self.several(count, self.rows, 1024, **options)

    def vector(self, count=1, **options):
        return self.several(count, 1024, **options)

    def heads(self, count, **options):
        return self.several(count, self.rows // 256, 256, 4, 64, **options)

    def decays(self, *last):
        return -self.rng.uniform(0.01, 0.2, (self.rows // 256, 256, 4, *last)).astype(np.float32)

    def probabilities(self):
        weights = np.exp(self.normal(self.rows, 1024, dtype=np.float32))
        return weights / weights.sum(-1, keepdims=True)

    def labels(self):
        return self.rng.integers(0, 1024, self.rows, np.int32)

    def lists(self, *rows, blocks, width):
        return np.sort(self.rng.random((*rows, blocks)).argsort()[..., :width]).astype(np.int32)


def plain(name):
    """PyTorch is imported only to compare."""
    return lambda *args, **kwargs: getattr(importlib.import_module("tests.recording.plain"), name)(*args, **kwargs)


def first(results):
    return results[0]


def _sparse_inputs(block, is_ragged):
    def inputs(d):
        rows = 1024 // block
        counts = [d.rng.integers(1, 4, (1, 2, rows), np.int32)] if is_ragged else []
        return *d.several(3, 1, 2, 1024, 128), d.lists(1, 2, rows, blocks=rows, width=3), *counts

    return inputs


def _selection_inputs(d):
    starts, lists = np.array([0, 256], np.int32), d.lists(256, 1, blocks=4, width=2)
    return d.normal(256, 16, 128), *d.several(2, 256, 1, 128), lists, np.full((256, 1), 2, np.int32), starts


def _select(q, k, v, indices, counts, starts, **options):
    """It compares the starts of queries and keys on the host, unless they are one tensor."""
    from cudnn import NSA

    return NSA.selection_attention_wrapper(q, k, v, indices, counts, starts, starts, **options)["o_tensor"]


def _distinct(d):
    return [d.rng.permuted(np.tile(np.arange(1024, dtype=np.float32) / 64, (256, 1)), axis=1)]


STARTS = np.array([0, 100, 384], np.int32)
BSA, LIGER = "cudnn.block_sparse_attention", "liger_kernel.transformers.functional"
EPS = {"eps": 1e-6}

DSL = {
    "flash_attn_func": Case(
        "flash_attn.cute:flash_attn_func",
        lambda d: d.several(3, 2, 384, 4, 128),
        {"causal": True},
        plain("attention"),
        pick=first,
    ),
    "flash_attn_varlen_func": Case(
        "flash_attn.cute:flash_attn_varlen_func",
        lambda d: (d.normal(384, 4, 64), *d.several(2, 384, 2, 64), None, STARTS, STARTS),
        {"max_seqlen_q": 284, "max_seqlen_k": 284},
        plain("packed_attention"),
        pick=first,
    ),
    "flash_attn_combine": Case(
        "flash_attn.cute.interface:flash_attn_combine",
        lambda d: (d.normal(3, 1, 128, 1, 64, dtype="float32"), d.normal(3, 1, 128, 1, dtype="float32")),
        plain=plain("combine"),
        has_gradient=False,
    ),
    "block_sparse_attention_forward": Case(
        f"{BSA}:block_sparse_attention_forward",
        _sparse_inputs(64, is_ragged=True),
        {"block": 64},
        plain("block_sparse"),
        call=cudnn_sparse.attention,
    ),
    "block_sparse_attention_backward": Case(
        f"{BSA}:block_sparse_attention_backward",
        _sparse_inputs(128, is_ragged=False),
        {"block": 128},
        plain("block_sparse"),
        call=cudnn_sparse.attention,
    ),
    "selection_attention_wrapper": Case(
        f"{__name__}:_select",
        _selection_inputs,
        {"block_size": 64, "max_s_q": 256, "max_s_k": 256},
        plain("selection"),
        has_gradient=False,
    ),
    "quack.rmsnorm": Case("quack:rmsnorm", lambda d: d.matrix() + d.vector(), plain=plain("rms_norm")),
    "quack.layernorm_fwd": Case(
        "quack.rmsnorm:layernorm_fwd",
        lambda d: d.matrix() + d.vector(2, dtype="float32"),
        plain=plain("layer_norm"),
        has_gradient=False,
    ),
    "quack.softmax": Case("quack:softmax", Draw.matrix, plain=lambda x: x.softmax(-1)),
    "quack.cross_entropy": Case(
        "quack:cross_entropy", lambda d: (*d.matrix(), d.labels()), plain=plain("cross_entropy")
    ),
    "quack.topk": Case("quack.topk:topk", _distinct, {"k": 8}, plain("top_k"), pick=first),
    "quack.apply_rotary_emb": Case(
        "quack.rotary:apply_rotary_emb", lambda d: d.heads(1) + d.several(2, 256, 32), plain=plain("rotary")
    ),
    "quack.gemm": Case(
        "quack.gemm_interface:gemm",
        lambda d: (*d.matrix(), d.normal(1024, 512)),
        plain=lambda a, b: a @ b,
        has_gradient=False,
    ),
    "quack.gemm_act": Case(
        "quack.gemm_interface:gemm_act",
        lambda d: (*d.matrix(), d.normal(1024, 512)),
        {"activation": "relu"},
        plain("product_and_relu"),
        has_gradient=False,
    ),
    "quack.linear_func": Case(
        "quack.linear:linear_func", lambda d: (*d.matrix(), d.normal(512, 1024)), plain=lambda x, w: x @ w.T
    ),
}

TRITON = {
    "liger_rms_norm": Case(f"{LIGER}:liger_rms_norm", lambda d: d.matrix() + d.vector(), EPS),
    "liger_layer_norm": Case(f"{LIGER}:liger_layer_norm", lambda d: d.matrix() + d.vector(2), EPS),
    "liger_fused_add_rms_norm": Case(f"{LIGER}:liger_fused_add_rms_norm", lambda d: d.matrix(2) + d.vector(), EPS),
    "liger_group_norm": Case(
        f"{LIGER}:liger_group_norm",
        lambda d: [d.normal(d.rows // 16, 16, 1024, dtype="float32"), *d.several(2, 16, dtype="float32")],
        {"num_channels": 16, "num_groups": 4, **EPS},
    ),
    "liger_poly_norm": Case(f"{LIGER}:liger_poly_norm", lambda d: [*d.matrix(), d.normal(3), d.normal(1)[0]]),
    "liger_dyt": Case(f"{LIGER}:liger_dyt", lambda d: [*d.matrix(), d.normal(1), *d.vector(2)]),
    "liger_swiglu": Case(f"{LIGER}:liger_swiglu", lambda d: d.matrix(2)),
    "liger_geglu": Case(f"{LIGER}:liger_geglu", lambda d: d.matrix(2)),
    "liger_relu_squared": Case(f"{LIGER}:liger_relu_squared", Draw.matrix),
    "liger_softmax": Case(f"{LIGER}:liger_softmax", Draw.matrix),
    "liger_rope": Case(
        f"{LIGER}:liger_rope", lambda d: d.several(2, d.rows // 256, 16, 256, 64) + d.several(2, 1, 256, 64)
    ),
    "liger_kl_div": Case(f"{LIGER}:liger_kl_div", lambda d: (np.log(d.probabilities()), d.probabilities())),
    "liger_sparsemax": Case(f"{LIGER}:liger_sparsemax", lambda d: [d.normal(d.rows, 256, dtype="float32")]),
    "fla.rms_norm": Case("fla.modules.norm.layernorm:rms_norm", lambda d: d.matrix() + d.vector(2)),
    "fla.l2norm": Case("fla.modules.norm.l2norm:l2norm", Draw.matrix),
    "fla.swiglu": Case("fla.modules.activations:swiglu", lambda d: d.matrix(2)),
    "fla.cross_entropy_loss": Case(
        "fla.modules.fused_cross_entropy.ops:cross_entropy_loss", lambda d: (*d.matrix(), d.labels()), pick=first
    ),
    "fla.causal_conv1d": Case(
        "fla.modules.causal_conv1d.ops:causal_conv1d",
        lambda d: (d.normal(d.rows // 256, 256, 1024), d.normal(1024, 4)),
        {"activation": "silu"},
    ),
    "fla.chunk_gated_delta_rule": Case(
        "fla.ops.gated_delta_rule:chunk_gated_delta_rule",
        lambda d: (*d.heads(3), d.decays(), (-4 * d.decays()).astype(BF16)),
        {"use_qk_l2norm_in_kernel": True, "output_final_state": True},
    ),
    "fla.chunk_simple_gla": Case("fla.ops.simple_gla:chunk_simple_gla", lambda d: d.heads(3)),
    "fla.chunk_gla": Case("fla.ops.gla:chunk_gla", lambda d: (*d.heads(3), d.decays(64))),
    "fla.chunk_retention": Case("fla.ops.retention:chunk_retention", lambda d: d.heads(3)),
    "fla.fused_recurrent_gla": Case("fla.ops.gla:fused_recurrent_gla", lambda d: (*d.heads(3), d.decays(64))),
    "fla.parallel_attn": Case("fla.ops.attn:parallel_attn", lambda d: d.heads(3)),
}

CASES = DSL | TRITON

READ_DEVICE_DATA = {
    "liger_cross_entropy": Case(f"{LIGER}:liger_cross_entropy", lambda d: (*d.matrix(), d.labels())),
}
