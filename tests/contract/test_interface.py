"""Every recorded public name, parameter, option and JSON key still exists."""

import json

import pytest
from helpers.contract import GOLDEN_DIRECTORY, INTERFACE_COLLECTORS


@pytest.mark.parametrize("kind", INTERFACE_COLLECTORS)
def test_recorded_interface_is_a_subset_of_the_current_one(kind):
    recorded = json.loads((GOLDEN_DIRECTORY / "interface.json").read_text())[kind]
    current = INTERFACE_COLLECTORS[kind]()
    removed = {owner: set(names) - set(current.get(owner, ())) for owner, names in recorded.items()}
    assert recorded and removed == {owner: set() for owner in recorded}
