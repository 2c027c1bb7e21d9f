"""Records the calls of what `cute.compile` gives, and of `@cute.jit` functions.

A Plan's host call passes only pointers and integers. So the launcher is compiled inside one of ours, which rebuilds
its arguments from those, with the types of the templates that the vendor gave. The kernels are then the vendor's own.
"""

from __future__ import annotations

import inspect
import shlex
from collections.abc import Callable
from typing import Any

import cutlass.utils
from cutlass._mlir import ir
from cutlass.base_dsl.compiler import CompileCallable
from cutlass.base_dsl.dsl import BaseDSL

from cubind._recording.child import fusion, tape
from cubind._recording.child.dsl_arguments import Parameters, Traced, Values, is_constexpr, takes_ambient_stream
from cubind._recording.child.dsl_writes import written_pointers
from cubind._recording.child.torch_cuda import Properties
from cubind._recording.program import DslStep
from cubind._sources.cutedsl import cache
from cubind._sources.cutedsl.tensors import Convention, View

_BYTES = View("uint8", 1, True, (1,), (0,), (0,), "pointer")


def install(properties: Properties) -> None:
    compile_, call = CompileCallable._compile, BaseDSL._func
    arch = properties.card.arch

    def compile_for_plan(callable_: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__module__", "").startswith("cubind._sources."):
            return compile_(callable_, function, *args, **kwargs)
        options = kwargs.pop("options", None) or _flags_of(callable_._compile_options)
        return _Launcher(function, args, kwargs, arch, options)

    def call_at_once(dsl: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if ir.Context.current is not None or kwargs.get("compile_only"):
            return call(dsl, function, *args, **kwargs)
        return _Launcher(lambda *a, **k: call(dsl, function, *a, **k), args, kwargs, arch, "", function).again()

    CompileCallable._compile, BaseDSL._func = compile_for_plan, call_at_once
    hardware = cutlass.utils.HardwareInfo
    hardware.__init__ = lambda self, device_id=0: None
    hardware.get_max_active_clusters = lambda self, cluster_size, *_, **__: properties.max_active_clusters(cluster_size)
    hardware.get_device_multiprocessor_count = lambda self: properties.multi_processor_count
    hardware.get_l2_cache_size_in_bytes = lambda self: properties.L2_cache_size


def _flags_of(options: Any) -> str:
    """Of `cute.compile[...]`."""
    changed = [(cls._cli_flag, each.value) for cls, each in options.options.items() if each.value != cls._default]
    return " ".join(f"--{flag}" + ("" if value is True else f"={shlex.quote(str(value))}") for flag, value in changed)


class _Launcher:
    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, arch: str, options: str, declared: Any = None
    ) -> None:
        self._name = getattr(declared or function, "__name__", type(function).__name__)
        with tape.refusing_on_error():
            kwargs.pop("no_cache", None)
            signature = inspect.signature(declared or function, eval_str=True)
            self._bound = signature.bind(*args, **kwargs)
            self._bound.apply_defaults()
            self._compile(function, arch, options)

    def _compile(self, function: Callable[..., Any], arch: str, options: str) -> None:
        parameters, self._templates, declared = Parameters(self._name), {}, []
        for name, parameter in self._bound.signature.parameters.items():
            template = self._bound.arguments[name]
            if name in ("self", "cls") or is_constexpr(parameter.annotation):
                continue
            self._templates[name] = parameters.template_of(name, template, parameter.annotation)
            if not takes_ambient_stream(template):
                declared.append(parameter)
        self._signature = inspect.Signature(declared, __validate_parameters__=False)

        def launcher(stream: Any, *arguments: Any) -> None:
            traced = Traced.of(stream, arguments[: len(views)], arguments[len(views) :])
            rebuilt = {name: template.rebuild(traced) for name, template in self._templates.items()}
            bound = inspect.BoundArguments(self._bound.signature, self._bound.arguments | rebuilt)
            function(*bound.args, **bound.kwargs)
            module = ir.InsertionPoint.current.block.owner.operation.parent
            self._written = written_pointers(module.get_asm(print_generic_op_form=True, use_local_scope=True))

        views = [_BYTES] * parameters.pointer_count
        convention = Convention(number_count=parameters.pointer_count + parameters.number_count)
        self._library, self._artifacts = cache.compiled(self._name, launcher, views, {}, arch, options, convention)

    def again(self) -> None:
        """With the arguments that it was compiled for."""
        self._record(self._bound.arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        with tape.refusing_on_error():
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
        self._record(bound.arguments)

    def _record(self, arguments: dict[str, Any]) -> None:
        values = Values()
        with tape.refusing_on_error():
            for name, template in self._templates.items():
                template.take(arguments.get(name), values)
        fusion.flush()
        places = [place for place, _ in values.pointers]
        step = DslStep(
            self._name, self._library, tuple(values.pointers), tuple(values.numbers), self._artifacts._workspace_bytes
        )
        tape.append(self._name, step, places, [places[at] for at in self._written])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        tape.refuse(f"it uses .{name} of the compiled {self._name}, which can only be called; turn its disk cache off")
