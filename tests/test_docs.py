"""The docs' examples run, their links lead somewhere, and the references match the code."""

import inspect
import re
import shutil

import pytest
from support import ROOT, run_script

import asyncslice
from asyncslice.cli import main
from asyncslice.cli.synthetic import write_cohort

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "bench" / "README.md"]
PAGES += sorted(DOCS.glob("*.md"))


def read(page):
    return (DOCS / page).read_text("utf-8")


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


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w-]+\.md)\)", read("../README.md").partition("## Manual")[2])
    assert {*listed} == {page.name for page in DOCS.glob("*.md")}


CLASSES = asyncslice.SliceDataset, asyncslice.AsyncSliceLoader, asyncslice.VolumeWriter


def public_members(owner):
    return {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}


def public_functions():
    """Return the name and object of all that a user calls, but errors and the steps' base class."""
    found = [item for owner in CLASSES for item in public_members(owner).items()]
    for module in asyncslice, asyncslice.augment:
        found += [(name, getattr(module, name)) for name in module.__all__ if name != "Step"]
    return [
        (name, value)
        for name, value in found
        if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception))
    ]


def documented_signatures():
    """Return the text between each name's parentheses, in signature blocks and inline code."""
    page = read("api.md")
    blocks = "".join(re.findall(r'title="signatures"\n(.*?)```', page, re.DOTALL))
    calls = re.findall(r"^(?:SliceDataset\.)?(\w+)\((.*?)\)$", blocks, re.MULTILINE | re.DOTALL)
    return calls + re.findall(r"`(\w+)\(([^`]*)\)`", page)


def parameters(function):
    """Return each parameter's name, kind and default. The order of keyword-only ones is free."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    found.sort(key=lambda p: (p.kind, p.name if p.kind is p.KEYWORD_ONLY else ""))
    return [(p.name, p.kind, p.default, isinstance(p.default, bool)) for p in found]


def test_the_reference_names_everything_public_and_nothing_else():
    names = {*asyncslice.__all__, *(name for owner in CLASSES for name in public_members(owner))}
    assert names - {*re.findall(r"(?:^|[`.])(\w+)", read("api.md"), re.MULTILINE)} == set()
    documented = {name for name, _ in documented_signatures()} - {"help"}
    assert documented == {name for name, _ in public_functions()}


@pytest.mark.parametrize(
    ("name", "function"), public_functions(), ids=[name for name, _ in public_functions()]
)
def test_the_reference_has_the_real_arguments_and_defaults(name, function):
    shown = [text for documented, text in documented_signatures() if documented == name]
    assert shown
    for text in shown:
        assert parameters(eval(f"lambda {' '.join(text.split())}: None")) == parameters(function)


FLAG = "--[a-z]+(?:-[a-z]+)*"


def help_text(capsys, *command):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    return capsys.readouterr().out


def command_sections():
    return dict(re.findall(r"^## (\w+)(.*?)(?=^## |\Z)", read("cli.md"), re.MULTILINE | re.DOTALL))


def test_the_command_line_reference_has_every_command(capsys):
    commands = help_text(capsys).partition("Commands:")[2]
    assert {*command_sections()} == {*re.findall(r"^  (\w+)", commands, re.MULTILINE)}


@pytest.mark.parametrize("command", command_sections())
def test_the_command_line_reference_has_the_real_flags_and_defaults(command, capsys):
    options = help_text(capsys, command).partition("Options:")[2].partition("Commands:")[0]
    entries = re.findall(rf"^  (?:-\w, )?({FLAG})(.*(?:\n   .*)*)", options, re.MULTILINE)
    section = command_sections()[command]
    # Each flag needs a row of its own where the command has a table of them.
    described = "".join(re.findall(r"^\| (`--.*?) \|", section, re.MULTILINE)) or section
    real = {flag for flag, _ in entries} - {"--help", "--version"}
    assert {*re.findall(FLAG, described)} == {*re.findall(FLAG, section)} == real

    defaults = {
        flag: default[1]
        for flag, text in entries
        if (default := re.search(r"\[default:\s+([^];]+)", text))
    }
    if command == "convert":  # Its help gives this one in words.
        defaults["--plane"] = inspect.signature(asyncslice.convert).parameters["plane"].default
    shown = re.findall(rf"^\| `({FLAG}).*`([^`]+)` \(default\)", section, re.MULTILINE)
    assert dict(shown) == defaults
