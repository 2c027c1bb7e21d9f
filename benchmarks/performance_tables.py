"""What each table of the performance page shows: a label and the cases of `cubind bench` for each line."""

import dataclasses
import itertools
import re

from cubind._bench.case import OURS
from cubind._bench.everyday_shapes import HELD_OUT, MODELS, Shape


@dataclasses.dataclass(frozen=True)
class Line:
    label: str
    pattern: str
    """Of its cases' names. Each choice in braces is a case, and their figures stand side by side."""
    yardstick: str = ""
    """A contestant that does other work, and so is no peer."""
    shows_rate: bool = False
    contestants: tuple[str, ...] = (OURS,)
    """Ours, which stand side by side too. Only the first meets the yardstick."""

    @property
    def cases(self) -> list[str]:
        parts = [part.split(",") for part in re.split("[{}]", self.pattern)]
        return ["".join(choice) for choice in itertools.product(*parts)]


@dataclasses.dataclass(frozen=True)
class Mean:
    """Of our speed over the strongest peer, in all the cases of some lines."""

    label: str
    lines: list[Line]
    without: str = ""
    """A peer to leave out."""
    peers: str = ""
    """Their names, where no line beside it has them."""


HEADINGS = ("", "cubind", "Strongest peer", "Speed", "Against a yardstick")
OWN_HEADINGS = {"models": ("A whole step", "cubind, fp8 / bf16", "Stock set-up, bf16", *HEADINGS[3:])}

YARDSTICKS = {
    "copy": "a copy",
    "cubind, plain": "plain attention",
    "cubind, as usual": "the usual pass",
    "cubind in PyTorch": "ours in PyTorch",
    "cuDNN, dense": "dense cuDNN",
    "attention": "`attention`",
    "two calls": "two calls",
    "unbatched": "one call",
}
"""What the page calls each."""

_PASSES = "{forward,backward}"
_TRAINING = "{forward,training}"
_MODEL_NAMES = {
    "gpt2": "GPT-2",
    "bert": "BERT",
    "vit": "ViT",
    "flux": "FLUX",
    "deepseek": "DeepSeek",
    "one-kv-head": "One KV head",
    "clip-text": "CLIP's text",
    "siglip": "SigLIP",
    "sdxl-cross-attention": "SDXL cross attention",
    "gemma-2b": "Gemma 2B",
    "q-former": "Q-Former",
}


def _rate(label: str, pattern: str, yardstick: str = "") -> Line:
    return Line(label, pattern, yardstick, shows_rate=True)


def _step(label: str, case: str, yardstick: str = "") -> Line:
    return Line(label, f"models/{case}", yardstick, contestants=(OURS, f"{OURS}, bf16"))


def _shapes(group: str, shapes: dict[str, Shape]) -> list[Line]:
    def line(name: str, shape: Shape) -> Line:
        label = _MODEL_NAMES.get(name, name.replace("-", " ").capitalize())
        dim = f"{shape.dim}/{shape.v_dim}" if shape.v_dim else shape.dim
        work = _TRAINING if shape.trains else "forward"
        return Line(f"{label}: {shape.kv_len:,} keys, dim {dim}", f"everyday/{group}-{name}-{work}")

    return list(itertools.starmap(line, shapes.items()))


def _with_means(lines: list[Line]) -> list[Line | Mean]:
    return [*lines, Mean("Geometric mean", lines), Mean("The same without FlashAttention-4", lines, "FlashAttention-4")]


def _sparse(block: int, density: str) -> Line:
    pattern = f"attention/block{block}-dim128-density{density}-{_PASSES}"
    return _rate(f"Blocks of {block}, density {float(density)}", pattern, "cuDNN, dense")


def _moe(label: str, layer: str, work: str = "training") -> Line:
    return Line(label, f"experts/moe-{layer}-{work}-{{bf16,e4m3}}")


def _shape(text: str) -> str:
    return text.replace("x", " × ")


_EVERYDAY = _shapes("models", MODELS)

TABLES: dict[str, list[Line | Mean]] = {
    "models": [
        _step("Training Llama 8B's layers, in JAX", "jax-llama-8b"),
        _step("The same in compiled PyTorch", "torch-llama-8b"),
        _step("Training Qwen3-30B's layers, in compiled PyTorch", "torch-qwen3-30b"),
        _step("The same in JAX", "jax-qwen3-30b", "cubind in PyTorch"),
        _step("Training a block of Wan 1.3B, sparse over 32k tokens", "torch-wan-1.3b"),
        _step("Decoding with Llama 8B's layers, 16 × 4,096 tokens", "torch-llama-8b-decoding"),
        _step("Training a small Llama of Transformers, eager, 4 × 4,096 tokens", "transformers-llama-4x4096"),
        _step("The same on 2 × 512 tokens", "transformers-llama-2x512"),
    ],
    "headlines": [
        Mean(
            f"Attention at {len(MODELS)} everyday shapes, geometric mean",
            _EVERYDAY,
            peers="For each, the best of cuDNN, FlashAttention-2 and -4",
        ),
        _rate("Dense attention over 32k tokens, forward / backward", f"attention/full-dim128-{_PASSES}"),
        _rate("The same, block-sparse at density 0.125", _sparse(128, "0.125").pattern),
        Line("ALiBi as a `score_mod`, forward / with gradients", f"functions/alibi-{_TRAINING}"),
        _rate("DeepSeek-V3.2's sparse attention, forward / backward", f"gather/latent-heads64-8k-{_PASSES}"),
        _rate("`fp8.matmul`, 8192 × 8192 × 8192", "blockwise/tiles-8192x8192x8192"),
        _moe("Qwen3-30B's experts with gradients, bf16 / fp8", "qwen"),
        Line("One jitted call of a tiny kernel", "launch/one-jitted-call"),
    ],
    "everyday": _with_means(_EVERYDAY),
    "held-out": _with_means(_shapes("held-out", HELD_OUT)),
    "functions": [
        Line("Causal ALiBi", f"functions/alibi-{_TRAINING}", "cubind, plain"),
        Line("Prefix-LM", f"functions/prefix-lm-{_TRAINING}"),
        Line("13 × 13 neighbours", f"functions/neighbours-{_TRAINING}"),
        Line("A learned relative table", f"functions/learned-table-{_TRAINING}", "cubind, plain"),
        Line("A shared bias, 512 tokens, dim 32", f"functions/bias-{_TRAINING}", "cubind, plain"),
        Line("BERT with dropout", f"functions/dropout-bert-{_TRAINING}", "cubind, plain"),
        Line("A window of 128, dim 64, forward", "everyday/window128-forward", "copy"),
        Line("Dim 512, with gradients", "everyday/widest-dim512-training"),
        Line("Building a mask of 131,072 tokens: causal / documents", "masks/from-function-{causal,documents}"),
    ],
    "long": [
        _rate("Full", f"attention/full-dim128-{_PASSES}"),
        _rate("Causal", f"attention/causal-dim128-{_PASSES}"),
        _rate("Causal, 4,096 tokens", f"attention/causal-dim128-short-{_PASSES}"),
        *(_sparse(block, density) for block in (128, 64) for density in ("0.500", "0.125", "0.031")),
        _rate(
            "Blocks of 128, density 0.125, deterministic backward",
            "attention/block128-dim128-density0.125-deterministic",
            "cubind, as usual",
        ),
        _rate(
            "4 heads of 1,048,576 tokens, 32 blocks listed: forward / both",
            f"scaling/tokens1048576-listed32-{_TRAINING}",
        ),
        *(_rate(f"`portable`, full, dim {dim}", f"portable/full-dim{dim}-{_PASSES}") for dim in (64, 128, 256)),
    ],
    "serving": [
        Line("Decoding 4,096 of 32,768 keys, batch 1", "decode/batch1-q1"),
        Line("The same, batch 8 / 32", "decode/batch{8,32}-q1", "copy"),
        Line("Decoding over fp8 pages, 64 ragged sequences", "serving/fp8", "copy"),
        Line("MLA with 16 heads, 128 ragged sequences", "serving/mla-16", "copy"),
        _rate("MLA with 128 heads, 128 sequences of 4,096", "serving/mla-128"),
        _rate("A prompt of 8,192 / eight of 1,024", "serving/{prompt-8k,prompts-1k}", "attention"),
        Line("Two prompts of 2,048, with 64 sequences that decode", "serving/mixed", "two calls"),
    ],
    "gather": [
        _rate("DeepSeek-V3.2: 64 heads, 8k tokens", f"gather/latent-heads64-8k-{_PASSES}"),
        _rate("The same, 32k tokens", f"gather/latent-heads64-32k-{_PASSES}"),
        _rate("NSA: 16 blocks of 64, 8k tokens", f"gather/nsa-8k-{_PASSES}"),
        Line("`index_top_k`: 2,048 keys of 32k", "indexer/top-k-32k"),
    ],
    "fp8": [
        *(
            _rate(f"`fp8.linear` with gradients and casts, {_shape(shape)}", f"matmul/fp8-linear-{shape}")
            for shape in ("8192x8192x8192", "16384x14336x4096")
        ),
        *(
            _rate(f"`fp8.matmul`, {_shape(shape)}", f"blockwise/{{tiles,rows}}-{shape}")
            for shape in ("8192x8192x8192", "4096x24576x1536")
        ),
    ],
    "decoding": [
        Line(_shape(shape), f"matmul/decode-{{fp8,mxfp8}}-{shape}")
        for shape in ("16x4096x4096", "1x14336x4096", "16x14336x4096", "128x14336x4096")
    ],
    "experts": [
        _moe("DeepSeek-V3, one rank's 8 experts", "deepseek"),
        _moe("Qwen3-30B", "qwen"),
        _moe("The same, decoding 16 tokens", "qwen", "decoding"),
        _moe("Mixtral, held out", "mixtral"),
        _moe("DeepSeek-V2-Lite, held out", "deepseek-lite"),
        _moe("gpt-oss's sizes, held out", "gpt-oss"),
        _rate("`grouped_linear` in bf16, DeepSeek-V3: y / dx / dw", "experts/grouped-deepseek-{y,dx,dw}"),
        _rate("The same for Qwen3-30B", "experts/grouped-qwen-{y,dx,dw}"),
    ],
    "mxfp8": [
        _rate("`mxfp8.matmul`, 8192 × 8192 × 8192", "matmul/matmul-8192x8192x8192"),
        Line("The same, 16 × 24576 × 7168", "matmul/matmul-16x24576x7168"),
        _rate("`mxfp8.linear` with gradients and casts, 8192 × 8192 × 8192", "matmul/linear-8192x8192x8192"),
        Line("MLA projection of 4,096 tokens; cuBLAS does only the matmul", "matmul/mla-bf16-4096x24576x1536"),
    ],
    "casts": [
        _rate("Blockwise fp8: rowwise / both directions", "mxfp8/fp8-{rowwise,both}-16384x7168", "copy"),
        _rate("MXFP8, likewise", "mxfp8/quantize-{rowwise,both}-16384x7168", "copy"),
        _rate("Both directions at 16383 × 7176: blockwise fp8 / MXFP8", "mxfp8/{fp8,quantize}-both-16383x7176", "copy"),
        _rate("MXFP8 in both directions after SwiGLU / RMSNorm", "fused/{swiglu,rmsnorm}-both-16384x7168", "copy"),
        _rate("Dequantizing MXFP8", "mxfp8/dequantize-rowwise-16384x7168", "copy"),
    ],
    "launch": [
        Line("One jitted call", "launch/one-jitted-call"),
        Line("Each of 200 chained calls", "launch/each-of-200-chained"),
        Line("The first call, with cold caches", "launch/first-call"),
        Line("`vmap` over 64 entries", "vmap/small", "unbatched"),
        Line("An eager addition in PyTorch", "eager/add"),
        Line("Eager attention: repeated / needing a gradient", "eager/attention-{repeated,needing-a-gradient}"),
        Line("The same at a new length", "eager/attention-at-a-new-length"),
    ],
    "cpu": [
        Line("Compiling the quantizer / fetching it from the cache", "compile/quantize-{cold,cached}-later"),
        Line("`mxfp8.quantize` at 16384 × 7168, both directions", "cpu/quantize-both-16384x7168"),
        Line("Attention in float32, 4,096 tokens at density 0.125", "cpu/attention-forward-float32"),
    ],
    "emulator": [
        Line("The README's kernel on a million elements", "emulator/scale-1000000"),
        Line("Attention forward and backward, 2 heads of 256 tokens", "emulator/attention-both-passes-256"),
    ],
}


def case_names() -> list[str]:
    """Those that the tables need, in their order."""
    lines = [line for table in TABLES.values() for line in table if isinstance(line, Line)]
    return list(dict.fromkeys(name for line in lines for name in line.cases))
