"""`check`: finds the faults of the kernels that a function runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from cubind._tools.check.report import CheckReport


def check(
    function: Callable[..., Any],
    /,
    *args: Any,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    repeats: int = 5,
    gradients: bool | None = None,
    sanitize: bool = False,
    timeout: float = 60,
    configs: Mapping[str, Mapping[str, Any]] | None = None,
    **kwargs: Any,
) -> CheckReport:
    """Calls `function(*args, **kwargs)`, and examines each cubind op that it runs, forward and backward.

    An op runs on copies of its inputs, in poisoned, guarded memory, and on a GPU in a subprocess. Its results are
    compared between runs, with its reference or CPU backend, and with those that it gives in the arrays' framework.
    With no GPU, and for CPU arrays under `emulate`, its kernels run in the emulator.

    Args:
        function: an op, a library function such as `attention`, or any function that calls some. If it takes a
            keyword that is named below, bind that with functools.partial.
        reference: takes the same arguments, but for `backend`, `config` and knobs, and gives the results to
            expect of the function as a whole.
        rtol: an element is right within atol + rtol * |expected|. The default follows the dtypes; 0 means exact.
        atol: by default, rtol times the typical size of the nearby expected values.
        repeats: the runs on identical memory whose results must agree.
        gradients: by default they are checked if the function has them. True insists on it.
        sanitize: also runs each op under compute-sanitizer's memcheck and racecheck.
        timeout: the seconds after which one run counts as a hang, or in the emulator as too large.
        configs: by an op's name, knobs to change in the config that its calls would have had. None changes nothing.

    Returns:
        A report, which is true if there is no fault.
    """
    # They are of no use to a program that checks nothing.
    from cubind._tools.check.options import Options
    from cubind._tools.check.whole import check_function

    options = Options(rtol, atol, repeats, sanitize, timeout, {} if configs is None else configs)
    return check_function(function, args, kwargs, reference, gradients, options)
