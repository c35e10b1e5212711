"""The CUDA back end, as far as it can be tested without a GPU."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opkiln
from opkiln_runtime.backends.cuda.ptx import for_cuda
from tests.targets.c.building import needs_c

PTX = """
.version 8.0
.target sm_80, texmode_independent
.address_size 64
.entry count_gpu(
    .param .align 8 .b8 count_gpu_param_0[16],
    .param .u64 .ptr .global .align 4 count_gpu_param_1
)
%s
{
    .reg .b32 %%r<4>;
    .reg .b64 %%rd<2>;
    ld.param.u64 %%rd1, [count_gpu_param_1];
    mov.b32 %%r1, %%envreg0;
    mov.b32 %%r2, %%envreg6;
    add.s32 %%r3, %%r1, %%r2;
    st.global.u32 [%%rd1], %%r3;
    ret;
}
\0"""


@pytest.mark.parametrize(("directive", "is_limited"), [("", True), (".reqntid 128, 1, 1", False)])
def test_ptx_reads_cudas_own_registers(directive, is_limited, tmp_path):
    text, entry = for_cuda((PTX % directive).encode(), "count_gpu")
    assert entry == "count_gpu"
    assert b"%r1, 0;" in text
    assert b"%r2, %nctaid.x;" in text
    assert (b".maxnreg 64" in text) == is_limited
    if shutil.which("ptxas"):
        (tmp_path / "count.ptx").write_bytes(text.rstrip(b"\0"))
        subprocess.run(["ptxas", "-arch=sm_80", "count.ptx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("binary", "message"), [((PTX % "").replace("envreg6", "envreg3"), "reads %envreg3"), ("\x7fELF", "is not the PTX")]
)
def test_any_other_binary_is_refused(binary, message):
    with pytest.raises(opkiln.DeviceError, match=message):
        for_cuda(binary.encode(), "count_gpu")


@needs_c
def test_the_back_end_on_a_stand_in_for_its_driver(monkeypatch):
    monkeypatch.setenv("OPKILN_DEVICE", "cpu")
    cases = Path(__file__).with_name("cuda_cases.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
