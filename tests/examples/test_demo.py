import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

DEMO = Path(__file__).parents[2] / "examples/demo/demo.py"


def demo(folder, *words):
    return subprocess.run([sys.executable, DEMO, *words], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("words", [[], ["grey and odd.png"]])
def test_it_matches_numpy_and_draws_a_picture(tmp_path, words):
    Image.fromarray(np.arange(37 * 51).reshape(37, 51).astype(np.uint8)).save(tmp_path / "grey and odd.png")
    done = demo(tmp_path, *words)
    assert (done.returncode, done.stderr) == (0, "")
    for text in ("device: ", " schedule", " ms", "matches NumPy"):
        assert text in done.stdout
    with Image.open(tmp_path / "build/demo.png") as picture:
        assert np.asarray(picture).std() > 10


def test_a_file_that_is_no_image_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    done = demo(tmp_path, "notes.txt")
    assert done.returncode == 1
    assert done.stderr.startswith("error: notes.txt")
