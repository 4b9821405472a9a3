"""The rules of docs/architecture.md, read off the source."""

import ast
import re
import subprocess
import sys

import pytest

import cifar10_estimator as ce
from tests.helpers import ROOT

PACKAGE = ROOT / "cifar10_estimator"
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
TREES = {name: ast.parse(source) for name, source in SOURCES.items()}


def layers():
    """By folder or module, its row in the architecture page's table."""
    section = (ROOT / "docs/architecture.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
    rows = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")][1:]
    return {name: row for row, cell in enumerate(rows) for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)}


def imported_parts(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield (prefix + alias.name).split(".")


def part_of(name):
    return name.split("/")[0].removesuffix(".py")


def test_imports_point_down_the_table():
    rows, edges = layers(), set()
    for name, tree in TREES.items():
        if not part_of(name).startswith("__"):
            edges |= {(part_of(name), parts[1]) for parts in imported_parts(tree) if parts[0] == "cifar10_estimator"}
    assert ("training", "optim") in edges
    assert [(a, b) for a, b in sorted(edges) if a != b and rows[a] >= rows[b]] == []


def test_only_compat_imports_tensorflow():
    importers = {
        name for name, tree in TREES.items() if any(parts[0].startswith("tensorflow") for parts in imported_parts(tree))
    }
    assert {part_of(name) for name in importers} == {"compat"}


def test_no_module_reads_anothers_private_attribute():
    named_tuple_methods, found = {"_replace", "_asdict", "_fields"}, []
    for name, tree in TREES.items():
        for node in ast.walk(tree) if part_of(name) != "compat" else ():
            is_private = isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr)
            if is_private and ast.unparse(node.value) not in ("self", "os") and node.attr not in named_tuple_methods:
                found.append(f"{name}: {ast.unparse(node)}")
        found += [f"{name}: {parts}" for parts in imported_parts(tree) if re.match(r"_[^_]", parts[-1])]
    assert found == []


def test_pruning_is_named_only_where_it_is_registered_configured_and_exported():
    naming = {name for name, source in SOURCES.items() if re.search("prun", source, re.IGNORECASE)}
    assert {name for name in naming if part_of(name) not in ("pruning", "config", "exports")} == {
        "jobs/extensions.py",
        "cli/training_flags.py",
        "tools/comparison.py",
        "cli/__init__.py",  # where it says what `export` does
    }


def naming(pattern):
    return sorted(name for name, source in SOURCES.items() if re.search(pattern, source))


def test_only_the_migrations_know_of_earlier_releases():
    assert naming(r"(first|second|third|earlier|older)[ _]release") == ["jobs/index_migration.py", "migrations.py"]


def test_nothing_below_auto_asks_whether_it_is_the_recipe():
    askers = {part_of(name) for name in naming(r"\.pinned\b|\.recipe\b.*auto")}
    assert askers == {"auto", "config"}


def test_only_readers_and_tasks_ask_for_the_kind_of_label():
    askers = {part_of(name) for name in naming(r"\b(is|==|!=|in) (not )?\(?(CLASSES|TAGS|NUMBERS|TaskKind\.)")}
    assert "data" in askers and askers <= {"data", "tasks", "jobs"}


def test_one_place_resolves_a_job_directory_and_one_puts_a_step_together():
    assert naming(r"(Path|Store|Mirror|expanduser)\((\w+\.)*job_dir\b") == []
    assert naming(r"\bStepFunctions\(") == ["training/step/assembly.py"]
    assert naming(r"\bTowerStep\(") == ["training/step/functions.py"]


def test_one_helper_takes_locks_and_one_handler_writes_messages():
    assert [name for name, source in SOURCES.items() if "flock" in source] == ["files.py"]
    assert [name for name, source in SOURCES.items() if "stderr.write" in source] == ["console.py"]


def test_add_n_is_left_to_sums_of_whole_numbers():
    users = {name for name, source in SOURCES.items() if "add_n(" in source}
    assert users <= {"pruning/masks.py", "data/on_device/policies.py", "data/batching/augment.py"}


@pytest.mark.parametrize("name", ce.__all__)
def test_a_public_name_has_a_docstring(name):
    value = getattr(ce, name)
    assert value.__doc__ and not value.__doc__.startswith(f"{name}(")


def test_a_type_checker_finds_a_users_mistakes(tmp_path):
    pytest.importorskip("mypy")
    program = "import cifar10_estimator as ce\nce.train('job')\nce.make_config().learning_rat\nce.trian\n"
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}", tmp_path / "program.py"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r":(\d): error", said) == ["2", "3", "4"], said
