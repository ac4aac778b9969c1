import re

import pytest
from helpers.directories import ROOT

import nextloc_min
from nextloc_min.cli import main


def test_the_version_is_shown_and_has_its_section_in_the_changelog(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"nextloc-min {nextloc_min.__version__}\n"
    sections = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert nextloc_min.__version__ in sections
