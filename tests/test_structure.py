"""The rules of docs/developing/architecture.md that import-linter cannot check."""

import ast
import re
from collections import Counter

import attrs

from poold.engines.llamacpp.flags import RESERVED as LLAMACPP_FLAGS
from poold.engines.registry import ENGINES
from poold.engines.vllm.flags import RESERVED as VLLM_FLAGS
from poold.worker.instance.record import InstanceRecord
from tests.support.pool import ROOT

SOURCE = {path.relative_to(ROOT / "poold"): ast.parse(path.read_text()) for path in (ROOT / "poold").rglob("*.py")}


def nodes_outside(*folders):
    return [(path, node) for path, tree in SOURCE.items() if path.parts[0] not in folders for node in ast.walk(tree)]


def test_no_folder_holds_more_than_15_entries():
    for top in ("poold", "tests", "benchmarks"):
        files = Counter(path.parent for path in (ROOT / top).rglob("*.py"))
        assert {folder: count for folder, count in files.items() if count > 15} == {}


def test_every_package_says_what_belongs_in_it():
    assert [path for path, tree in SOURCE.items() if path.name == "__init__.py" and not ast.get_docstring(tree)] == []


def test_a_public_class_name_has_one_meaning():
    names = Counter(node.name for _, node in nodes_outside() if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_only_engines_know_their_names_and_flags():
    # The command line has options of its own, and the config has a table for each engine.
    flags, names = nodes_outside("engines", "cli"), nodes_outside("engines", "config")
    long_flags = [flag for flag in (*VLLM_FLAGS, *LLAMACPP_FLAGS) if flag.startswith("--")]
    assert [path for path, node in flags if getattr(node, "value", None) in long_flags] == []
    # "command" is also a field's name, and an import writes specs as a user would.
    named = [path for path, node in names if getattr(node, "value", None) in tuple(ENGINES.keys() - {"command"})]
    assert [path for path in named if "llama_swap" not in path.parts] == []


def test_only_an_instance_changes_its_record():
    fields = "|".join(attrs.fields_dict(InstanceRecord))
    changes = re.compile(rf"record\.({fields})$")
    writers = {
        str(path)
        for path, node in nodes_outside()
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and changes.search(ast.unparse(node))
    }
    assert {each for each in writers if not each.startswith("simulation/")} == {
        f"worker/instance/{name}.py" for name in ("instance", "runner", "failures")
    }
