"""Runs a photo through crop, pool, permute and softmax, compares with NumPy, and draws each stage."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

import opkiln

SHARPNESS = 0.05
TOLERANCE = 1e-5
PANEL, MARGIN, CAPTION = 320, 12, 28

Corner = tuple[int, int]


def read_photo(path: Path | None) -> np.ndarray:
    if path is None:
        from skimage import data

        return data.astronaut()
    try:
        with Image.open(path) as image:
            return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except OSError as error:
        sys.exit(f"error: {path} cannot be read as an image: {error.strerror or error}")


def with_numpy(photo: np.ndarray, start: Corner, end: Corner) -> tuple[np.ndarray, np.ndarray]:
    box = photo[start[0] : end[0] + 1, start[1] : end[1] + 1].astype(np.float32)
    rows, columns = box.shape[0] // 2 * 2, box.shape[1] // 2 * 2
    small = np.maximum.reduce([box[i:rows:2, j:columns:2] for i in (0, 1) for j in (0, 1)])
    planes = small.transpose(2, 0, 1).copy()
    weights = np.exp(SHARPNESS * (planes - planes.max(axis=0)))
    return small, weights / weights.sum(axis=0)


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(15):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def report(plan: opkiln.Plan, source: opkiln.Tensor, result: opkiln.Tensor) -> None:
    def run() -> None:
        plan.run(source, out=result)
        plan.device.wait()

    print(f"\n{plan}")
    for kernel in plan.kernels:
        print(f"  kernel {kernel.name}, {kernel.schedule} schedule")
    print(f"  {milliseconds(run):.3f} ms")


def draw(photo: np.ndarray, start: Corner, end: Corner, small: np.ndarray, shares: np.ndarray) -> Image.Image:
    framed = Image.fromarray(photo)
    ImageDraw.Draw(framed).rectangle((*start[::-1], *end[::-1]), outline="yellow", width=max(photo.shape) // 150 + 1)
    panels = {
        "the photo": framed,
        "crop, then max pool": Image.fromarray(small.astype(np.uint8)),
        "permute, then softmax over colours": Image.fromarray((255 * shares.transpose(1, 2, 0)).astype(np.uint8)),
    }
    picture = Image.new("RGB", (len(panels) * (PANEL + MARGIN) + MARGIN, PANEL + CAPTION + 2 * MARGIN), "white")
    for number, (caption, panel) in enumerate(panels.items()):
        left = MARGIN + number * (PANEL + MARGIN)
        picture.paste(ImageOps.pad(panel, (PANEL, PANEL), color="white"), (left, MARGIN + CAPTION))
        ImageDraw.Draw(picture).text((left, MARGIN), caption, "black", ImageFont.load_default(16))
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="a photo (default: one that ships with scikit-image)")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/demo.png"))
    arguments = parser.parse_args()

    photo = read_photo(arguments.image)
    height, width = photo.shape[:2]
    start, end = (height // 20, width // 8), (height - 1 - height // 5, width - 1 - width // 8)
    colours = opkiln.load(Path(__file__).with_name("colours.op"))
    device = opkiln.device()
    print(f"device: {device.name} ({device.kind})")

    on_device = device.tensor(photo[None])
    small = colours.thumbnail(on_device, start, end)
    shares = colours.colour_shares(small, SHARPNESS)
    report(colours.thumbnail.plan(on_device, start, end), on_device, small)
    report(colours.colour_shares.plan(small, SHARPNESS), small, shares)
    print(f"\nNumPy, both steps: {milliseconds(lambda: with_numpy(photo, start, end)):.3f} ms")

    expected_small, expected_shares = with_numpy(photo, start, end)
    difference = np.abs(shares.numpy() - expected_shares).max()
    if not (np.array_equal(small.numpy(), expected_small) and difference <= TOLERANCE):
        sys.exit("error: the result differs from NumPy's")
    print(f"matches NumPy: the thumbnail exactly, the shares within {difference:.1e}")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    draw(photo, start, end, small.numpy(), shares.numpy()).save(arguments.output)
    print(f"picture: {arguments.output}")


if __name__ == "__main__":
    try:
        main()
    except opkiln.Error as error:
        sys.exit(f"error: {error}")
