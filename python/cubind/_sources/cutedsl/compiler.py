"""Makes a launcher a shared library with the tvm-ffi function `launch(stream, *pointers, *sizes, *workspaces)`."""

import importlib
import operator
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cutlass
from cuda.bindings import driver
from cutlass import cute
from cutlass._mlir import ir

from cubind._base.errors import CompileError, InvalidArgument, Unsupported
from cubind._sources.cutedsl.tensors import DSL_TYPES, Convention, View
from cubind._sources.cutedsl.workspaces import workspace_count

# By default the DSL would use every instruction of this machine's CPU, and the Plan could not move to another.
_HOST_CPU = "x86-64" if platform.machine() == "x86_64" else "generic"


class _Refusal(BaseException):
    """The DSL would wrap an Exception in its own."""


def compile_launcher(
    name: str,
    launcher: Any,
    views: Sequence[View],
    constants: dict[str, Any],
    arch: str,
    options: str,
    convention: Convention,
    on_traced: Callable[[bytes], None],
) -> list[bytes]:
    """The library, the PTX, the cubin and the MLIR. `on_traced` gets the traced code before it is compiled."""
    linker = shutil.which("ld") or shutil.which("cc")
    runtimes = cutlass.runtime.find_runtime_libraries(enable_tvm_ffi=True)
    if linker is None:
        raise Unsupported("compiling a CuTe DSL launcher needs a linker, ld or cc, on PATH; install binutils")
    if any("cu12" in Path(runtime).parts for runtime in runtimes):
        raise Unsupported("CuTe DSL is set up for CUDA 12, and cubind needs 13; install cubind[cutedsl]")
    if isinstance(launcher, str):
        launcher = _import(name, launcher)
    types = [_element_type(name, view, convention) for view in views]

    def body(stream: Any, arguments: Sequence[Any]) -> None:
        numbers = iter(arguments[len(views) :][: len(sizes)])  # Workspaces may follow them.
        tensors = [_argument(*pair, numbers, convention) for pair in zip(views, arguments, strict=False)]
        launcher(stream, *convention.arrange([*tensors, *numbers]), **constants)
        module = ir.InsertionPoint.current.block.owner.operation.parent
        functions = [op for op in module.regions[0].blocks[0].operations if op.operation.name == "func.func"]
        launches = [launch for function in functions for launch in _launches(function)]
        if any(map(_takes_the_default_stream, launches)):
            raise _Refusal(
                "launches a kernel on the default stream, where it would race with the caller's work; "
                "pass stream=stream to each launch"
            )
        if not launches and not convention.like_cutlass_jax:
            raise _Refusal("launches no kernel; to decline, raise Unsupported")
        if not launches:  # XLA cannot record a call that queues nothing.
            _nothing().launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)

    pointers = [_pointer(dtype, view.alignment_bytes, view.form) for dtype, view in zip(types, views, strict=True)]
    sizes = [cutlass.Int32(0) for view in views if not view.static for _ in view.factors]
    sizes += [cutlass.Int64(0) for _ in range(convention.number_count)]
    with tempfile.TemporaryDirectory(prefix="cubind-", dir=_temporary_folder()) as folder:
        code, library = Path(folder, "launch.o"), Path(folder, "launch.so")
        options += f" --enable-tvm-ffi --gpu-arch {arch} --keep-ptx --keep-cubin --dump-dir {shlex.quote(folder)}"
        try:
            compiled = _compile(_entry, body, [*pointers, *sizes], options, on_traced)
            compiled.export_to_c(str(code), function_name="launch", host_cpu=_HOST_CPU)
        except Unsupported:
            raise
        except _Refusal as refusal:
            raise InvalidArgument(f"{name} {refusal}") from None
        except Exception as error:
            raise CompileError(f"{name} does not compile for {arch}: {type(error).__name__}: {error}") from error
        _link(name, linker, code, runtimes, library)
        return [library.read_bytes(), compiled.__ptx__.encode(), compiled.__cubin__, str(compiled.ir_module).encode()]


def _compile(
    entry: Any, body: Any, arguments: list[Any], options: str, on_traced: Callable[[bytes], None], workspaces: int = 0
) -> Any:
    """Only a first attempt shows that a launcher is experimental, or that the compiler wants workspaces for it."""
    modules = []

    def after_trace(dsl: Any, module: Any, name: str) -> None:
        modules.append(module)
        if workspaces > 0:
            _drop_last_parameters(module, name, workspaces)
        else:  # Paths and line numbers count only where the kernel keeps them, so a cache serves moved sources.
            on_traced(module.operation.get_asm(enable_debug_info=dsl.compile_options.generate_line_info).encode())

    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=False)
    more = [_pointer(cutlass.Uint8, 256, "pointer") for _ in range(workspaces)]
    try:
        return cute.compile(entry, body, stream, *arguments, *more, options=options, trace_finalize_hooks=after_trace)
    except Exception as error:
        # A kernel finds no module of its own DSL.
        if entry is _entry and isinstance(error, AttributeError) and error.name == "bodyRegion":
            entry = _experimental_entry
        elif workspaces > 0 or not modules or (workspaces := workspace_count(str(modules[0]))) == 0:
            raise
    return _compile(entry, body, arguments, options, on_traced, workspaces)


def _drop_last_parameters(module: Any, name: str, count: int) -> None:
    """The compiler appends the workspaces to the host function, but not to its tvm-ffi wrapper. So they are declared,
    which puts them in the wrapper, and then taken off the function."""
    function = ir.SymbolTable(module.operation)[name]
    block = function.regions[0].blocks[0]
    for _ in range(count):
        block.erase_argument(len(block.arguments) - 1)
    shorter = ir.FunctionType.get([argument.type for argument in block.arguments], function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(shorter)


def _launches(op: Any) -> Iterator[Any]:
    if op.operation.name == "cuda.launch_cfg.create":
        yield op
    for region in op.regions:
        for block in region.blocks:
            for each in block.operations:
                yield from _launches(each)


def _takes_the_default_stream(launch: Any) -> bool:
    """The DSL gives a launch with no stream one that is cast from 0. The caller's is an argument."""
    streams = [value for value in launch.operands if str(value.type) == "!cuda.stream"]
    return any(getattr(stream.owner, "name", None) == "cuda.cast" for stream in streams)


def _temporary_folder() -> str:
    """The DSL writes the folder into the text of an MLIR pipeline, with no escapes."""
    folder = tempfile.gettempdir()
    return folder if folder.isprintable() and not set(folder) & set("'\"{}\\") else "/tmp"


@cute.jit
def _entry(body: cutlass.Constexpr, stream: driver.CUstream, *arguments: Any) -> None:
    body(stream, arguments)


@cute.experimental.jit
def _experimental_entry(body: cutlass.Constexpr, stream: driver.CUstream, *arguments: Any) -> None:
    body(stream, arguments)


@cute.kernel
def _nothing() -> None:
    pass


def _element_type(name: str, view: View, convention: Convention) -> Any:
    if view.dtype not in DSL_TYPES:
        raise Unsupported(f"CuTe DSL has no type for {view.dtype}")
    is_byte = view.dtype == "bool" and not convention.like_cutlass_jax
    dtype = cutlass.Uint8 if is_byte else getattr(cutlass, DSL_TYPES[view.dtype])
    if view.form == "scalar" and isinstance(view.cast, type) and view.cast not in (cutlass.Numeric, dtype):
        raise InvalidArgument(f"{name}: a {view.dtype} scalar is cast to {view.cast.__name__}; cast it to {dtype}")
    return dtype


def _pointer(dtype: Any, alignment_bytes: int, form: str) -> Any:
    space = cutlass.AddressSpace.generic if form == "scalar" else cutlass.AddressSpace.gmem
    return cute.runtime.make_ptr(dtype, 0, space, assumed_align=alignment_bytes)


def _argument(view: View, pointer: Any, sizes: Iterator[Any], convention: Convention) -> Any:
    if view.form == "pointer":
        return pointer
    if view.form == "scalar":
        return pointer.load() if isinstance(view.cast, type | str) else view.cast(pointer.load())
    given = [factor if view.static else next(sizes) for factor in view.factors]
    shape = [_multiple_of(*pair) for pair in zip(given, view.factors, strict=True)]
    strides, stride, factor = {}, 1, 1
    for axis in reversed(view.order):
        strides[axis] = _multiple_of(stride, factor)
        is_wide = convention.like_cutlass_jax and not view.static
        stride, factor = stride * (cutlass.Int64(given[axis]) if is_wide else shape[axis]), factor * view.factors[axis]
    if convention.like_cutlass_jax and view.static:  # As in the DSL's own ordered layouts.
        strides = {axis: 0 if shape[axis] == 1 else stride for axis, stride in strides.items()}
    layout = cute.make_layout(tuple(shape[at] for at in view.mode), stride=tuple(strides[at] for at in view.mode))
    return cute.make_tensor(pointer, layout)


def _multiple_of(size: Any, factor: int) -> Any:
    return size if isinstance(size, int) else cute.assume(size, divby=factor)


def _import(name: str, path: str) -> Any:
    module, _, attribute = path.partition(":")
    try:
        return operator.attrgetter(attribute)(importlib.import_module(module))
    except ImportError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise InvalidArgument(f"{name}: the launcher is {path!r}, but there is no module {error.name}") from None
        raise Unsupported(f"{module} cannot be imported: {error}") from None
    except AttributeError as error:
        raise InvalidArgument(f"{name}: the launcher is {path!r}, but {error}") from error


def _link(name: str, linker: str, code: Path, runtimes: Sequence[str], library: Path) -> None:
    # An export for another CPU has a prefix on the function that loads the kernels.
    loader = max(re.findall(rb"\w*__tvm_ffi_module_init", code.read_bytes()), key=len, default=b"").decode()
    flags = ["-Bsymbolic", "--no-as-needed", "--strip-all", f"--defsym=__tvm_ffi_module_init={loader}"]
    if Path(linker).name == "cc":
        flags = [f"-Wl,{flag}" for flag in flags]
    command = [linker, "-shared", *flags, str(code), *runtimes, "-o", str(library)]
    result = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if result.returncode != 0:
        raise CompileError(f"{name}: its host code does not link: {result.stderr}")
