"""The agent skill. Its code blocks are files, which are written to an empty folder and run there."""

import importlib.util
import re
import runpy
import shlex
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.manual.pages import SKILL, SKILL_PAGES, blocks
from tests.support.command_line import cubind

FILES = {
    re.match(r"(?:#|//) ([\w/]+\.\w+)\n", block.code)[1]: block.code
    for page in SKILL_PAGES
    for block in blocks(page, "python", "cuda")
}


def need(*packages):
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {missing}")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, request):
    for name, code in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUBIND_TUNING_DIR", str(tmp_path / "tunings"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton-cache"))
    if not request.config.getoption("gpu"):
        monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    yield
    for name in [name for name in sys.modules if name.startswith(("gather", "gated", "dsl_launcher"))]:
        del sys.modules[name]


def run(name, as_main=True):
    return runpy.run_path(str(Path(name).absolute()), run_name="__main__" if as_main else None)


def test_it_is_whole_when_its_folder_is_copied():
    assert re.match(r"---\nname: cubind\ndescription: .{1,1024}\n---\n", (SKILL / "SKILL.md").read_text())
    pages = set(SKILL_PAGES)
    links = {page.parent / to for page in pages for to in re.findall(r"\]\(([\w./-]+\.md)\)", page.read_text())}
    assert links == pages - {SKILL / "SKILL.md"}


def test_each_file_is_run_here():
    tests = Path(__file__).read_text()
    used = "".join(FILES.values())
    assert [
        name for name in FILES if name.endswith(".py") and f'"{name}"' not in tests and f'"{name[:-3]}:' not in used
    ] == []


def test_the_commands(device):
    shown = [*blocks(SKILL / "SKILL.md", "sh"), *blocks(SKILL / "references/by-hand.md", "sh")]
    commands = [shlex.split(line) for block in shown for line in block.code.splitlines()]
    doctor, inspect, check = commands
    assert cubind(*doctor[1:], "--help").status == 0  # It has tests of its own.
    assert "gather_rows<8>" in cubind(*inspect[1:]).out
    assert "OK: no fault" in cubind(*check[1:]).out
    assert list(Path("bug-report").glob("*.py"))


def test_the_short_way(device, capsys):
    need("torch", "triton")
    run("try_gated.py")  # It imports "gated.py".
    assert "gate_kernel(x, gate, out, 1500" in capsys.readouterr().out.replace("operand0", "x").replace(
        "operand1", "gate"
    )


def test_the_repro(device):
    assert "gather_rows<8>(table, ids, out, 13, 24)" in str(run("repro.py", as_main=device == "cuda")["plan"])


def test_the_op_plans_for_each_knob_and_has_the_gradient_of_its_reference():
    names = run("gather.py")
    table, ids = np.ones((3, 8), np.float32), np.array([2, -1, 7, 2], np.int32)
    for rows in (1, 32):
        assert f"gather_rows<{rows}>" in str(names["gather_rows"].plan(table, ids, rows_per_block=rows))
    assert jax.grad(lambda table: names["gather"](table, ids).sum())(table)[:, 0].tolist() == [0, 0, 2]
    gradient = jax.grad(lambda table: names["gather_rows"](table, ids % 3, rows_per_block=4).sum())(table)
    assert gradient[:, 0].tolist() == [0, 1, 3]


def test_validating_passes(device):
    run("validate.py")


def test_validating_finds_a_contract_that_was_misread(device, capsys):
    Path("gather.py").write_text(Path("gather.py").read_text().replace("plan.fill(out, 0)", "pass"))
    with pytest.raises(AssertionError):
        run("validate.py")
    assert "gather_rows: unwritten" in capsys.readouterr().out


@pytest.mark.gpu
def test_tuning():
    names = run("tune.py")
    assert names["explanation"].ops[0].config_source == "user table"
    np.testing.assert_array_equal(names["out"], sys.modules["gather"].reference(names["table"], names["ids"]))


@pytest.mark.parametrize(("file", "package"), [("triton_op.py", "triton"), ("dsl_op.py", "cutlass")])
def test_the_other_kinds_of_kernel(device, file, package):
    need(package)
    double, x = run(file)["double"], np.arange(1500, dtype=np.float32)
    assert "1500" in str(double.plan(x))
    np.testing.assert_array_equal(jax.jit(double)(x), 2 * x)
