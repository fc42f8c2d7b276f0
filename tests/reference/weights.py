"""Writes tests/fixtures/weights: files saved by PyTorch, and what PyTorch reads back from each.

Usage: SCONCE_SHARED=/path/to/shared python tests/reference/weights.py
"""

import argparse
import collections
import hashlib
import json
import os
import pickle
import types
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file

OUT = Path(__file__).parents[1] / "fixtures" / "weights"
TYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8e4m3": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u64": torch.uint64,
    "u32": torch.uint32,
    "u16": torch.uint16,
    "u8": torch.uint8,
    "bool": torch.bool,
    "c64": torch.complex64,
}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}
# torch.load cannot read these back from the legacy format.
UNTYPED = {"f8e4m3", "f8e5m2", "u64", "u32", "u16"}


def every_type() -> dict[str, torch.Tensor]:
    """The same six values in each type. The Rust tests know them."""
    values = torch.tensor([[0, 1, -2], [3, -4, 96]])
    return {name: (values.abs() if name[0] == "u" else values).to(dtype) for name, dtype in TYPES.items()}


def checkpoint(legacy: bool) -> dict[Any, Any]:
    torch.manual_seed(0)
    base = torch.randn(4, 6)
    annotated, parameter = torch.randn(2), torch.nn.Parameter(torch.randn(2))
    vars(annotated)["note"] = vars(parameter)["note"] = "has attributes"
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model[0].parameters())
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    return {
        "args": argparse.Namespace(lr=0.1, hidden=torch.ones(3, dtype=torch.float64), path=Path("runs")),
        "foreign": [np.arange(3), {1, 2}, frozenset([3]), b"\xff", bytearray(b"a"), 2**70, -(2**40), None, range(3)],
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "types": {name: tensor for name, tensor in every_type().items() if not (legacy and name in UNTYPED)},
        "views": {
            "base": base,
            "tied": base,
            "transposed": base.t(),
            "sliced": base[1:, ::2],
            "row": base[2],
            "expanded": base[0, :2].expand(3, 2),
            "overlapping": base.flatten().unfold(0, 5, 3),
            "channels_last": torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
            "scalar": base[3, 5],
            "empty": torch.zeros(0, 3),
        },
        "wrapped": [torch.nn.Parameter(torch.randn(2)), (parameter, annotated)],
        "keys": collections.defaultdict(list, {7: base[0], -1: base[1], 0.5: base[2], "größe": base[3]}),
    }


class Python2Pickler(pickle._Pickler):
    """Pickles as PyTorch 0.3 did under Python 2: byte strings, pairs for OrderedDict, and windows on storages."""

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        base: Any = super()
        pickler: Any = self
        if isinstance(obj, str):
            pickler.write(pickle.SHORT_BINSTRING + bytes([len(obj)]) + obj.encode("ascii"))
        elif isinstance(obj, collections.OrderedDict):
            base.save_reduce(collections.OrderedDict, ([list(item) for item in obj.items()],), obj=obj)
        elif isinstance(obj, torch.Tensor):
            base.save_reduce(torch._utils._rebuild_tensor, (obj._typed_storage(), 0, tuple(obj.shape), obj.stride()))
        elif isinstance(obj, tuple) and obj[:1] == ("storage",) and obj[4] == 8:
            base.save((*obj[:5], ("window", 2, 6)), save_persistent_id)
        else:
            base.save(obj, save_persistent_id)


def save(obj: Any, name: str, device: str = "cpu", **options: Any) -> None:
    with mock.patch("torch.serialization.location_tag", return_value=device):
        torch.save(obj, OUT / name, **options)


def flatten(obj: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(obj, torch.Tensor):
        yield ".".join(path) or "tensor", obj.detach()
    elif isinstance(obj, dict | list | tuple):
        for key, value in obj.items() if isinstance(obj, dict) else enumerate(obj):
            yield from flatten(value, (*path, str(key)))


def describe(path: Path) -> dict[str, Any]:
    """The device tag, and each tensor's name, type, shape and the start of its SHA-256."""
    tags: set[str] = set()

    def keep_on_cpu(storage: Any, tag: str) -> Any:
        tags.add(tag)
        return storage

    if path.suffix == ".safetensors":
        loaded = load_file(path)
    else:
        torch.load(path, map_location=keep_on_cpu, weights_only=False)
        loaded = torch.load(path, map_location="cpu", weights_only=False)
    assert len(tags) <= 1
    tensors = []
    for name, tensor in flatten(loaded):
        dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
        data = dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
        tensors.append(
            f"{name} {TYPE_NAMES[tensor.dtype]} {list(tensor.shape)} {hashlib.sha256(data).hexdigest()[:16]}"
        )
    return {"saved_on": next(iter(tags), None), "tensors": tensors}


def write_expected(name: str, paths: list[Path]) -> None:
    expected = {path.name: describe(path) for path in sorted(paths)}
    (OUT / name).write_text(json.dumps(expected, indent=1) + "\n")


def write_readable() -> None:
    (OUT / "readable").mkdir(parents=True, exist_ok=True)
    for protocol in range(2, 6):
        save(checkpoint(False), f"readable/zip{protocol}.pt", "cuda:1", pickle_protocol=protocol)
        legacy = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": False}
        save(checkpoint(True), f"readable/legacy{protocol}.pt", "mps:0", **legacy)
    python2 = types.SimpleNamespace(__name__="python2", Pickler=Python2Pickler, dump=pickle.dump)
    old = collections.OrderedDict(weight=torch.randn(2, 3).t(), windowed=torch.arange(8.0)[:4])
    save(old, "readable/python2.pt", "cuda:3", pickle_module=python2, _use_new_zipfile_serialization=False)
    save(torch.arange(5), "readable/bare.pt")
    with (
        zipfile.ZipFile(OUT / "readable/zip2.pt") as stored,
        zipfile.ZipFile(OUT / "readable/deflated.pt", "w") as deflated,
    ):
        for name in stored.namelist():
            deflated.writestr(zipfile.ZipInfo(name), stored.read(name), zipfile.ZIP_DEFLATED)
    save_file(every_type(), OUT / "readable/types.safetensors", {"format": "pt"})
    write_expected("readable.json", list((OUT / "readable").iterdir()))


def write_refused() -> None:
    (OUT / "refused").mkdir(exist_ok=True)
    save(argparse.Namespace(weight=torch.ones(2)), "refused/object.pt", _use_new_zipfile_serialization=False)
    save({"adjacency": torch.eye(2).to_sparse()}, "refused/sparse.pt")
    save({"negated": torch.ones(2, dtype=torch.complex64).conj().imag}, "refused/negated.pt")
    save({"huge": torch.zeros(1).expand(2**20, 2**20)}, "refused/expanded.pt")


def check_written() -> None:
    """written.pt comes from `write_torch`, and a Rust test holds the writer to those bytes."""
    expected = {name: every_type()[name] for name in ["f64", "f32", "f16", "bf16", "i64", "i32", "u32", "u8"]}
    expected |= {"transposed": expected["f32"].t(), "scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    with zipfile.ZipFile(OUT / "written.pt") as archive:
        assert archive.testzip() is None
    for mmap in (False, True):
        torch.testing.assert_close(
            torch.load(OUT / "written.pt", weights_only=True, mmap=mmap), expected, rtol=0, atol=0
        )


if __name__ == "__main__":
    write_readable()
    write_refused()
    write_expected("shared.json", list(Path(os.environ["SCONCE_SHARED"], "data/torch_checkpoints").glob("*.cuda*")))
    check_written()
