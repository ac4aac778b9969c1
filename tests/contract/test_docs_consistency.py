"""The docs' links resolve, and their reference tables match the code."""

import re

from helpers.directories import ROOT

from nextloc_min import _kernel
from nextloc_min._modelfile import ModelHeader


def read_page(name):
    return (ROOT / "docs" / name).read_text()


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_relative_links_resolve():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked_page = page.parent / target if target else page
            assert linked_page.exists(), (page, target)
            assert not anchor or anchor in list_anchors(linked_page), (page, target, anchor)


def test_every_attention_factor_is_documented():
    for factor, row_count in _kernel.ATTENTION_FACTORS.items():
        assert f"| `{factor}` | {row_count} |" in read_page("internals.md"), factor


def test_every_header_field_is_documented():
    text = read_page("formats.md").partition("### The header")[2]
    documented_fields = " ".join(re.findall(r"(?m)^\| (`.*?) \|", text))
    for name in ModelHeader.__annotations__:
        assert f"`{name}`" in documented_fields, name
