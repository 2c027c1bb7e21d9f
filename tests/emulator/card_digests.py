"""Digests of the card's results, which hold the emulator to its bits where there is no card.

After changing a case, run `python -m tests.emulator.card_digests` on an H100 or an H200.
"""

import hashlib
import json
from pathlib import Path

import cubind as cb
from tests.emulator.instruction_cases import FAMILIES
from tests.emulator.transfer_cases import TRANSFERS

PATH = Path(__file__).with_suffix(".json")


def on_card(op, inputs):
    results = op.plan(*inputs).run(*map(cb.DeviceArray.from_numpy, inputs))
    return [result.numpy() for result in results] if isinstance(results, tuple) else results.numpy()


def emulated(op, inputs):
    with cb.emulate("sm_90a"):
        return op(*inputs)


def digest_of(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:8]


def record():
    digests = {name: digest_of(on_card(*make())) for name, make in TRANSFERS.items()}
    for name, family in FAMILIES.items():
        digests[name] = " ".join(family.digests(on_card(family.op(), family.inputs())).values())
    PATH.write_text(json.dumps(digests, indent=0) + "\n")


if __name__ == "__main__":
    record()
