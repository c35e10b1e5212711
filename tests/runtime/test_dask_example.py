from pathlib import Path

import pytest

from tests.runtime.specs import start_python

EXAMPLE = Path(__file__).parents[2] / "examples" / "dask_chunks.py"


def test_chunks_on_two_workers_equal_one_piece():
    pytest.importorskip("distributed")
    process = start_python(f"import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')")
    printed, log = process.communicate()
    assert process.returncode == 0, log
    assert printed.splitlines() == [
        "softmax: 4 chunks on 2 workers equal the one-piece result",
        "max_pool2d: 4 chunks on 2 workers equal the one-piece result",
    ]
