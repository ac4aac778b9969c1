"""A snapshot stores the CRC of its model's header, so a migrated header must never change."""

import zlib

import pytest
from helpers.directories import FIXTURES

from nextloc_min import _modelfile

HEADER_CRCS = {"compact-1.npz": 0xBF8F4240, "paper-1.npz": 0x501B3254}


@pytest.mark.parametrize(("name", "expected_crc"), HEADER_CRCS.items())
def test_the_migrated_header_is_frozen(name, expected_crc):
    assert zlib.crc32(_modelfile.open_path(FIXTURES / name).header.encode()) == expected_crc
