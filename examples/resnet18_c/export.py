"""Quantizes ResNet-18 to 8 bits, with a scale for each channel, and writes it for main.c beside some sample photos.

Needs the `resnet` extra. Run it as `python -m examples.resnet18_c.export FOLDER`.
"""

import argparse
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from skimage import data

import opkiln
from examples import resnet18
from examples.resnet18 import Weights

NAME_BYTES = 128
PHOTOS = ("astronaut", "chelsea", "coffee", "hubble_deep_field", "immunohistochemistry", "retina", "rocket")


def sample_photos() -> dict[str, NDArray[np.uint8]]:
    """The colour photos that ship in scikit-image."""
    return {name: getattr(data, name)() for name in PHOTOS} | {"motorcycle": data.stereo_motorcycle()[0]}


def calibration_photos() -> list[NDArray[np.uint8]]:
    """Mirror images of the samples. Photos of the kind that a model will meet serve better."""
    return [photo[:, ::-1] for photo in sample_photos().values()]


def run_float(weights: Weights, photo: NDArray[np.uint8]) -> resnet18.ResNet:
    network = resnet18.ResNet(opkiln.device(), weights, photo)
    network.run()
    return network


def ranges(weights: Weights, photos: Iterable[NDArray[np.uint8]]) -> dict[str, tuple[float, float]]:
    """The least and the greatest value of each of the float model's activations, and 0."""
    found: dict[str, tuple[float, float]] = {}
    for photo in photos:
        for name, tensor in run_float(weights, photo).activations.items():
            values, (low, high) = tensor.numpy(), found.get(name, (0.0, 0.0))
            found[name] = min(low, float(values.min())), max(high, float(values.max()))
    return found


def layer(w: NDArray[Any], bias: NDArray[Any]) -> bytes:
    """The codes with their channels last, a scale for each filter, and the bias."""
    rows = np.moveaxis(w, 1, -1).reshape(len(w), -1)
    scales = np.maximum(np.abs(rows).max(axis=1), 1e-30) / 127
    return np.rint(rows / scales[:, None]).astype(np.int8).tobytes() + np.float32([scales, bias]).tobytes()


def pieces(weights: Weights, names: Mapping[str, str], photos: Iterable[NDArray[np.uint8]]) -> Iterator[bytes]:
    """The model's file, in the order in which main.c reads it, and in this machine's byte order."""
    convolutions = resnet18.convolutions(weights)
    yield b"resnet18"
    for name, (low, high) in ranges(weights, photos).items():
        if name in convolutions:
            yield layer(*convolutions[name])
        scale = (high - low) / 255
        yield struct.pack("=fi", scale, round(-low / scale) - 128)
    yield layer(weights["fc.weight"], weights["fc.bias"])
    for number in range(len(names)):
        yield struct.pack(f"{NAME_BYTES}s", names[str(number)].encode())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets resnet18.bin, and the photos as PPM files")
    folder = parser.parse_args().folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "resnet18.bin").write_bytes(b"".join(pieces(*resnet18.download(), calibration_photos())))
        for name, photo in sample_photos().items():
            Image.fromarray(photo).save(folder / f"{name}.ppm")
    except (OSError, opkiln.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
