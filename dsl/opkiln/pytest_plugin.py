"""The pytest plugin: one test for each op of the specs that the command line or `opkiln_specs` names.

Every pytest run on the machine loads this module, so it imports nothing of opkiln until it meets such a spec.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

import pytest

# Other tools have `.op` files too.
_DEFINITION = re.compile(rb"^[ \t]*(?:op|fn)[ \t]+\w+[ \t]*[(<=]", re.MULTILINE)
_PACKAGES = ("opkiln", "opkiln_ops", "opkiln_probe", "opkiln_runtime")
_PROFILE_HELP = "how hard to check each op: quick, default or soak"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest rewrites the `assert`s in all packages that come with a plugin, which triples the time to import them.
    # It has no public way to say no.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).difference_update(_PACKAGES)
    parser.addini("opkiln_specs", "the .op files, and folders of them, whose ops are tests", type="paths")
    parser.addini("opkiln_profile", _PROFILE_HELP, default="default")
    group = parser.getgroup("opkiln")
    group.addoption("--opkiln-profile", metavar="NAME", help=_PROFILE_HELP)
    group.addoption("--opkiln-seed", type=int, default=0, metavar="N", help="the same seed gives the same cases")


def pytest_configure(config: pytest.Config) -> None:
    """As `testpaths` does, the setting adds to a run from the root folder that names no paths."""
    if config.args_source is not config.ArgsSource.ARGS and config.invocation_params.dir == config.rootpath:
        walked = [(config.rootpath / each).resolve() for each in config.args]
        config.args += [str(each) for each in _configured(config) if not any(map(each.is_relative_to, walked))]


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() != ".op" or not _is_asked_for(file_path, parent.session):
        return None
    from opkiln.testing.pytest_items import SpecFile

    return SpecFile.from_parent(parent, path=file_path)


def _configured(config: pytest.Config) -> list[Path]:
    return [each.resolve() for each in config.getini("opkiln_specs")]


def _is_asked_for(path: Path, session: pytest.Session) -> bool:
    config = session.config
    if session.isinitpath(path):
        return True
    # Editors leave hidden files, and a generated package has copies of its specs and of the library's.
    if path.name.startswith(".") or (path.parent.name == "specs" and (path.parents[1] / "manifest.json").exists()):
        return False
    if any(map(path.resolve().is_relative_to, _configured(config))):
        return True
    named = [each for each in path.parents if config.args_source is config.ArgsSource.ARGS and session.isinitpath(each)]
    # Below a folder of Python tests, specs are those tests' data.
    is_named = any(each == path.parent or not _has_python_tests(each, *config.getini("python_files")) for each in named)
    return is_named and bool(_DEFINITION.search(path.read_bytes()))


@cache
def _has_python_tests(folder: Path, *patterns: str) -> bool:
    return any(path.match(pattern) for path in folder.rglob("*.py") for pattern in patterns)
