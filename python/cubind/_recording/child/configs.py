"""Each autotuner that the function meets is a knob. Nothing can be timed here, so the default is its first config."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any

from cubind._base.errors import Unsupported

DEFAULT = "default"

chosen: dict[str, Any] = {}
met: dict[str, tuple[str, ...]] = {}


def choose(kernel: str, configs: Iterable[str]) -> str:
    knob, values = re.sub(r"\W", "_", kernel), tuple(dict.fromkeys((DEFAULT, *configs)))
    while met.get(knob, values) != values:  # Two kernels have the same name.
        knob += "_"
    if len(values) > 2:
        met[knob] = values
    return str(chosen.get(knob, DEFAULT))


def pin_quack() -> None:
    """quack's autotuner is Triton's, made over for any function."""
    cls = sys.modules["quack.autotuner"].Autotuner

    def call(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = {str(config): config for config in tuner.prune_configs(kwargs)}
        name = choose(tuner.fn.__name__, configs)
        if name not in (DEFAULT, *configs):
            raise Unsupported(f"{tuner.fn.__name__} rules out {name} for these arguments")
        tuner.best_config = configs.get(name) or next(iter(configs.values()))
        return tuner.fn(*args, **kwargs, **tuner.best_config.all_kwargs())

    cls.__call__ = call
