"""`opkiln run`: runs an op on literals and `.npy` files."""

import argparse
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opkiln.calling import options
from opkiln.cli import values
from opkiln.cli.failures import CommandError, UsageError
from opkiln.cli.saving import replacing
from opkiln.cli.sources import find_op
from opkiln_runtime import device


def configure(parser: argparse.ArgumentParser) -> None:
    values.add_call(parser, "a literal such as 3, true, NHWC, [2,2] or u8([1,2]), or a .npy file")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.npz", help="save the outputs, instead of printing")


def run(arguments: argparse.Namespace) -> int:
    texts, path = values.split(arguments.values), arguments.output
    if path:
        _check_destination(path)
    op = find_op(arguments.spec, arguments.op)
    names = op.definition.outputs
    if path and _is_npy(path) and len(names) > 1:
        raise UsageError(f"{arguments.op} has {len(names)} outputs, so they need a .npz file")
    call = {name: _with_data(name, value) for name, value in values.read(op, texts).items()}
    outputs = op.plan(**call).outputs
    if path and _is_npy(path) and outputs[0].scale is not None:
        raise UsageError(f"{names[0]} is quantized, and a .npy file would lose its scale: name a .npz file")
    results = op(**call, **options(op, device=device(arguments.device)))

    arrays: dict[str, NDArray[Any]] = {}
    for name, output, result in zip(names, outputs, results if len(names) > 1 else [results], strict=True):
        # NumPy's files have no bf16, and f32 holds each of its values exactly.
        arrays[name] = np.asarray(result, np.float32 if output.type == "bf16" else None)
        if output.scale is not None:
            arrays[f"{name}.scale"] = np.array(output.scale, np.float32)
            arrays[f"{name}.zero_point"] = np.array(output.zero_point, np.int32)
        print(f"{name}: {values.spelling(output)}")
        if not path:
            with np.printoptions(floatmode="unique"):
                print(arrays[name])
    if path:
        _save(path, arrays)
    return 0


def _with_data(name: str, value: Any) -> Any:
    if not isinstance(value, values.Described):
        return value
    if value.array is None:
        raise UsageError(f"{name} needs values, not only a shape: a .npy file, or a literal such as f32([1, 2])")
    return value.holding(value.array)


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _check_destination(path: Path) -> None:
    if path.is_dir():
        raise CommandError(f"{path} is a folder; name a file, such as {path / 'out.npz'}")
    if not path.parent.is_dir():
        raise CommandError(f"{path.parent}: no such folder")
    suffix = path.resolve().suffix.lower()
    if suffix == ".op" or (suffix not in (".npy", ".npz") and _holds_other_work(path)):
        what = "names a spec" if suffix == ".op" else "holds something other than results"
        raise CommandError(f"{path} {what}, so it is not overwritten; name a .npz or .npy file")


def _holds_other_work(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return not all(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return True


def _save(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    with replacing(path) as file:
        if _is_npy(path):
            np.save(file, next(iter(arrays.values())), allow_pickle=False)
            return
        # `np.savez` would take an output named `file` for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
