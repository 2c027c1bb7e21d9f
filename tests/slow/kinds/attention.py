"""The campaign's attention, of every form."""

import cubind as cb
from tests.ops.attention import cases as attention_cases
from tests.ops.attention.functions import kernel_cases as function_cases
from tests.ops.attention.functions.lists import check_documents
from tests.ops.attention.range_cases import band_case, varlen_case
from tests.ops.gather_attention import cases as gather_cases
from tests.ops.indexer import cases as indexer_cases
from tests.ops.merge_attention.checks import check_parts
from tests.ops.paged_attention import cases as paged_cases
from tests.slow.kinds.draws import Case, described, pick, runs, seed_from, size


@runs("attention", "attention.backward")
def attention(rng):
    case = attention_cases.random_case(seed_from(rng))
    return Case(str(case), lambda backend: attention_cases.check(case, backend=backend))


@runs("attention", "attention.backward")
def attention_of_any_dim(rng):
    dim = 8 * int(rng.integers(1, 33))
    v_dim = pick(rng, dim, 8 * int(rng.integers(1, 33)))
    case = attention_cases.random_case(seed_from(rng), dim=dim, v_dim=v_dim)
    return Case(str(case), lambda backend: attention_cases.check(case, backend=backend))


@runs("attention", "attention.backward")
def sequences_or_band(rng):
    case = pick(rng, varlen_case, varlen_case, band_case)(seed_from(rng))
    return Case(str(case), lambda backend: attention_cases.check(case, backend=backend))


@runs("attention", "attention.backward")
def functions(rng):
    """Score and mask functions, biases and dropout, with any other options."""
    name, seed = pick(rng, *function_cases.RECIPES), seed_from(rng)
    fixed = {"deterministic": False} if function_cases.RECIPES[name].learned else {}
    case = attention_cases.random_case(seed, d_lse=False, **fixed)
    if name in ("table", "dropout") and pick(rng, False, True):
        case = varlen_case(seed, **fixed)
    return Case(f"{name} in {case}", lambda backend: function_cases.check_case(name, case, backend=backend))


@runs("attention.lists")
def lists(rng):
    sizes = {"q_len": size(rng, 700), "kv_len": size(rng, 4500)}

    return Case(described(**sizes), lambda backend: check_documents(**sizes))


@runs("gather_attention", "gather_attention.weights", "gather_attention.backward")
def gathered(rng):
    case = gather_cases.random_case(seed_from(rng), **pick(rng, {}, {}, gather_cases.LATENT, gather_cases.NSA))
    return Case(str(case), lambda backend: gather_cases.check_with_numpy(case, backend))


@runs("index_top_k", "index_scores", "index_scores.backward")
def indexer(rng):
    sizes = {
        "q_len": size(rng, 80),
        "kv_len": size(rng, 900),
        "top_k": size(rng, 200),
        "heads": pick(rng, 64, 64, 32, int(rng.integers(1, 65))),
    }
    sizes |= {"dim": pick(rng, 128, 8 * int(rng.integers(1, 17))), "dtype": pick(rng, "bfloat16", "float16")}
    case = indexer_cases.random_case(seed_from(rng), **sizes)

    def check(backend):
        indexer_cases.check_top_k(case, backend)
        indexer_cases.check_scores(case, backend)

    return Case(described(**sizes), check)


@runs("merge_attention", "merge_attention_backward")
def merge(rng):
    shape = int(rng.integers(1, 10)), pick(rng, 1, 2), size(rng, 300), pick(rng, 1, 3, 8), size(rng, 256)
    options = {"shape": shape, "dtype": pick(rng, "bfloat16", "float16", "float32"), "seed": seed_from(rng)}
    return Case(described(**options), lambda backend: check_parts(backend, **options))


@runs("paged_attention")
def paged_attention(rng):
    batch = int(rng.integers(3, 7))
    heads = pick(rng, (2, 2), (4, 2), (3, 1), (8, 1), (12, 2))
    lengths = [size(rng, 1500), *(pick(rng, 0, *[size(rng, 600)] * 5) for _ in range(batch - 1))]
    lists = pick(rng, 1, batch), pick(rng, 1, *heads), int(rng.integers(2, 40))
    options = {
        "q_len": pick(rng, 1, 1, 2, 3, 8, 11),
        "heads": heads,
        "dim": pick(rng, 64, 128, 128, 8 * int(rng.integers(2, 33))),
        "page_size": pick(rng, 16, 32, 48, 128, 256),
        "dtype": pick(rng, "bfloat16", "float16"),
        "lists": pick(rng, None, lists),
        "block_size": pick(rng, 64, 128),
        "padding": pick(rng, None, None, (), (1,), (batch,)),
        "sinks": pick(rng, False, True),
        "wild": pick(rng, False, True),
        "window": pick(rng, None, None, (int(rng.integers(8, 400)), pick(rng, None, 0, 5))),
        "softcap": pick(rng, None, None, None, 1.5, 30.0),
        "seed": seed_from(rng),
    } | pick(rng, {}, {}, {"scale": pick(rng, 0.25, 0.03, -0.1)})
    case = paged_cases.random_case(lengths, **options)

    def check(backend):
        keywords = {"sinks": case.sinks, "return_lse": True, "backend": backend, **case.options}
        case.assert_accurate(cb.paged_attention(*case.arguments(), **keywords))

    return Case(described(lengths=lengths, **options), check)


@runs("paged_attention")
def serving(rng):
    """Prompts, mixed batches, fp8 pages and MLA."""
    case = paged_cases.random_serving_case(rng)
    text = described(*case.arguments()[:3], kv_lengths=case.kv_lengths, q_offsets=case.q_offsets, **case.options)
    return Case(text, lambda backend: case.assert_accurate(case.call(backend=backend)))


@runs("write_pages")
def write_pages(rng):
    options = {"kv_heads": pick(rng, 1, 2, 8), "dim": size(rng, 600), "dtype": pick(rng, "bfloat16", "float16")}
    options |= {"fp8": pick(rng, False, True), "seed": seed_from(rng)}
    return Case(described(**options), lambda backend: paged_cases.check_write(backend, **options))
