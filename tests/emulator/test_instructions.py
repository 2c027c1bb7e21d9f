"""Each family of instructions against the card, on random operands."""

import json

import numpy as np
import pytest

from tests.emulator import card_digests
from tests.emulator.card_digests import digest_of, emulated, on_card
from tests.emulator.instruction_cases import FAMILIES
from tests.emulator.transfer_cases import TRANSFERS


def recorded(name):
    return json.loads(card_digests.PATH.read_text())[name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_instructions_agree_with_the_card(name):
    family = FAMILIES[name]
    op, inputs = family.op(), family.inputs()
    assert family.differences(emulated(op, inputs), on_card(op, inputs)) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRANSFERS)
def test_transfers_agree_with_the_card(name):
    case = TRANSFERS[name]()
    for ours, cards in zip(emulated(*case), on_card(*case), strict=True):
        np.testing.assert_array_equal(ours.view(np.uint8), cards.view(np.uint8))


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.has_exact_results])
def test_instructions_give_the_bits_that_the_card_gave(name):
    family = FAMILIES[name]
    digests = family.digests(emulated(family.op(), family.inputs()))
    assert [case for case, cards in zip(digests, recorded(name).split(), strict=True) if digests[case] != cards] == []


@pytest.mark.parametrize("name", TRANSFERS)
def test_transfers_give_the_bits_that_the_card_gave(name):
    assert digest_of(emulated(*TRANSFERS[name]())) == recorded(name)
