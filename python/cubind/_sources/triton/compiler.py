"""Binds arguments as Triton's own launch does, through heuristics and configs, and compiles the kernel."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.errors import TritonError
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from cubind import _core
from cubind._base.errors import CompileError, InvalidArgument, Unsupported
from cubind._calls.knobs import describe
from cubind._sources.triton.parameters import parameters_of
from cubind._sources.triton.step import Step
from cubind._sources.triton.target import compiling_for
from cubind._sources.triton.tensors import ALIGNMENT_BYTES, is_surely_aligned

DEFAULT_CONFIG = "default"
_TENSOR_MEMORY_COLUMNS = 512


class Descriptor(TensorDescriptor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        """The Plan checks the sizes, also those that are not known yet."""


def layers_of(kernel: Any) -> list[Any]:
    """The decorators from the outside in, and last the `triton.jit` function."""
    if isinstance(kernel, Autotuner | Heuristics):
        return [kernel, *layers_of(kernel.fn)]
    if not isinstance(kernel, JITFunction):
        raise InvalidArgument(
            f"triton: the kernel is {kernel!r:.80}; pass a @triton.jit function, which may have @triton.autotune and "
            "@triton.heuristics, and leave TRITON_INTERPRET unset"
        )
    return [kernel]


def config_names(kernel: Any) -> tuple[str, ...]:
    tuners = [layer for layer in layers_of(kernel) if isinstance(layer, Autotuner)]
    return (DEFAULT_CONFIG, *dict.fromkeys(_name_of(config) for tuner in tuners[:1] for config in tuner.configs))


def prepare(
    kernel: Any,
    grid: Any,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    *,
    arch: str,
    max_smem_bytes: int,
    config: str = DEFAULT_CONFIG,
    on_retry: Callable[[], None] = lambda: None,
) -> Step:
    """The step for `kernel[grid](*args, **keywords)`. A tensor is anything with `dtype` and `data_ptr()`.

    It compiles with `JITFunction.run(warmup=True)`. The default config is the first that is not pruned and that fits.
    `on_retry` is called when one does not, to undo what its `pre_hook` did.
    """
    layers, names = layers_of(kernel), config_names(kernel)
    name = layers[-1].__name__
    if config not in names:
        raise InvalidArgument(f"{name}: config is {config!r}; pass one of cubind.triton.configs: {names!r:.400}")
    failure: Exception = Unsupported(f"{name}: its prune_configs_by rules out {config} for these arguments")
    with compiling_for(arch):
        for attempt, complete in enumerate(_keywords_to_try(layers, args, dict(keywords), config)):
            try:
                return _compile(layers[-1], grid, args, complete, arch, max_smem_bytes)
            except (CompileError, Unsupported) as error:
                # Triton's tuner passes over the same errors.
                if not isinstance(error.__cause__, CompileTimeAssertionFailure | OutOfResources | PTXASError):
                    raise
                failure = failure if attempt else error
                on_retry()
    raise failure


def _name_of(config: Any) -> str:
    return describe(config.all_kwargs())


def _keywords_to_try(
    layers: Sequence[Any], args: Sequence[Any], keywords: dict[str, Any], wanted: str
) -> Iterator[dict[str, Any]]:
    layer, *inner = layers
    named = dict(zip(layer.arg_names, args, strict=False))
    if isinstance(layer, Heuristics):
        for name, heuristic in layer.values.items():
            keywords[name] = heuristic(named | keywords)
        yield from _keywords_to_try(inner, args, keywords, wanted)
    elif isinstance(layer, Autotuner):
        tuner = copy.copy(layer)
        tuner.nargs = named
        for config in tuner.prune_configs(keywords) if len(tuner.configs) > 1 else tuner.configs:
            if wanted not in (DEFAULT_CONFIG, _name_of(config)):
                continue
            if twice := sorted(keywords.keys() & config.all_kwargs().keys()):
                raise InvalidArgument(f"{layers[-1].__name__}: its configs set {twice}; leave those out of the launch")
            if config.pre_hook is not None:
                config.pre_hook(named | keywords | config.all_kwargs())
            yield from _keywords_to_try(inner, args, keywords | config.all_kwargs(), DEFAULT_CONFIG)
    else:
        yield keywords


def _compile(
    function: Any, grid: Any, args: Sequence[Any], keywords: dict[str, Any], arch: str, max_smem_bytes: int
) -> Step:
    name = function.__name__
    options = {key: value for key, value in keywords.items() if key not in function.arg_names}
    try:
        bound = function.signature.bind(*args, **{key: keywords[key] for key in keywords if key not in options})
    except TypeError as error:
        raise InvalidArgument(f"{name} takes ({', '.join(function.arg_names)}): {error}") from None
    bound.apply_defaults()
    examples = [
        _example(value, f"{name}: {parameter.name}" if parameter.is_constexpr else None)
        for parameter, value in zip(function.params, bound.arguments.values(), strict=True)
    ]
    try:
        compiled = function.run(*examples, grid=None, warmup=True, **options)
    except (TritonError, RuntimeError) as error:
        raise CompileError(f"{name} does not compile for {arch}: {_with_causes(error)}") from error
    except (AssertionError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{name}: Triton does not take these arguments and options: {error}") from error
    needs = compiled.metadata
    _check_resources(name, needs, arch, max_smem_bytes)
    sizes = grid(dict(bound.arguments)) if callable(grid) else grid
    sizes = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)
    if not 1 <= len(sizes) <= 3 or not all(hasattr(size, "__index__") for size in sizes):
        raise InvalidArgument(f"{name}: grid is {sizes!r}; pass one to three integers, or a function that gives them")
    return Step(
        name=needs.name,
        cubin=compiled.asm["cubin"],
        ptx=compiled.asm.get("ptx", ""),
        grid=(*sizes, 1, 1)[:3],
        cluster=needs.num_ctas,
        threads=32 * needs.num_warps,
        smem_bytes=needs.shared,
        programmatic=needs.launch_pdl,
        parameters=tuple(parameters_of(compiled, tuple(bound.arguments.values()))),
        scratch=(
            (needs.global_scratch_size, needs.global_scratch_align),
            (needs.profile_scratch_size, needs.profile_scratch_align),
        ),
    )


def _example(value: Any, constant: str | None) -> Any:
    """For a size that is not known yet, an integer from which the binder learns only what is sure."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_example(each, constant) for each in value)
    if not isinstance(value, _core.Size):
        return value
    if constant:
        raise Unsupported(f"{constant} is a constexpr, but {value} is not known until launch")
    return ALIGNMENT_BYTES if is_surely_aligned(value) else ALIGNMENT_BYTES + 1


def _check_resources(name: str, needs: Any, arch: str, max_smem_bytes: int) -> None:
    if needs.launch_cooperative_grid:
        raise Unsupported(f"{name}: a Plan cannot ask for launch_cooperative_grid")
    for what, needed, limit in [
        ("bytes of shared memory", needs.shared, max_smem_bytes),
        ("columns of tensor memory", needs.tmem_size or 0, _TENSOR_MEMORY_COLUMNS),
        ("threads", 32 * needs.num_warps, 1024),
    ]:
        if needed > limit:
            raise Unsupported(
                f"{name} needs {needed} {what}, but a block on {arch} can have {limit}; use smaller blocks, or fewer "
                "stages or warps"
            ) from OutOfResources(needed, limit, what)


def _with_causes(error: BaseException) -> str:
    """An error in a function that the kernel calls is the cause of one that only points at the call."""
    return f"{error}\n{_with_causes(error.__cause__)}" if error.__cause__ else str(error)
