"""The docs' examples run, and their links lead somewhere."""

import re
import shutil

import pytest
from support import ROOT, run_script

import asyncslice
from asyncslice.cli.synthetic import write_cohort

PAGES = [ROOT / "README.md", ROOT / "bench" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """A block that cannot run by itself is marked `python title="sketch"`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    asyncslice.convert(write_cohort(folder / "scans"), folder / "scans.zarr", workers=0)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_examples_run(page, demo, tmp_path):
    pytest.importorskip("torch")
    shutil.copytree(demo, tmp_path, dirs_exist_ok=True)
    quiet = "import warnings\nwarnings.filterwarnings('ignore', module='torch|monai|lightning')\n"
    run_script(tmp_path, quiet + "\n".join(examples(page)), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
            assert anchor in slugs, (path, anchor)


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [public for public in asyncslice.__all__ if public not in reference] == []
