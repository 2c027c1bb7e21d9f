"""The table of ops says what the library does."""

import inspect

import pytest

import cubind as cb
from tests.manual import generated, op_calls, op_table
from tests.promises import interface_listing


def test_the_page_is_current():
    assert generated.read(op_table.PAGE) == op_table.text(), "run python -m tests.manual.op_table"


def test_every_library_op_has_a_row():
    public = {
        f"{module.__name__}.{name}".removeprefix("cubind."): getattr(module, name)
        for module in interface_listing.modules()
        for name in module.__all__
    }
    functions = {name: inspect.unwrap(value) for name, value in public.items() if inspect.isfunction(value)}
    ops = {name for name, function in functions.items() if function.__globals__["__name__"].startswith("cubind._ops.")}
    assert ops == {title.split("`")[1] for title in op_table.supports()}, "add a call to tests/manual/op_calls.py"


@pytest.mark.long
@pytest.mark.parametrize("arch", op_table.ARCHS)
@pytest.mark.parametrize("title", op_calls.calls("bfloat16"))
def test_what_a_backend_takes_compiles_and_fits_the_card(title, arch):
    for support in op_table.supports()[title].values():
        for op, inputs in support.calls:
            choice, _ = op.cpu_call([cb.Spec(x.shape, x.dtype) for x in inputs]).explain(op_table.settings(arch))
            assert choice.backend == next(iter(op_table.backends((op, inputs), arch)), ""), choice.declined
