"""The kinds of case in the campaign. A seed decides the kind and all about its call.

A kind draws one case, and gives a text that describes it and a function that runs it on a backend and compares the
results with the reference.
"""

import numpy as np

from tests.slow.kinds import attention, casts, products
from tests.slow.kinds.draws import Kind

KINDS = [kind for family in (casts, products, attention) for kind in vars(family).values() if isinstance(kind, Kind)]
"""Seeds take these in turn."""


def kind_of(seed):
    return KINDS[seed % len(KINDS)]


def case_of(seed):
    return kind_of(seed).draw(np.random.default_rng(seed))
