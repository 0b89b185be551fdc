"""Every public Python name of the first release still works."""

import ast
import importlib
import inspect
import os
import pkgutil
import subprocess
import sys
import warnings
from enum import Enum
from unittest.mock import patch

import pytest

import poold
from poold.compat.table import MOVED
from tests.support.pool import ROOT


def defined_in(body):
    for node in body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        for name in (getattr(node, "name", None), *(getattr(target, "id", None) for target in targets)):
            if name and not name.startswith("_") and name not in ("log", "T"):
                yield name, node


def released_modules(released):
    for path in sorted((released / "poold").rglob("*.py")):
        if path.stem != "__main__":
            name = ".".join(path.relative_to(released).with_suffix("").parts).removesuffix(".__init__")
            yield name, ast.parse(path.read_text())


def check_parameters(node, function):
    old = [each.arg for each in (*node.args.posonlyargs, *node.args.args) if each.arg not in ("self", "cls")]
    new = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    assert new[: len(old)] == old and {each.arg for each in node.args.kwonlyargs} <= set(new), function


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_function_class_method_and_constant_is_still_there(released):
    checked = 0
    for module_name, tree in released_modules(released):
        for name, node in defined_in(tree.body):
            found = getattr(importlib.import_module(module_name), name)
            members = defined_in(node.body) if isinstance(node, ast.ClassDef) else ()
            pairs = [(each, getattr(found, member)) for member, each in members if not isinstance(each, ast.AnnAssign)]
            for each, thing in [(node, found), *pairs]:
                checked += 1
                if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) and inspect.isfunction(thing):
                    check_parameters(each, thing)
    assert checked > 1500


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_no_enum_that_daemons_exchange_or_store_has_a_new_value(released):
    """The first release rejects a whole message, or its store, for one such value."""
    stored = ("poold.worker.lifecycle", "poold.engines.base")
    checked = set()
    for module_name, tree in released_modules(released):
        for name, node in defined_in(tree.body) if module_name.startswith(("poold.domain", *stored)) else ():
            found = getattr(importlib.import_module(module_name), name)
            is_enum = inspect.isclass(found) and issubclass(found, Enum) and issubclass(found, str | int)
            # An event's kind is plain text in every release.
            if is_enum and name != "EventKind":
                checked.add(name)
                members = [member for member, each in defined_in(node.body) if isinstance(each, ast.Assign)]
                # Only a router's reply to a client has this code.
                assert [each for each in found.__members__ if each != "INSUFFICIENT_QUOTA"] == members
    assert {"Status", "Level", "Code", "Readiness", "Phase", "Retry"} <= checked


def test_an_old_name_is_the_same_object_and_warns_its_user():
    from poold.store.sqlite import store
    from poold.util.tasks import Tasks
    from poold.util.warn_once import WarnOnce

    with pytest.warns(DeprecationWarning, match="It is now poold.util.warn_once.WarnOnce") as caught:
        from poold.domain.tasks import Complaint
    assert Complaint is WarnOnce
    assert {each.filename for each in caught} == {__file__}
    with pytest.warns(DeprecationWarning, match="run_shielded"):
        assert Tasks.to_the_end is Tasks.run_shielded
    with warnings.catch_warnings(action="ignore"), patch("poold.store.sqlite.DEADLINE_S", 1):
        assert store.DEADLINE_S == 1
    assert store.DEADLINE_S == 30
    with pytest.raises(ImportError):
        importlib.import_module("poold.domain.never_existed")


def test_no_file_is_left_at_an_old_path_and_poold_itself_uses_no_old_name():
    assert [old for old in MOVED if (ROOT / "poold" / f"{old.replace('.', '/')}.py").exists()] == []
    modules = [each.name for each in pkgutil.walk_packages(poold.__path__, "poold.") if "._" not in each.name]
    code = f"import {', '.join(modules)}"
    subprocess.run([sys.executable, "-W", "error::DeprecationWarning", "-c", code], check=True)


def test_the_first_releases_own_tests_of_the_split_classes_pass(released):
    """They use the old names, their own driver, and slots without leases."""
    source = released.parent / "source"
    source.mkdir()
    unpack = ["tar", "-xf", "../poold.tar", "--strip-components=1", "poold/tests", "poold/pyproject.toml"]
    subprocess.run(unpack, cwd=source, check=True)
    tests = ["tests/worker/test_slots.py", "tests/worker/test_scheduling.py", "tests/domain", "tests/net"]
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    wrong_results = (
        # A request was sent again although the engine had read it.
        "one_closed_just_then_is_replaced",
        # Offloaded weights turned sizing off, and a model took four whole contexts.
        "weights_are_counted_as_they_will_be_loaded",
        "only_what_four_full_requests_need",
        "cache_shrinks_towards_one_request",
        # All transitions on a GPU took turns, and a model idled while its one long request held the GPU.
        "ladder_is_walked_at_its_times",
        "sleepers_that_no_longer_fit_are_unloaded",
        "makes_room_for_what_the_engine_took",
        "keeps_its_gpu_for_min_awake_s_then_drains",
    )
    command = [sys.executable, "-m", "pytest", "-q", "-k", f"not ({' or '.join(wrong_results)})", *tests]
    ran = subprocess.run(command, cwd=source, env=environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert ran.returncode == 0 and "DeprecationWarning" in ran.stdout, ran.stdout
