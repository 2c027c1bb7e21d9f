"""Checks of what ptxas has made of a Hopper kernel."""

import re


def assert_products_are_sound(sass, name):
    # ptxas reports both faults as mere information. Serialized products each end a group of their own.
    products = re.findall(r"HGMMA.*", sass)
    assert 0 < sum("gsb0" in product for product in products) <= len(products) / 4, name
    assert sass.count("USETMAXREG") == 2, name
    # ptxas can also overwrite a q that is held in registers with the weights, which multiply a transposed tile.
    operands = re.findall(r"HGMMA\S+ R\d+, (R\d+), gdesc\[UR\d+\](\.tnspB)?", sass)
    of_weights = {register for register, transposed in operands if transposed}
    assert of_weights, name
    assert not any(register in of_weights for register, transposed in operands if not transposed), name
