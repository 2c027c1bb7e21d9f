"""Results, and the JSON file that holds them."""

import dataclasses
import datetime
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cubind import _core
from cubind._base.errors import Error, InvalidArgument
from cubind._bench.case import Options
from cubind._doctor.packages import installed_version

FORMAT_VERSION = 1
_PACKAGES = ("jax", "jaxlib", "torch", "triton", "nvidia-cudnn-cu13")


@dataclasses.dataclass
class Row:
    name: str
    ours: bool
    seconds: float | None = None
    spread: float | None = None
    rate: float | None = None
    unit: str = ""
    our_speed: float | None = None
    samples: list[float] = dataclasses.field(default_factory=list)
    note: str = ""
    error: str | None = None

    def speed_over(self, other: "Row") -> float | None:
        """By their rates if both have one, since their work may differ."""
        if not (self.seconds and other.seconds):
            return None
        return self.rate / other.rate if self.rate and other.rate else other.seconds / self.seconds


@dataclasses.dataclass(frozen=True)
class CaseResult:
    suite: str
    case: str
    rows: list[Row]

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.case}"

    def ours_failed(self) -> bool:
        return not any(row.ours and row.error is None for row in self.rows)


class Report:
    """Replaces its file after each case, so that a run that is cut off leaves a whole one."""

    def __init__(self, path: Path | None, options: Options) -> None:
        if path is not None and path.exists() and not path.is_file():
            raise InvalidArgument(f"--json {path} is not a regular file; name one, such as results.json")
        self.cases: list[CaseResult] = []
        self._path = path and path.resolve()
        self._header: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "complete": False,
            "machine": _machine(),
            "versions": _versions(),
            "options": dataclasses.asdict(options),
            "environment": {name: value for name, value in os.environ.items() if name.startswith(("CUBIND_", "XLA_"))},
        }
        self._write()

    def headline(self) -> str:
        machine = self._header["machine"]
        versions = ", ".join(f"{name} {version}" for name, version in self._header["versions"].items() if version)
        warning = "\nThe shapes are tiny, so these figures say nothing of speed." * self._header["options"]["tiny"]
        return f"{machine['gpu'] or 'No GPU'}; {machine['cpu_cores']} cores of {machine['cpu']}\n{versions}{warning}"

    def device(self) -> str:
        return _device(self._header)

    def add(self, result: CaseResult) -> None:
        self.cases.append(result)
        self._write()

    def finish(self) -> None:
        self._header["complete"] = True
        self._write()

    def _write(self) -> None:
        if self._path is None:
            return
        document = {**self._header, "cases": [dataclasses.asdict(result) for result in self.cases]}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        aside = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        aside.write_text(json.dumps(document, indent=1) + "\n")
        aside.replace(self._path)


def load(path: Path) -> tuple[str, list[CaseResult]]:
    """What a saved run was measured on, and its cases."""
    try:
        document = json.loads(path.read_bytes())
        if (version := document["format_version"]) > FORMAT_VERSION:
            raise Error(f"{path} has format {version}, and this cubind reads {FORMAT_VERSION}; upgrade cubind")
        cases = [CaseResult(case["suite"], case["case"], list(map(_row, case["rows"]))) for case in document["cases"]]
        return _device(document), cases
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidArgument(f"{path} is not a file that cubind bench --json wrote: {error!r}") from None


def load_all(paths: Sequence[Path]) -> tuple[str, dict[str, CaseResult]]:
    """What some runs were measured on, and their cases by name. A later file's case replaces an earlier one's."""
    runs = list(map(load, paths))
    devices = list(dict.fromkeys(device for device, _ in runs))
    if len(devices) > 1:
        raise InvalidArgument(f"the files mix results of {' and '.join(map(repr, devices))}; pass those of one card")
    return devices[0], {result.name: result for _, cases in runs for result in cases}


def _row(saved: dict[str, Any]) -> Row:
    row = Row(str(saved["name"]), saved["ours"], unit=str(saved["unit"]), note=str(saved["note"]))
    if saved["seconds"] is None:
        row.error = str(saved["error"])
    else:
        row.seconds, row.spread, row.samples = float(saved["seconds"]), float(saved["spread"]), saved["samples"]
        row.rate, row.our_speed = (None if saved[key] is None else float(saved[key]) for key in ("rate", "our_speed"))
    return row


def _device(header: dict[str, Any]) -> str:
    return f"{header['machine']['gpu'] or 'No GPU'}{', tiny shapes' if header['options']['tiny'] else ''}"


def _machine() -> dict[str, Any]:
    import jax

    device = jax.devices()[0]
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    gpu = None if device.platform == "cpu" else device.device_kind
    return {"gpu": gpu, "cpu": cpu, "cpu_cores": len(os.sched_getaffinity(0))}


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"cubind": _core.version, "python": platform.python_version()}
    try:
        versions["nvrtc"] = ".".join(map(str, _core.nvrtc_version()))
    except Error:
        versions["nvrtc"] = None
    return versions | {package: installed_version(package) for package in _PACKAGES}
