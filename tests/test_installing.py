"""opkiln as a user gets it: installed in a new environment, far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent
# Where each folder's files belong in a wheel.
FOLDERS = {
    "dsl/opkiln": "opkiln",
    "dsl/ops": "opkiln/specs",
    "templates": "opkiln/templates",
    "generated/opkiln_ops": "opkiln_ops",
    "generated/opkiln_probe": "opkiln_probe",
    "runtime/opkiln_runtime": "opkiln_runtime",
}
OFFLINE = ["-q", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
SPEC = """import elementwise

# Twice the sum.
op twice(a: f32[N], b: f32[N]) -> (y: f32[N]) {
    y = 2 * add(a, b)
}
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(folder):
    """Borrows this environment's dependencies. A folder named in a .pth brings no editable install with it."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    # A driver that was installed as a wheel is found by its place under the prefix.
    for driver in Path(sys.prefix, "lib").glob("libintelocl.so"):
        (folder / "etc/OpenCL/vendors").mkdir(parents=True)
        (folder / "etc/OpenCL/vendors/intel.icd").write_text(f"{driver}\n")
    return folder / "bin"


def install(binaries, requirement):
    run(
        binaries / "python",
        "-m",
        "pip",
        "install",
        *OFFLINE,
        "--no-compile",
        "--ignore-installed",
        requirement,
        cwd=binaries,
    )
    return binaries


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, so that a build leaves nothing in it."""
    folder = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", ROOT / ".gitignore", *ROOT.glob("README.md")]:
        shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", folder, source, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(new_environment(tmp_path_factory.mktemp("environment")), wheel)


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-q", "-m", "Snapshot"]):
        run("git", *command, cwd=source)
    return install(new_environment(tmp_path_factory.mktemp("environment")), f"git+{source.as_uri()}")


@pytest.fixture(scope="module")
def project(from_wheel, tmp_path_factory):
    """A user's folder with a generated package."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "mine.op").write_text(SPEC)
    run(from_wheel / "opkiln", "gen", "mine.op", ROOT / "examples/user.op", "-o", "my_ops", cwd=folder)
    return folder


def test_the_wheel_holds_every_source_file_and_nothing_else(source, wheel):
    expected = {
        f"{place}/{path.relative_to(source / name).as_posix()}"
        for name, place in FOLDERS.items()
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert {"opkiln/py.typed", "opkiln_ops/py.typed", "opkiln_runtime/py.typed"} <= expected


def test_an_install_from_git_is_the_wheels(from_git, wheel):
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(from_git.parent)}))
    with zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if not name.endswith("/RECORD")):
            assert (packages / name).read_bytes() == archive.read(name), name
    assert "explain" in run(from_git / "opkiln", "--help", cwd=from_git)


def test_gen_check_and_run_work_on_a_users_spec(from_wheel, tmp_path):
    script = (
        "import opkiln, opkiln_runtime; from opkiln.ops import relu;"
        "assert relu.reference([-1.0, 2.0]).tolist() == [0, 2];"
        "print(opkiln.__file__, opkiln.ops.__file__, opkiln_runtime.__file__, sep='\\n')"
    )
    homes = run(from_wheel / "python", "-c", script, cwd=tmp_path).splitlines()
    assert [Path(home).is_relative_to(from_wheel.parent) for home in homes] == [True] * 3

    (tmp_path / "mine.op").write_text(SPEC)
    run(from_wheel / "opkiln", "gen", "mine.op", "-o", "my_ops", cwd=tmp_path)
    assert list(json.loads((tmp_path / "my_ops/manifest.json").read_text())["ops"]) == ["twice"]
    assert "twice: ok" in run(from_wheel / "opkiln", "check", "mine.op", "--profile", "quick", cwd=tmp_path)
    run(from_wheel / "opkiln", "run", "mine.op", "twice", "a=[1.0,2.0]", "b=[3.0,4.0]", "-o", "y.npz", cwd=tmp_path)
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [8, 12]


def test_a_generated_package_needs_only_the_runtime_pyopencl_and_numpy(from_wheel, project):
    script = """
import sys
ALLOWED = {"my_ops", "opkiln_runtime", "opkiln_probe", "numpy", "pyopencl"}
# pyopencl's own dependencies.
ALLOWED |= {"pytools", "platformdirs", "siphash24", "typing_extensions"}

class Bare:
    def find_spec(name, path=None, target=None):
        top = name.partition(".")[0]
        if top not in ALLOWED and top not in sys.stdlib_module_names and not top.startswith("_sysconfigdata"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Bare)
import numpy as np, my_ops
print(my_ops.twice(np.float32([1, 2]), np.float32([3, 4])).tolist())
"""
    assert run(from_wheel / "python", "-c", script, cwd=project) == "[8.0, 12.0]\n"


def test_a_generated_package_passes_mypy_strict_and_gives_its_types(from_wheel, project):
    assert (project / "my_ops/py.typed").exists()
    # Under --strict, an ignore that silences nothing is itself an error.
    (project / "use.py").write_text(
        "import my_ops\n\n"
        "my_ops.add_rms_norm([1.0], [1.0], [1.0], eps=0.5)\n"
        'my_ops.add_rms_norm([1.0], [1.0], [1.0], eps="small")  # type: ignore[arg-type]\n'
    )
    assert "Success" in run(from_wheel / "python", "-m", "mypy", "--strict", "my_ops", "use.py", cwd=project)


def test_a_package_from_a_newer_format_says_what_to_upgrade(from_wheel, project, tmp_path):
    shutil.copytree(project / "my_ops", tmp_path / "my_ops")
    manifest = tmp_path / "my_ops/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    script = "try:\n    from my_ops import twice\nexcept Exception as error:\n    print(error)"
    message = run(from_wheel / "python", "-c", script, cwd=tmp_path)
    assert "99" in message
    assert "upgrade" in message.lower()
