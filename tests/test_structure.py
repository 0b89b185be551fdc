"""The rules of docs/developing/architecture.md that import-linter cannot check."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

import attrs
import grimp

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


def test_no_imports_run_in_a_circle():
    # This graph has the imports inside functions and under TYPE_CHECKING too.
    graph = grimp.build_graph("poold", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "poold.telemetry.traces" in imports["poold.daemon.monitoring"]
    TopologicalSorter(imports).prepare()


def test_no_module_of_poold_is_imported_by_a_string():
    by_string = {"import_module", "__import__", "resolve_name", "run_module", "module_from_spec"}
    users = {
        str(path)
        for path, node in nodes_outside()
        if by_string & {getattr(node, "id", None), getattr(node, "attr", None), getattr(node, "name", None)}
    }
    # These run in an engine's own Python, and load that engine.
    assert users == {"engines/vllm/preload.py", "launchers/fork_server.py"}


def test_only_engines_know_their_names_and_flags():
    # The command line has options of its own.
    flags, names = nodes_outside("engines", "cli"), nodes_outside("engines")
    long_flags = [flag for flag in (*VLLM_FLAGS, *LLAMACPP_FLAGS) if flag.startswith("--")]
    assert [path for path, node in flags if getattr(node, "value", None) in long_flags] == []
    # "command" is also a field's name, and an import writes specs as a user would.
    named = [path for path, node in names if getattr(node, "value", None) in tuple(ENGINES.keys() - {"command"})]
    assert [path for path in named if "importers" not in path.parts] == []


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
