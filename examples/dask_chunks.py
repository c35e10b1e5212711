"""Runs ops over a chunked array on a local two-worker dask cluster.

Ops pickle, and each worker opens its own device, so they go to dask as they are.
"""

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

from opkiln import ops

POOLING = {"kernel": (3, 3), "stride": (1, 1), "pad": (1, 1, 1, 1), "layout": "NHWC"}


def main() -> None:
    images = np.random.default_rng(0).standard_normal((2, 64, 64, 16), np.float32)
    # Softmax needs the whole of its axis in each chunk.
    chunked = da.from_array(images, chunks=(2, 32, 32, 16))
    like = np.empty((0, 0, 0, 0), np.float32)

    softmax = chunked.map_blocks(ops.softmax, axis=-1, meta=like)
    # A 3x3 window reaches one pixel into the neighbouring chunks.
    pooled = chunked.map_overlap(ops.max_pool2d, depth={1: 1, 2: 1}, boundary="none", meta=like, **POOLING)

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        workers = len(client.nthreads())
        for name, pieces, whole in [
            ("softmax", softmax, ops.softmax(images, axis=-1)),
            ("max_pool2d", pooled, ops.max_pool2d(images, **POOLING)),
        ]:
            np.testing.assert_array_equal(pieces.compute(), whole)
            print(f"{name}: {pieces.npartitions} chunks on {workers} workers equal the one-piece result")


if __name__ == "__main__":
    main()
