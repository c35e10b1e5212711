"""Classifies a photo with ResNet-18, on opkiln's operators from `resize` to `softmax`.

Needs the `resnet` extra. The first run downloads 47 MB of weights. If torch is installed, the logits are compared.
"""

import argparse
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from skimage import data

import opkiln
from opkiln import ops

Weights = Mapping[str, NDArray[Any]]

MODEL = "timm/resnet18.a1_in1k"
# The model names no classes. This one has the same thousand.
CLASSES = "microsoft/resnet-50"
# The photo is scaled until its shorter side is RESIZED, and the network sees a square from its middle.
RESIZED, SIDE = 235, 224
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32) * 255
EPS = 1e-5
TOLERANCE = 1e-3


def framing(photo: NDArray[np.uint8]) -> tuple[tuple[int, int], tuple[slice, slice]]:
    """The size that a photo is scaled to, and the square to cut from that."""
    height, width = (round(length * RESIZED / min(photo.shape[:2])) for length in photo.shape[:2])
    top, left = (height - SIDE) // 2, (width - SIDE) // 2
    return (height, width), (slice(top, top + SIDE), slice(left, left + SIDE))


def residual_blocks() -> Iterator[tuple[str, int]]:
    """Each block's name and stride."""
    for layer in (1, 2, 3, 4):
        yield f"layer{layer}.0", 1 if layer == 1 else 2
        yield f"layer{layer}.1", 1


def convolutions(weights: Weights) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
    """Each one's filters and bias, in the order of their use, with the batch norm that follows folded in."""
    norms = {"conv1": "bn1"}
    for name, stride in residual_blocks():
        norms |= {f"{name}.conv1": f"{name}.bn1", f"{name}.conv2": f"{name}.bn2"}
        if stride > 1:
            norms[f"{name}.downsample.0"] = f"{name}.downsample.1"
    found = {}
    for name, norm in norms.items():
        gamma, beta, mean, variance = (
            weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        factor = gamma / np.sqrt(variance + EPS)
        found[name] = weights[f"{name}.weight"] * factor[:, None, None, None], beta - mean * factor
    return found


class ResNet:
    """Records every step for one photo, so that a run plans and allocates nothing."""

    def __init__(self, device: opkiln.Device, weights: Weights, photo: NDArray[np.uint8]) -> None:
        self._device = device
        # The network's input, and what each convolution and each residual block gives, in order.
        self.activations: dict[str, opkiln.Tensor] = {}
        layers = {name: tuple(map(device.tensor, parts)) for name, parts in convolutions(weights).items()}
        pixels, mean, variance, last_w, last_bias = map(
            device.tensor, (photo[None], MEAN, DEVIATION**2, weights["fc.weight"], weights["fc.bias"])
        )
        size, square = framing(photo)

        def convolve(x: opkiln.Tensor, name: str, stride: int, activation: Any = "identity") -> Any:
            pad = layers[name][0].shape[-1] // 2
            self.activations[name] = ops.conv2d(x, *layers[name], stride=stride, pad=pad, activation=activation)
            return self.activations[name]

        with device.record() as self._recording:
            x = ops.resize(ops.cast(pixels.transpose(0, 3, 1, 2), dtype="f32"), size=size)[:, :, *square]
            x = self.activations["input"] = ops.batch_norm(x, mean, variance, eps=0.0)
            x = ops.max_pool2d(convolve(x, "conv1", 2, "relu"), kernel=3, stride=2, pad=1)
            for name, stride in residual_blocks():
                y = convolve(convolve(x, f"{name}.conv1", stride, "relu"), f"{name}.conv2", 1)
                if stride > 1:
                    x = convolve(x, f"{name}.downsample.0", stride)
                x = self.activations[name] = ops.add(x, y, activation="relu")
            self.logits = ops.dense(ops.global_avg_pool2d(x)[0, :, 0, 0], last_w, last_bias)
            self.chances, self.classes = ops.top_k(ops.softmax(self.logits), k=5)

    def run(self) -> None:
        self._recording.run()
        self._device.wait()


def download() -> tuple[Weights, Mapping[str, str]]:
    """The weights, and the classes' names by their numbers."""
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return weights, json.loads(Path(hf_hub_download(CLASSES, "config.json")).read_bytes())["id2label"]


def logits_in_torch(weights: Weights, photo: NDArray[np.uint8]) -> NDArray[np.float32]:
    import torch
    from torch.nn import functional

    held = {name: torch.tensor(values) for name, values in weights.items()}

    def convolve(x: torch.Tensor, name: str, norm: str, stride: int) -> torch.Tensor:
        w = held[f"{name}.weight"]
        mean, variance, gamma, beta = (
            held[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(
            functional.conv2d(x, w, None, stride, w.shape[-1] // 2), mean, variance, gamma, beta, eps=EPS
        )

    size, square = framing(photo)
    x = (torch.tensor(photo) - torch.tensor(MEAN)) / torch.tensor(DEVIATION)
    x = functional.interpolate(x.permute(2, 0, 1)[None], size, mode="bilinear")[:, :, *square]
    x = functional.max_pool2d(convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name, stride in residual_blocks():
        y = convolve(convolve(x, f"{name}.conv1", f"{name}.bn1", stride).relu(), f"{name}.conv2", f"{name}.bn2", 1)
        x = (y + (convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride) if stride > 1 else x)).relu()
    return functional.linear(x[0].mean((1, 2)), held["fc.weight"], held["fc.bias"]).numpy()


def seconds_per_run(network: ResNet) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        network.run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def classify(photo: NDArray[np.uint8], weights: Weights, names: Mapping[str, str]) -> bool:
    """Prints the result, and says whether torch, if it is there, agrees."""
    device = opkiln.device()
    print(f"device: {device.name}", flush=True)
    network = ResNet(device, weights, photo)
    network.run()
    for chance, number in zip(network.chances.numpy(), network.classes.numpy(), strict=True):
        print(f"{chance:7.1%}  {names[str(number)]}")
    print(f"{seconds_per_run(network) * 1000:.1f} ms per image")
    if importlib.util.find_spec("torch") is None:
        return True
    difference = float(np.abs(network.logits.numpy() - logits_in_torch(weights, photo)).max())
    print(f"logits differ from torch's by {difference:.1e}, where {TOLERANCE:.0e} is allowed")
    return difference <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="an image file (default: scikit-image's cat)")
    path = parser.parse_args().photo
    try:
        photo = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB")) if path else data.chelsea()
        return 0 if classify(photo, *download()) else 1
    except (OSError, opkiln.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
