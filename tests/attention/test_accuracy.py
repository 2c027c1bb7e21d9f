"""The accuracy rule, over random combinations of all options."""

import pytest

from attention_cases import CASE_COUNT, check, random_case


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_random_options(device, seed):
    check(random_case(seed))


@pytest.mark.parametrize(
    ("seed", "dim", "dtype"),
    [
        (32, 1, "float32"),
        (33, 7, "bfloat16"),
        (34, 40, "float16"),
        (35, 64, "float32"),
        (36, 83, "float32"),
        (40, 256, "float32"),
    ],
)
def test_cpu_takes_any_dim_and_float32(seed, dim, dtype):
    check(random_case(seed, dim=dim, dtype=dtype))
