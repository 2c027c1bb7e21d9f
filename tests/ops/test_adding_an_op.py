"""The op of docs/internals/adding-an-op.md. Unless it is copied into the library, it is built here as a plug-in."""

import ctypes
import os
import runpy
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import cubind as cb
from cubind import _core
from tests import ROOT
from tests.support.stand_in_driver import run_python

EXAMPLE = ROOT / "examples" / "library_op"
X = np.linspace(-9, 9, 8 * 2501, dtype=np.float32).reshape(8, 2501)

# The library has not embedded the op's kernels, so the plug-in has these two functions read them from the folder.
PLUG_IN = r"""
#include "cubind/jit/module.h"
#include "cubind/ops/softcap/op.cpp"

cubind::Binary cubind::tuned_binary(std::string_view header, const std::string& kernel, Arch arch,
                                    const std::vector<Constants>&, std::string_view) {
  const std::filesystem::path root = std::getenv("CUBIND_TEST_EXAMPLE_SOURCES");
  return Module::from_file(root / header, {.include_dirs = {root}}).compile(kernel, arch);
}

cubind::Binary cubind::portable_binary(std::string_view op_folder, const std::string& kernel, Arch arch) {
  return tuned_binary(concat("cubind/ops/", op_folder, "/portable.cu"), kernel, arch);
}
"""


def test_the_worked_example_does_all_that_its_page_says(device, tmp_path):
    """In a process of its own, since an op stays registered."""
    program = f"import runpy; runpy.run_path({__file__!r})['exercise']({device!r}, {str(tmp_path / 'softcap.so')!r})"
    assert run_python(program, CUBIND_TEST_EXAMPLE_SOURCES=EXAMPLE / "src") == "checked\n"


def load(plug_in):
    try:
        _core.op_backends("softcap")
    except cb.InvalidArgument:
        library = Path(cb.__file__).parent / "lib"
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", plug_in]
        command += ["-I", EXAMPLE / "src", "-I", ROOT / "src", "-x", "c++", "-", "-L", library, "-lcubind"]
        subprocess.run(command, input=PLUG_IN, text=True, check=True)
        ctypes.CDLL(plug_in)
    return runpy.run_path(str(EXAMPLE / "python/cubind/_ops/softcap.py"))["softcap"]


def exercise(device, plug_in):
    softcap = load(plug_in)
    expected = np.tanh(X / 4.0)
    np.testing.assert_allclose(softcap(X, 4.0), 4 * expected, atol=1e-5)
    on_gpu = [{"backend": "portable"}, *({"config": {"per_thread": count}} for count in (1, 8))]
    for options in on_gpu if device == "cuda" else [{}]:
        mapped = jax.vmap(jax.value_and_grad(lambda x, options=options: softcap(x, 4.0, **options).sum()))
        sums, slopes = jax.jit(mapped)(jnp.asarray(X))
        np.testing.assert_allclose(sums, 4 * expected.sum(axis=1), rtol=1e-4)
        np.testing.assert_allclose(slopes, 1 - expected**2, atol=1e-5)
    assert cb.check(softcap, jnp.asarray(X))

    with pytest.raises(cb.InvalidArgument, match=r"softcap: x is int32\[3\]; cast it to float32"):
        jax.vmap(softcap)(jnp.ones((2, 3), jnp.int32))
    with pytest.raises(cb.InvalidArgument, match="softcap: cap is 0; pass"):
        softcap(X, 0)

    rows = NamedSharding(Mesh(jax.devices("cpu"), ("rows",)), PartitionSpec("rows"))
    assert "all-gather" not in jax.jit(softcap).lower(jax.device_put(X, rows)).compile().as_text()

    os.environ["CUBIND_ARCH"] = "sm_90a"
    assert "tuned<8>" in str(softcap.plan(X, config={"per_thread": 8}))
    assert "launch  softcap(" in str(softcap.plan(X, backend="portable"))
    print("checked")
