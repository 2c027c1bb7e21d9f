"""Paged attention on newly written inputs, in each state of the card."""

import functools

import jax.numpy as jnp
import pytest

import cubind as cb
from tests.ops.first_calls import BACKENDS, check_first_call
from tests.ops.paged_attention.cases import MLA, random_case, random_write

pytestmark = pytest.mark.gpu


def paged(**options):
    case = random_case([20 + at % 50 for at in range(900)], heads=(8, 2))
    return functools.partial(cb.paged_attention, **options), list(map(jnp.asarray, case.arguments()[:-1])), False


def mix(lengths, q_len, **choices):
    case = random_case(lengths, q_len=q_len, **choices)

    def attend(q, k_pages, page_table, kv_lengths, q_offsets, v_pages=None, **keywords):
        return cb.paged_attention(
            q, k_pages, v_pages, page_table, kv_lengths, q_offsets=q_offsets, **case.options, **keywords
        )

    arrays = case.q, case.k_pages, case.page_table, case.kv_lengths, case.q_offsets, case.v_pages
    return attend, [jnp.asarray(x) for x in arrays if x is not None], False


CASES = {
    "paged_attention-mix": functools.partial(mix, [70, 200, 30] * 100, [40, 1, 20] * 100, heads=(6, 2)),
    "paged_attention-mla": functools.partial(mix, [70, 130] * 150, [2, 1] * 150, heads=(16, 1), page_size=1, **MLA),
    "write_pages": lambda: (cb.write_pages, list(map(jnp.asarray, random_write(fp8=True))), False),
    "paged_attention": paged,
}


@pytest.mark.parametrize("gpu_backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_every_state_of_the_card_gives_the_right_result(name, gpu_backend):
    check_first_call(CASES, name, gpu_backend)
