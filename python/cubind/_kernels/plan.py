"""A Plan that prints, saves, loads and runs with no framework in between."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cubind import _core
from cubind._base.arrays import framework_of
from cubind._base.errors import InvalidArgument
from cubind._base.paths import PathLike, user_path
from cubind._base.spec import Array, Spec
from cubind._kernels import host_arrays
from cubind._kernels.device_array import CUDA, LEGACY_STREAM, DeviceArray, identity_of


class Plan:
    """The buffers, compiled kernels and steps of one op. `op.plan(...)` makes one, and `print` shows it."""

    def __init__(self, core: _core.Plan) -> None:
        if not isinstance(core, _core.Plan):
            raise InvalidArgument(f"Plan: got {core!r:.80}; make a Plan with op.plan(...) or Plan.load(path)")
        self._core = core
        self._executable = _core.Executable(core)
        self._inputs = [(name, Spec(*spec)) for name, spec in self._executable.operands(False)]
        self._outputs = [(name, Spec(*spec)) for name, spec in self._executable.operands(True)]

    @classmethod
    def load(cls, path: PathLike) -> Plan:
        """Reads a saved Plan, which needs no compiler. It holds GPU code, so trust it as you would a program."""
        return cls(_core.load_plan(user_path(path)))

    def save(self, path: PathLike) -> None:
        """Writes a file that `Plan.load` reads, and `cubind::load_plan` in C++."""
        _core.save_plan(self._core, user_path(path))

    @property
    def name(self) -> str:
        return self._core.name

    @property
    def inputs(self) -> dict[str, Spec]:
        """By name, in the order that `run` takes them."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, Spec]:
        return dict(self._outputs)

    def run(self, *inputs: Array, out: Array | Sequence[Array] | None = None, stream: Any = None) -> Any:
        """Runs on dense arrays of one GPU: a DeviceArray, or any other that speaks DLPack.

        Under `cubind.emulate` it also runs on CPU arrays, and its new outputs are then NumPy's.

        Args:
            inputs: in the order of `self.inputs`.
            out: the arrays to write, by default new DeviceArrays. They may not be JAX's, nor memory that JAX has taken
                through DLPack. An output may overlap nothing but the input that it aliases.
            stream: one of PyTorch, CuPy or cuda.core, or its address. The work is queued after what is pending on the
                arrays; keep them alive until it is done. By default `run` takes the context's default stream and waits.

        Returns:
            The output, or a tuple if the Plan has several.
        """
        self._check_count("inputs", inputs, self._inputs)
        outputs = [] if out is None else list(out) if isinstance(out, tuple | list) else [out]
        if out is not None:
            self._check_outputs(outputs)
        names = [name for name, _ in self._inputs + self._outputs]
        if all(map(host_arrays.is_on_host, (*inputs, *outputs))) and (emulation := _core.Emulation.current()):
            if stream is not None:
                raise InvalidArgument(f"{self.name}: the emulator has no streams; leave stream= out")
            outputs = self._emulate(emulation, dict(zip(names, inputs, strict=False)), outputs)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        device = self._device_of(list(zip(names, (*inputs, *outputs), strict=False)))
        address = self._address_of(stream)
        capsules = [self._borrow(name, array, address) for name, array in zip(names, inputs, strict=False)]
        if out is None:
            outputs = [DeviceArray(Spec(*spec), device) for spec in self._executable.output_specs(device, capsules)]
        capsules += [self._borrow(*pair, address) for pair in zip(names[len(inputs) :], outputs, strict=True)]
        self._executable.launch(device, address, capsules, stream is None)
        for output in outputs:
            if isinstance(output, DeviceArray):
                output._busy_on = None if stream is None else identity_of(address, device)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __str__(self) -> str:
        return str(self._core)

    def __repr__(self) -> str:
        return f"<cubind Plan {self.name}({_listed(self._inputs)}) -> {_listed(self._outputs)}>"

    def __getstate__(self) -> bytes:
        return self._core.serialize()

    def __setstate__(self, state: bytes) -> None:
        Plan.__init__(self, _core.Plan.deserialize(state))

    def _emulate(self, emulation: _core.Emulation, inputs: dict[str, Array], outputs: list[Array]) -> list[Array]:
        emulated = _core.EmulatedPlan(self._core, emulation)
        loans: list[Any] = []
        tensors = [host_arrays.borrow(f"{self.name}: {name}", x, loans, to_write=False) for name, x in inputs.items()]
        run = emulated.run if outputs else emulated.run_on_cpu
        outputs = outputs or [np.empty(x.shape, x.dtype) for x in (Spec(*y) for y in emulated.output_specs(tensors))]
        named = zip(self.outputs, outputs, strict=True)
        run(tensors + [host_arrays.borrow(f"{self.name}: {name}", x, loans, to_write=True) for name, x in named])
        return outputs

    def _check_count(self, role: str, arrays: Sequence[Array], expected: list[tuple[str, Spec]]) -> None:
        if len(arrays) != len(expected):
            raise InvalidArgument(f"{self.name}: got {len(arrays)} {role}; pass these: {_listed(expected)}")

    def _check_outputs(self, outputs: Sequence[Array]) -> None:
        self._check_count("outputs", outputs, self._outputs)
        for (name, _), output in zip(self._outputs, outputs, strict=True):
            if framework_of(output) == "jax":
                raise InvalidArgument(
                    f"{self.name}: {name} is a JAX array, which may never change; leave out= out, and pass the result "
                    "to jax.numpy.from_dlpack"
                )

    def _device_of(self, arrays: list[tuple[str, Array]]) -> int:
        devices = {}
        for name, array in arrays:
            kind, devices[name] = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (None, 0)
            if kind != CUDA:
                raise InvalidArgument(
                    f"{self.name}: {name} is a {type(array).__name__} that is not on a GPU; move it there, "
                    "as with DeviceArray.from_numpy, or run it under cubind.emulate()"
                )
        if len(set(devices.values())) > 1:
            raise InvalidArgument(f"{self.name}: the arrays are on different GPUs, {devices}; move them to one")
        return next(iter(devices.values()), 0)

    def _address_of(self, stream: Any) -> int:
        if hasattr(stream, "__cuda_stream__"):
            address = stream.__cuda_stream__()[1]
        else:
            address = 0 if stream is None else getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if type(address) is not int or not 0 <= address < 2**63:
            raise InvalidArgument(f"{self.name}: stream is {stream!r}; pass a CUDA stream, or its address")
        return address or LEGACY_STREAM

    def _borrow(self, name: str, array: Array, stream: int) -> Any:
        """The array's owner makes `stream` wait for the work that is writing the array."""
        try:
            return array.__dlpack__(stream=stream)
        except BufferError as error:
            raise InvalidArgument(f"{self.name}: {name} cannot be borrowed: {error}") from None


def _listed(operands: list[tuple[str, Spec]]) -> str:
    return ", ".join(f"{name}: {spec}" for name, spec in operands)
