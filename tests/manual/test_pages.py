"""The reference is whole and current, and the pages outside the site link to what exists."""

import inspect
import re

import pytest

import tensorgen
from support import ROOT, by_id, loader_of, write
from tensorgen import Field

write_reference = pytest.importorskip("write_reference")


def test_the_reference_is_what_the_docstrings_give():
    written = {path.name: path.read_text(encoding="utf-8") for path in write_reference.FOLDER.iterdir()}
    assert written == write_reference.pages(), "Run scripts/write_reference.py."


def test_the_reference_has_every_public_name():
    documented = {name for names in write_reference.documented_names().values() for name in names}
    assert set(tensorgen.__all__) <= documented


@pytest.mark.parametrize("name", ["Loader", "Field"])
def test_the_reference_has_every_argument(name):
    page = (write_reference.FOLDER / f"{name.lower()}.md").read_text(encoding="utf-8")
    assert set(inspect.signature(getattr(tensorgen, name)).parameters) <= set(re.findall(r"^\| `(\w+)`", page, re.M))


def test_validate_comes_before_sentinel_as_the_reference_says(tmp_path):
    seen = []
    field = Field("y", validate=lambda value: seen.append(value) or True, sentinel=-1, missing=7)
    with loader_of(write(tmp_path / "a.h5", y=[3, -1]), field) as loader:
        assert by_id(loader)["a:1"] == (7,)
    assert -1 in seen
    assert Field.__doc__.index("validate:") < Field.__doc__.index("sentinel:")


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md"])
def test_links_lead_to_pages_and_headings(page):
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", (ROOT / page).read_text(encoding="utf-8"))
    assert links
    for target, anchor in links:
        headings = re.findall(r"^#+ (.*)", (ROOT / target).read_text(encoding="utf-8"), re.MULTILINE)
        assert anchor in {"", *(heading.lower().replace(" ", "-") for heading in headings)}


def test_every_page_is_in_the_navigation():
    pages = {str(path.relative_to(ROOT / "docs")) for path in (ROOT / "docs").rglob("*.md")}
    assert set(re.findall(r"\S+\.md", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"))) == pages


def test_nothing_says_to_install_tensorgen_from_an_index():
    files = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "tensorgen").rglob("*.py")]
    assert [file for file in files if re.search(r"install\W+tensorgen|tensorgen\[", file.read_text("utf-8"))] == []
