"""The snippets of docs/debugging.md run, and print what the page shows."""

import re
import shlex
import sys
from pathlib import Path

from command_line import cubind

PAGE = (Path(__file__).parents[2] / "docs" / "debugging.md").read_text()
SNIPPETS = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE, re.DOTALL)


def test_the_python_snippets(device, capsys, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    names = {}
    for code, shown in SNIPPETS:
        exec(code, names)
        printed = capsys.readouterr().out
        if device == "cpu" and "not_run" in printed:
            continue
        for line in filter(None, shown.splitlines()):
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(f"^{pattern}$", printed, re.MULTILINE), printed
    assert sum(bool(shown) for _, shown in SNIPPETS) == 6


def test_the_commands(tmp_path, monkeypatch):
    (tmp_path / "kernels.py").write_text(SNIPPETS[0][0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (block,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    try:
        outcomes = [cubind(*shlex.split(line)[1:]) for line in block.splitlines()]
    finally:
        sys.modules.pop("kernels", None)
    assert [(outcome.status, outcome.err) for outcome in outcomes] == [(1, ""), (0, ""), (0, "")]
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "bug" / "source" / "kernels.py").read_text() == SNIPPETS[0][0]
