import numpy as np

from examples import resnet18


def random_weights(random):
    weights = {"fc.weight": random.normal(0, 0.05, (1000, 512)), "fc.bias": random.normal(0, 1, 1000)}

    def add(name, norm, filters, channels, side):
        weights[f"{name}.weight"] = random.normal(0, (channels * side**2) ** -0.5, (filters, channels, side, side))
        weights.update({f"{norm}.{part}": random.uniform(0.5, 1.5, filters) for part in ("weight", "running_var")})
        weights.update({f"{norm}.{part}": random.normal(0, 0.2, filters) for part in ("bias", "running_mean")})

    add("conv1", "bn1", 64, 3, 7)
    width = 64
    for name, stride in resnet18.residual_blocks():
        add(f"{name}.conv1", f"{name}.bn1", width * stride, width, 3)
        add(f"{name}.conv2", f"{name}.bn2", width * stride, width * stride, 3)
        if stride > 1:
            add(f"{name}.downsample.0", f"{name}.downsample.1", width * stride, width, 1)
        width *= stride
    return {name: values.astype(np.float32) for name, values in weights.items()}


def test_it_agrees_with_torch_and_prints_the_top_five(capsys):
    random = np.random.default_rng(0)
    weights, photo = random_weights(random), random.integers(0, 256, (300, 451, 3), np.uint8)
    assert resnet18.classify(photo, weights, {str(number): f"class {number}" for number in range(1000)})
    lines = capsys.readouterr().out.splitlines()
    expected = np.argsort(-resnet18.logits_in_torch(weights, photo))[:5]
    assert [int(line.split()[-1]) for line in lines[1:6]] == expected.tolist()
    assert lines[6].endswith("ms per image")
    assert "logits differ" in lines[7]


def test_a_file_that_is_no_image_is_named_before_any_download(tmp_path, monkeypatch, capsys):
    (tmp_path / "notes.txt").write_text("notes")
    monkeypatch.setattr("sys.argv", ["resnet18.py", str(tmp_path / "notes.txt")])
    monkeypatch.delattr(resnet18, "hf_hub_download")
    assert resnet18.main() == 1
    assert "notes.txt" in capsys.readouterr().err
