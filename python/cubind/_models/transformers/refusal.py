"""How the Transformers adapter says no."""

from typing import NoReturn

from cubind._base.errors import Unsupported

OP = "cubind attention for Transformers"
WAY_OUT = 'use attn_implementation="sdpa" or "eager"'


def refuse(what: str, way_out: str = WAY_OUT, op: str = OP) -> NoReturn:
    raise Unsupported(f"{op}: {what} is not supported; {way_out}")
