"""The names at the top of `opkiln`."""

import subprocess
import sys

import numpy as np
import pytest

import opkiln

SPEC = "op doubled(x: f32[N]) -> (y: f32[N]) {\n    y = 2 * x\n}\n"


def modules_after(statements):
    script = f"import sys\n{statements}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_every_public_name_exists():
    assert all(getattr(opkiln, name) is not None for name in opkiln.__all__)
    assert set(opkiln.__all__) <= set(dir(opkiln))
    assert not hasattr(opkiln, "nothing")


def test_the_errors_share_a_base():
    assert all(
        issubclass(error, opkiln.Error) for error in (opkiln.SpecError, opkiln.ArgumentError, opkiln.DeviceError)
    )


def test_the_library_loads_no_compiler_and_only_the_ops_that_are_used():
    modules = modules_after("import opkiln.ops\nfrom opkiln.ops import softmax\nopkiln.device, opkiln.SpecError")
    assert not modules & {"lark", "jinja2", "hypothesis"}
    own = {name.removeprefix("opkiln_ops.") for name in modules if name.startswith("opkiln_ops.")}
    assert own == {"_planning", "_schedules", "_softmax"}


def test_ops_is_the_generated_package():
    import opkiln_ops
    from opkiln import ops
    from opkiln.ops import softmax

    assert ops is opkiln_ops
    assert softmax is opkiln_ops.softmax


def test_load_and_compile_give_ops_as_attributes(tmp_path):
    (tmp_path / "my spec.op").write_text(SPEC)
    x = np.float32([1, 2, 3])
    for package in (opkiln.compile(SPEC), opkiln.load(str(tmp_path / "my spec.op"))):
        assert package.doubled(x).tolist() == package.doubled.reference(x).tolist() == [2, 4, 6]


def test_a_faulty_spec_is_a_spec_error():
    with pytest.raises(opkiln.SpecError, match=":2:"):
        opkiln.compile(SPEC.replace("2 * x", "2 * z"))
