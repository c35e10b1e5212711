"""A camera pipeline's steps, as a user wrote them, beside OpenCV's."""

from functools import partial
from typing import Any

import cv2
import numpy as np

from benchmarks.workloads.workload import Job, Workload, specs

_EDGE = cv2.BORDER_REPLICATE


def _pixels(*shape: int) -> Any:
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def _nv12_to_rgb(height: int, width: int) -> Job:
    luma, uv = np.clip(_pixels(height, width), 16, 235), _pixels(height // 2, width // 2, 2)
    peer = partial(cv2.cvtColorTwoPlane, luma, uv, cv2.COLOR_YUV2RGB_NV12)
    # OpenCV's factors have more bits, so a result may differ by 1.
    return Job(specs("vision").nv12_to_rgb, {"luma": luma, "uv": uv}, {"OpenCV": peer}, 1 / 255)


def _gaussian5(height: int, width: int) -> Job:
    x = _pixels(height, width)
    peer = partial(cv2.GaussianBlur, x, (5, 5), 0, borderType=_EDGE)
    return Job(specs("vision").gaussian5, {"x": x}, {"OpenCV": peer})


def _sobel(height: int, width: int) -> Job:
    x = _pixels(height, width)
    peers = {
        "OpenCV spatialGradient": partial(cv2.spatialGradient, x, borderType=_EDGE),
        "OpenCV Sobel": lambda: tuple(cv2.Sobel(x, cv2.CV_16S, dx, 1 - dx, borderType=_EDGE) for dx in (1, 0)),
    }
    return Job(specs("vision").sobel, {"x": x}, peers)


def _median3(height: int, width: int) -> Job:
    x = _pixels(height, width)
    return Job(specs("vision").median3, {"x": x}, {"OpenCV": partial(cv2.medianBlur, x, 3)})


def _unsharp(height: int, width: int) -> Job:
    x = _pixels(height, width).astype(np.float32)

    def peer() -> Any:
        return cv2.addWeighted(x, 2.5, cv2.blur(x, (7, 7), borderType=_EDGE), -1.5, 0)

    return Job(specs("vision").unsharp, {"x": x}, {"OpenCV": peer}, 1e-5)


def workloads(gpu: bool) -> list[Workload]:
    return [
        Workload(f"`{job.__name__[1:]}`, {height:,} x {width:,}", partial(job, height, width), 0.6 if gpu else 0.8, gpu)
        for height, width in (((8640, 7680), (3418, 6070)) if gpu else ((1080, 1920), (3418, 6070)))
        for job in (_nv12_to_rgb, _gaussian5, _sobel, _median3, _unsharp)
    ]
