"""What needs a process of its own: the disk cache, `fork`, Ctrl-C and the system's memory limit."""

import shutil
import signal
import sys

import pytest

import opkiln
from opkiln_runtime.backends.opencl import drivers
from opkiln_runtime.system import storage
from tests.runtime.specs import output_of, run_python, start_python

CALL = """
    import numpy as np, opkiln
    x = np.arange(5, dtype=np.float32)
    print(opkiln.ops.add(x, x).sum(), "compiled", opkiln.device()._backend.programs.compiled)
"""
COLD, WARM = "20.0 compiled 1", "20.0 compiled 0"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process facilities")


@pytest.fixture(scope="module")
def filled_cache(tmp_path_factory):
    """A cache that eight processes filled at once."""
    folder = tmp_path_factory.mktemp("cache")
    if drivers.is_pocl(opkiln.device().queue.device):
        pytest.skip("PoCL caches its programs itself")
    # With the probe's verdict at hand, all eight get to the program at about the same time.
    shutil.copytree(storage.folder() / "devices", folder / "devices")
    processes = [start_python(CALL, OPKILN_CACHE_DIR=folder) for _ in range(8)]
    outputs = {output_of(process) for process in processes}
    assert COLD in outputs <= {COLD, WARM}
    return folder


@pytest.fixture
def cache(filled_cache, tmp_path):
    return shutil.copytree(filled_cache, tmp_path / "cache")


def test_a_warm_cache_spares_the_compile(cache):
    assert len(list((cache / "programs").iterdir())) == 1
    assert run_python(CALL, OPKILN_CACHE_DIR=cache) == WARM


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data.replace(b"cache 1", b"cache 0", 1)],
    ids=["truncated", "stale"],
)
def test_a_damaged_program_is_built_and_stored_again(cache, damage):
    (program,) = (cache / "programs").iterdir()
    damaged = damage(program.read_bytes())
    program.write_bytes(damaged)
    assert run_python(CALL, OPKILN_CACHE_DIR=cache) == COLD
    assert program.read_bytes() != damaged


def test_caches_that_cannot_be_written_only_cost_time(tmp_path):
    # No folder can be made under a file, not even by root.
    (tmp_path / "file").touch()
    nowhere = tmp_path / "file" / "cache"
    assert run_python(CALL, OPKILN_CACHE_DIR=nowhere, XDG_CACHE_HOME=nowhere, POCL_CACHE_DIR=nowhere) == COLD


@linux_only
def test_a_fork_works_before_the_first_use_and_is_refused_after_it():
    script = """
        import os, sys, warnings, numpy as np, opkiln
        warnings.simplefilter("ignore", DeprecationWarning)
        x, add = np.arange(5, dtype=np.float32), opkiln.ops.add

        def in_child(*calls):
            if not os.fork():
                for call in calls:
                    try:
                        print(call())
                    except opkiln.DeviceError as error:
                        print("refused" if "spawn" in str(error) else error)
                sys.exit()
            assert os.wait()[1] == 0

        in_child(lambda: add(x, x).sum())
        t = opkiln.device().tensor(x)
        add(x, x), add(t, t)
        in_child(lambda: add(x, x), lambda: add(t, t), t.numpy, t.device.wait, opkiln.device)
        print(add(t, t).numpy().sum())
    """
    assert run_python(script).split() == ["20.0", *["refused"] * 5, "20.0"]


@linux_only
def test_a_child_that_is_forked_while_kernels_run_exits_with_its_status():
    script = """
        import os, signal, sys, warnings, numpy as np, opkiln
        warnings.simplefilter("ignore", DeprecationWarning)
        t = opkiln.device().tensor(np.zeros(1 << 22, np.float32))
        for _ in range(100):
            opkiln.ops.add(t, 1.0, out=t)
        if not os.fork():
            signal.alarm(10)
            print("child")
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), t.numpy()[0])
    """
    assert run_python(script).split() == ["child", "7", "100.0"]


@linux_only
def test_a_forked_child_never_releases_its_parents_memory():
    script = """
        import gc, os, warnings, weakref, numpy as np, opkiln
        warnings.simplefilter("ignore", DeprecationWarning)
        tensor = opkiln.device().tensor(np.ones(5))
        memory, child = weakref.ref(tensor._memory), os.fork()
        if child:
            os.wait()
        del tensor
        gc.collect()
        print("freed" if memory() is None else "kept")
    """
    assert run_python(script).split() == ["kept", "freed"]


@linux_only
def test_ctrl_c_interrupts_and_later_calls_are_right():
    script = """
        import signal, numpy as np, opkiln
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x, add = np.ones(1 << 18, np.float32), opkiln.ops.add
        t = opkiln.device().tensor(x)
        add(x, x), add(t, t).numpy()
        for _ in range(5):
            try:
                print("busy", flush=True)
                while True:
                    add(x.copy(), x), add(t, t)
            except KeyboardInterrupt:
                assert (add(x, x) == 2).all() and (add(t, t).numpy() == 2).all()
        print("done")
    """
    process = start_python(script)
    try:
        for _ in range(5):
            assert process.stdout.readline() == "busy\n"
            process.send_signal(signal.SIGINT)
        assert output_of(process) == "done"
    finally:
        process.kill()


@linux_only
def test_memory_that_the_system_refuses_is_a_device_error():
    script = """
        import resource, numpy as np, opkiln
        dev, x = opkiln.device("cpu"), np.ones(5, np.float32)
        opkiln.ops.add(dev.tensor(x), x).numpy()
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (256 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
        held = []
        try:
            while len(held) < 20:
                held.append(dev.empty(64 << 20, "u8"))
        except opkiln.DeviceError as error:
            print("out of memory" in str(error))
        held.clear()
        print(opkiln.ops.add(dev.tensor(x), x).numpy().sum())
    """
    assert run_python(script).split() == ["True", "10.0"]
