"""Writes a repro bundle: a script that repeats one run of `cubind check`, beside the files that it needs.

The script uses only cubind's public interface, which is what keeps an old bundle working.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cubind
from cubind import _core
from cubind._base.errors import InvalidArgument
from cubind._cli import seeded
from cubind._cli.target import Argument, Framework, Random, Target, read_array
from cubind._kernels.module import Origin
from cubind._tools.check.report import CheckReport

FORMAT_VERSION = 1

_RECORDED_VARIABLES = ("CUBIND_BACKEND", "CUBIND_EMULATE", "CUBIND_ON_FALLBACK", "JAX_ENABLE_X64")

_SCRIPT = '''\
"""Repeats a run of `cubind check`, whose report is in evidence.txt. The exit status is 1 if it finds a fault.

Each REPRO_ variable below overrides one choice, so that they can be bisected. For a knob, None is the op's default.
"""

import ast
import functools
import importlib
import os
import sys
from math import inf, nan
from pathlib import Path

FORMAT_VERSION = {version}
HERE = Path(__file__).resolve().parent

for name, value in {environment}.items():
    os.environ.setdefault(name, value)
sys.path[:0] = [str(HERE / folder) for folder in {search}]
os.chdir(HERE / {start})

import ml_dtypes
import numpy as np

import cubind as cb


def setting(name, default):
    known_settings.add(name)
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return text


def load(module, name):
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


{functions}

known_settings = set()
configs = {{
{configs}}}
args = [
{args}]
kwargs = {{
{kwargs}}}
options = {{
{options}}}
if unknown := sorted(name for name in os.environ if name.startswith("REPRO_") and name not in known_settings):
    sys.exit(f"unknown settings: {{', '.join(unknown)}}; these exist: {{', '.join(sorted(known_settings))}}")

function = {function}
reference = {reference}
report = cb.check(function, *args, **kwargs, reference=reference, configs=configs, **options)
print({{name: sys.modules[name].__version__ for name in {packages} if name in sys.modules}})
print(report)
sys.exit(0 if report else 1)
'''


@dataclasses.dataclass(frozen=True)
class Run:
    target: Target
    reference: Target | None
    arguments: Sequence[Argument]
    framework: Framework
    options: Mapping[str, Any]
    """Keywords of `check`."""
    modules: Sequence[str]
    """The Python modules that the run imported."""
    origins: Sequence[Origin]


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidArgument(f"--repro {folder} exists and is not an empty folder; name a new one")
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InvalidArgument(f"--repro {folder} cannot be made, since {nearest} is no writable folder; name another")


def write_bundle(folder: Path, run: Run, report: CheckReport) -> list[Path]:
    """Gives the user's files that it has copied."""
    files, search = _python_files(run.modules)
    folders = {place for origin in run.origins for place in origin.include_dirs or () if not _is_installed(place)}
    files |= {file for origin in run.origins for file in _kernel_files(origin) if not _is_installed(file)}
    files, folders, search = (set(map(_normal, paths)) for paths in (files, folders, search))
    # The files keep their places relative to each other, and to the working folder.
    root = Path(os.path.commonpath([Path.cwd(), *search, *folders, *(file.parent for file in files)]))

    def inside(path: Path) -> Path:
        return "source" / path.relative_to(root)

    start = inside(Path.cwd()) if files else Path()
    for place in (start, *map(inside, folders | {file.parent for file in files})):
        (folder / place).mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / inside(file))
    for at, argument in enumerate(run.arguments):
        if isinstance(argument.value, Path):
            np.save(folder / f"argument{at}.npy", read_array(argument.value))
    packages = tuple(dict.fromkeys(("cubind", "numpy", str(run.framework))))
    script = _SCRIPT.format(
        **_fields(run, report), search=sorted(str(inside(x)) for x in search), start=repr(str(start)), packages=packages
    )
    (folder / "repro.py").write_text(script, encoding="utf-8")
    versions = {name: sys.modules[name].__version__ for name in packages if name in sys.modules}
    (folder / "evidence.txt").write_text(f"{versions}\n{report}\n", encoding="utf-8")
    return sorted(files)


def _fields(run: Run, report: CheckReport) -> dict[str, Any]:
    """Whatever a user wrote goes in through repr, so it stays data."""
    taken: set[str] = set()

    def setting(default: Any, *words: str) -> str:
        name = re.sub(r"[^A-Z0-9]+", "_", "_".join(("repro", *words)).upper())
        while name in taken:
            name += "_"
        taken.add(name)
        return f"setting({name!r}, {default!r})"

    def source(at: int, argument: Argument) -> str:
        value = argument.value
        if isinstance(value, Random):
            return f"to_{run.framework}({value.function.__name__}{value.arguments!r})"
        if isinstance(value, Path):
            return f"to_{run.framework}(np.load(HERE / 'argument{at}.npy'))"
        return setting(value, argument.keyword or f"argument{at}")

    def loaded(target: Target) -> str:
        function = f"load({target.module!r}, {target.name!r})"
        return f"functools.partial({function}, **{{{', '.join(bound)}}})" if bound else function

    sources = [(argument.keyword, source(at, argument)) for at, argument in enumerate(run.arguments)]
    reserved = inspect.signature(cubind.check).parameters.keys() - {"function", "args", "kwargs"}
    bound = [f"{keyword!r}: {text}" for keyword, text in sources if keyword in reserved]
    configs = []
    for op, knobs in _knobs_of(report).items():
        lines = [
            f"{knob!r}: {setting(value, op, knob)},  # {list(choices)!r}" for knob, (value, choices) in knobs.items()
        ]
        configs += [f"{op!r}: {{", *(f"    {line}" for line in lines), "},"]
    used = [x.value.function for x in run.arguments if isinstance(x.value, Random)]
    functions = dict.fromkeys([*used, getattr(seeded, f"to_{run.framework}")])
    recorded = {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ}
    return {
        "version": FORMAT_VERSION,
        # The script has the configs that any table gave.
        "environment": {"CUBIND_TUNINGS": "off", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **recorded},
        "functions": "\n\n".join(map(inspect.getsource, functions)),
        "configs": _lines(configs),
        "args": _lines(f"{text}," for keyword, text in sources if keyword is None),
        "kwargs": _lines(f"{keyword!r}: {text}," for keyword, text in sources if keyword and keyword not in reserved),
        "options": _lines(f"{name!r}: {setting(value, name)}," for name, value in run.options.items()),
        "function": loaded(run.target),
        "reference": run.reference and loaded(run.reference),
    }


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)


def _knobs_of(report: CheckReport) -> dict[str, dict[str, tuple[Any, Sequence[Any]]]]:
    """By op and knob: the value on which all the op's calls agree, or None, and the choices."""
    found: dict[str, dict[str, tuple[Any, Sequence[Any]]]] = {}
    for section in report._sections:
        for knob, choices in section.knobs.items():
            knobs, value = found.setdefault(section.op, {}), section.config.get(knob)
            knobs[knob] = (value if knobs.get(knob, (value,))[0] == value else None, choices)
    return found


def _python_files(names: Iterable[str]) -> tuple[set[Path], set[Path]]:
    """The files of the modules that no package installed, and the folders from which they were imported."""
    files, search = set(), set()
    for name in names:
        path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if (
            not isinstance(path, str)
            or not os.path.isabs(path)
            or not os.path.isfile(path)
            or _is_installed(Path(path))
        ):
            continue
        file = Path(path)
        files.add(file)
        search.add(file.parents[min(name.count(".") + (file.stem == "__init__"), len(file.parents) - 1)])
    return files, search


def _kernel_files(origin: Origin) -> Iterator[Path]:
    if isinstance(origin.source, Path):
        yield origin.source
    if origin.include_dirs:
        text = origin.source.read_bytes() if isinstance(origin.source, Path) else origin.source
        yield from map(Path, _core.own_headers(text, origin.include_dirs))


def _is_installed(path: Path) -> bool:
    homes = (sysconfig.get_path("stdlib"), os.path.dirname(cubind.__file__))
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, homes))


def _normal(path: Path) -> Path:
    """Without "..", which could lead out of the bundle."""
    return Path(os.path.normpath(path))
