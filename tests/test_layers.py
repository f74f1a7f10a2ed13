"""Imports point one way."""

import ast

from support import ROOT

BASE = {"errors", "checks", "forks", "grid", "memory", "people", "spelling", "statistics"}
BASE |= {"tensors", "units"}
SCANS = {"formats", "discovery", "alignment"}
READING = {"read", "augment", "drawing", "store", "sources"}
MAY_IMPORT = {
    "order": set(),
    "formats": BASE,
    "discovery": BASE | {"formats"},
    "alignment": BASE | {"formats", "discovery", "read"},
    "read": BASE,
    "store": BASE | {"read"},
    "conversion": BASE | SCANS | {"store"},
    "augment": BASE | {"read"},
    "sources": BASE | SCANS | {"read", "store"},
    "drawing": BASE,
    "dataset": BASE | SCANS | READING | {"order"},
    "sampling": BASE | {"sources", "dataset", "order"},
    "compat": set(),
    "engine": BASE | {"compat", "sources", "dataset", "order"},
    "writer": BASE | SCANS | {"read", "store", "sources", "dataset", "order"},
    "loader": BASE | {"store", "sources", "dataset", "order", "sampling", "engine", "compat"},
    "nnunet": {"errors", "augment", "conversion"},
    "cli": BASE | SCANS | READING | {"conversion", "dataset", "loader", "nnunet"},
}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (module.split(".")[1] for module in modules if module.startswith("asyncslice."))


def test_each_subpackage_imports_only_those_below_it():
    package = ROOT / "asyncslice"
    assert {path.parent.name for path in package.glob("*/__init__.py")} == MAY_IMPORT.keys()
    wrong = [
        (str(path.relative_to(package)), part)
        for name, allowed in MAY_IMPORT.items()
        for path in (package / name).rglob("*.py")
        for part in imported_parts(path)
        if part not in allowed | {name, "convert"} and part.islower()
    ]
    assert wrong == []
