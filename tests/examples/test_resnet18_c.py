import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from examples.resnet18_c import compare, export
from opkiln.frontend.semantics import check_file
from opkiln_runtime.backends.opencl import drivers
from tests.examples.test_resnet18 import random_weights
from tests.targets.c.building import compile_c, needs_c, run, write_host

EXAMPLE = Path(export.__file__).parent


@needs_c
@pytest.mark.sweep
def test_the_c_program_and_onnx_runtime_follow_the_float_model(tmp_path):
    random = np.random.default_rng(0)
    weights = random_weights(random)
    photo = np.asarray(Image.fromarray(random.integers(0, 256, (9, 12, 3), np.uint8)).resize((331, 250)))
    model, names = tmp_path / "model", {str(number): f"class {number}" for number in range(1000)}
    model.write_bytes(b"".join(export.pieces(weights, names, [photo])))
    (tmp_path / "photo").write_bytes(b"P6\n# A comment.\n331 250\n255\n" + photo.tobytes())
    write_host(tmp_path, [check_file(EXAMPLE / "layers.op")])
    program = compile_c(tmp_path, EXAMPLE / "main.c", "resnet18", tmp_path / "opkiln.c", "-std=c11")
    environment = dict(os.environ)
    if libraries := drivers.libraries():
        (tmp_path / "driver.icd").write_text(libraries[0])
        environment["OCL_ICD_VENDORS"] = str(tmp_path)

    *lines, timing = run(program, model, tmp_path / "photo", env=environment).splitlines()
    network = export.run_float(weights, photo)
    logits = network.logits.numpy()
    chances = np.exp(logits) / np.exp(logits).sum()
    classes = [int(line.split()[-1]) for line in lines]
    assert (classes[0], len(set(classes)), timing.split()[1]) == (logits.argmax(), 5, "ms")
    np.testing.assert_allclose([float(line.split("%")[0]) / 100 for line in lines], chances[classes], 0.1, 1e-3)

    x = network.activations["input"].numpy()
    (theirs,) = compare.quantized_session(weights, [x]).run(None, {"x": x})
    assert np.corrcoef(theirs[0], logits)[0, 1] > 0.99

    (tmp_path / "short").write_bytes(model.read_bytes()[:5000])
    (tmp_path / "huge").write_bytes(b"P6 999999999 999999999 255 ")
    for files, message in [
        (("short", "photo"), "the model ends too early"),
        (("photo", "photo"), "that export.py wrote"),
        (("model", "model"), "binary PPM"),
        (("model", "huge"), "sides must be"),
        (("model", "absent"), "absent: No such file"),
    ]:
        ended = subprocess.run([program, *files], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (ended.returncode, message in ended.stderr) == (1, True), ended.stderr
