"""Checks an installation of cubind[cutedsl] beside JAX: `cubind doctor`, then every example, with a verdict for each.

With no GPU, an example runs on the CPU and its kernels are compiled for Hopper. Any failure gives exit status 1.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Literal

CUBIND = (sys.executable, "-m", "cubind")
HOPPER = "sm_90a"
TIMEOUT_S = 900


@dataclasses.dataclass(frozen=True)
class Needs:
    """What an example may lack and be skipped. JAX and CuTe DSL must be there."""

    modules: tuple[str, ...] = ()
    hopper: bool = False  # On a GPU.
    gpu: bool = False
    nvcc: bool = False


NEEDS = {
    "continuous_batching.py": Needs(("torch", "transformers")),
    "cub_sort.py": Needs(nvcc=True),
    "cudnn_attention.py": Needs(("cudnn", "torch"), hopper=True, gpu=True),
    "cudnn_nsa.py": Needs(("cudnn", "torch"), hopper=True, gpu=True),
    "cute_gemm.py": Needs(("cutlass_library",), hopper=True),
    "export.py": Needs(("flatbuffers",)),
    "fla_delta_rule.py": Needs(("fla", "torch"), gpu=True),
    "flash_attention.py": Needs(("flash_attn",), gpu=True),
    "flax_top_k.py": Needs(("flax", "optax")),
    "liger_swiglu.py": Needs(("liger_kernel",)),
    "mxfp8_perplexity.py": Needs(("torch", "transformers")),
    "mxfp8_training.py": Needs(("flax", "optax")),
    "quack_norm.py": Needs(("quack",), hopper=True, gpu=True),
    "tma.py": Needs(hopper=True),
    "torch_op.py": Needs(("torch",)),
    "triton_softmax.py": Needs(("triton",)),
}


@dataclasses.dataclass(frozen=True)
class Verdict:
    word: Literal["pass", "fail", "skipped"]
    reason: str


class Failure(Exception):
    pass


def run(
    *command: str | Path, statuses: tuple[int, ...] = (0,), variables: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    environment = os.environ | (variables or {})
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"it did not end in {TIMEOUT_S} s") from None
    if done.returncode not in statuses:
        raise Failure("\n".join([f"exit status {done.returncode}", *(done.stdout + done.stderr).splitlines()[-20:]]))
    return done


def doctor(need_gpu: bool) -> tuple[Verdict, str | None]:
    """Also gives the architecture of the first GPU, if there is one."""
    done = run(*CUBIND, "doctor", "--json", statuses=(0, 1))
    if not done.stdout:
        raise Failure(done.stderr.strip())
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    cards = checks["gpu"]["facts"]["cards"]
    required = {"jax", "cutedsl", *(("launch", "jax-cuda") if cards or need_gpu else ())}
    faults = [
        name
        for name, check in checks.items()
        if check["status"] == "problem" or (name in required and check["status"] != "ok")
    ]
    lines = [f"{', '.join(faults)} must work" if faults else "no problems"]
    for name, check in checks.items():
        lines.append(f"{check['status']:<8} {name:<18}{check['summary']}")
        if check["fix"] and (name in faults or check["status"] == "warning"):
            lines.append(f"{'':27}fix: {check['fix']}")
    return Verdict("fail" if faults else "pass", "\n".join(lines)), cards[0]["arch"] if cards else None


def python_example(program: Path, arch: str | None, scratch: Path) -> Verdict:
    needs = NEEDS.get(program.name, Needs())
    lacks = [module for module in needs.modules if importlib.util.find_spec(module) is None]
    if (needs.gpu or (needs.hopper and arch)) and arch != HOPPER:
        lacks.append("a Hopper GPU")
    if needs.nvcc and subprocess.run("nvcc --version", shell=True, capture_output=True).returncode != 0:
        lacks.append("nvcc")
    if lacks:
        return Verdict("skipped", f"needs {' and '.join(lacks)}")
    # Without --seeded, this one downloads a model.
    options = ["--seeded", "--device", "cuda" if arch else "cpu"] if program.name == "mxfp8_perplexity.py" else []
    # Other cards run some library ops on the portable backend.
    variables = {"CUBIND_CACHE_DIR": str(scratch), "CUBIND_ON_FALLBACK": "error" if arch in (HOPPER, None) else "warn"}
    if arch:
        run(sys.executable, program, *options, variables=variables | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
        return Verdict("pass", "on the GPU")
    if program.name == "triton_softmax.py":  # Triton has its own cache, so `cache fill` would find nothing to do.
        run(sys.executable, program, variables=variables)
        return Verdict("pass", "on the CPU")
    devices = 8 if program.name == "sharding.py" else 1
    variables["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count={devices}"
    done = run(*CUBIND, "cache", "fill", "--arch", HOPPER, program, *options, variables=variables)
    if refused := re.findall(r"^warning: (not compiled: .*)", done.stderr, re.MULTILINE):
        raise Failure("\n".join(refused))
    kernels = int(re.findall(rf"{HOPPER}: (\d+) compiled", done.stdout)[-1])
    where = f"{devices} CPU devices" if devices > 1 else "the CPU"
    return Verdict("pass", f"on {where}; {kernels} kernel{'s' * (kernels != 1)} compiled for {HOPPER}")


def cpp_example(project: Path, arch: str | None, scratch: Path) -> Verdict:
    if not (project / "CMakeLists.txt").is_file():
        return Verdict("skipped", "it is built as a part of cubind, and needs its sources")
    if lacks := [tool for tool in ("cmake", "make", "c++") if shutil.which(tool) is None]:
        return Verdict("skipped", f"needs {' and '.join(lacks)}")
    package = run(sys.executable, "-c", "import cubind; print(cubind.__path__[0])").stdout.strip()
    run("cmake", "-S", project, "-B", scratch, f"-DCMAKE_PREFIX_PATH={package}")
    run("cmake", "--build", scratch)
    if not arch:
        return Verdict("skipped", "it builds, and needs a GPU to run")
    printed = run(scratch / "example", variables={"CUBIND_CACHE_DIR": str(scratch)}).stdout
    if printed != "scaled: 6\nthrough MXFP8: 3\n":
        raise Failure(f"it printed {printed!r}")
    return Verdict("pass", "on the GPU")


def judge(example: Path, arch: str | None) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="cubind-check-") as scratch:
        try:
            return (cpp_example if example.is_dir() else python_example)(example, arch, Path(scratch))
        except Failure as failure:
            return Verdict("fail", str(failure))


def report(name: str, verdict: Verdict) -> str:
    first, _, rest = verdict.reason.partition("\n")
    print(f"{verdict.word:<8} {name:<20} {first}\n{textwrap.indent(rest, ' ' * 9)}".rstrip(), flush=True)
    return verdict.word


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true", help="fail if there is no GPU")
    need_gpu = parser.parse_args().gpu
    folder = Path(__file__).resolve().parents[1] / "examples"
    examples = sorted(path for path in folder.glob("[!._]*") if path.is_dir() or path.suffix == ".py")
    if not examples:
        sys.exit(f"error: {folder} has no examples; keep this script's folder beside it")
    try:
        verdict, arch = doctor(need_gpu)
    except Failure as failure:
        verdict, arch = Verdict("fail", str(failure)), None
    words = [report("doctor", verdict)]
    with concurrent.futures.ThreadPoolExecutor(1 if arch else min(4, len(os.sched_getaffinity(0)))) as pool:
        verdicts = pool.map(lambda example: judge(example, arch), examples)
        words += [report(example.name, verdict) for example, verdict in zip(examples, verdicts, strict=True)]
    counts = collections.Counter(words)
    print(f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped")
    sys.exit(1 if counts["fail"] else 0)


if __name__ == "__main__":
    main()
