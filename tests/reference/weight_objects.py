"""Writes tests/fixtures/weights/{objects,sharded}: checkpoints that are more than dicts of plain tensors.

Beside each family of readable files is a safetensors file of what PyTorch makes of them.

Usage: python tests/reference/weight_objects.py
"""

import argparse
import collections
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

OUT = Path(__file__).parents[1] / "fixtures" / "weights"
Pair = collections.namedtuple("Pair", ["first", "second"])


def flatten(obj: Any, path: tuple[str, ...] = ()) -> dict[str, torch.Tensor]:
    if isinstance(obj, nn.Module):
        obj = obj.state_dict()
    if isinstance(obj, DTensor):
        obj = obj.full_tensor()
    if isinstance(obj, np.ndarray):
        obj = torch.from_numpy(obj)
    if isinstance(obj, torch.Tensor):
        return {".".join(path): obj.detach().clone(memory_format=torch.contiguous_format)}
    tensors: dict[str, torch.Tensor] = {}
    if isinstance(obj, dict):
        for key, value in obj.items():
            tensors |= flatten(value, (*path, str(key)))
    return tensors


def save_family(obj: Any, family: str, variants: list[str]) -> None:
    """A variant is a container and a pickle protocol, such as `zip2`."""
    for variant in variants:
        path = OUT / f"objects/{family}-{variant}.pt"
        # The legacy format would embed each module's source code, and its path here.
        with mock.patch("torch.serialization.get_source_lines_and_file", return_value=(["pass"], 1, "model.py")):
            torch.save(obj, path, pickle_protocol=int(variant[-1]), _use_new_zipfile_serialization="zip" in variant)
    loaded = torch.load(path, map_location="cpu", weights_only=False)
    save_file(flatten(loaded), OUT / f"objects/{family}.safetensors")


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.randn(2))
        self.register_buffer("frequencies", torch.randn(3), persistent=False)
        self.register_buffer("absent", None)
        self.cache = {"mask": torch.randn(2)}
        self.norm = nn.BatchNorm1d(2)
        self.head = nn.Linear(2, 3, bias=False)
        self.tied = self.head
        self.block = checkpoint_wrapper(nn.Linear(2, 2))
        self.aliases = [self.head.weight]
        vars(self.norm)["parent"] = self


def write_modules() -> None:
    save_family(Network(), "module", ["legacy2", "zip2", "zip4"])
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    save_family(torch.compile(model, backend="eager"), "compiled", ["zip2"])
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    args = argparse.Namespace(norm_pix_loss=True, mask_ratio=0.5, betas=(0.9, 0.95), resume=None)
    save_family({"epoch": 2, "args": args, "model": model, "optimizer": optimizer.state_dict()}, "nested", ["zip2"])


class OnTpu:
    """Pickles as PyTorch before 2.6 did a tensor on an XLA device."""

    def __init__(self, array: np.ndarray, dtype: torch.dtype) -> None:
        self.arguments = (array, dtype, "xla:0", False)

    def __reduce__(self) -> tuple[Any, ...]:
        return torch._utils._rebuild_device_tensor_from_numpy, self.arguments


def write_numpy() -> None:
    base = torch.randn(2, 3, 4).numpy()
    ties = np.array([1 + 2**-8, 1 + 3 * 2**-8, np.inf, -0.0, 3.4e38], dtype=np.float32)
    tensors = {
        "f32": OnTpu(base, torch.float32),
        "column_major": OnTpu(base.T, torch.float32),
        "permuted": OnTpu(base.transpose(1, 2, 0), torch.float32),
        "bf16": OnTpu(base[0].T, torch.bfloat16),
        "ties": OnTpu(ties, torch.bfloat16),
        "every_byte": OnTpu(np.arange(1100).astype(np.uint8), torch.uint8),
        "scalar": OnTpu(np.array(-7), torch.int64),
        "empty": OnTpu(np.zeros((0, 2), dtype=np.float16), torch.float16),
        "bare": {name: base[0, 0].astype(name) for name in ["f8", "f2", "i4", "i2", "i1", "?"]},
    }
    save_family(tensors, "numpy", ["legacy2", "zip2", "zip3", "zip5"])


def write_left_out() -> None:
    weight, annotated = torch.randn(2), torch.randn(2)
    vars(annotated)["scales"] = torch.randn(1)
    checkpoint = {
        "alias": argparse.Namespace(weight=weight),
        "weight": weight,
        "annotated": annotated,
        "ema\x1b[2J\n": argparse.Namespace(shadow=[torch.randn(2)]),
        "pair": Pair(torch.randn(1), 2),
        "by_parameter": {torch.randn(1): 0},
        "storage": torch.randn(1).untyped_storage(),
        "history": [np.ones(2)],
        "big_endian": np.ones(2, dtype=">f4"),
        "queue": collections.deque([torch.randn(1)]),
    }
    torch.save(checkpoint, OUT / "objects/left-out.pt")


def write_distributed() -> None:
    """The fake backend lets one process play the first of several ranks."""
    values = torch.randn(2, 3)
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    alone = DTensor.from_local(values, init_device_mesh("cpu", (1,)), [Shard(0)])
    save_family({"weight": alone, "parameter": nn.Parameter(alone)}, "dtensor", ["zip2", "zip4"])
    dist.destroy_process_group()

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh = init_device_mesh("cpu", (2,))
    save_family({"weight": DTensor.from_local(values, mesh, [Replicate()])}, "replicated", ["zip2"])
    torch.save({"weight": DTensor.from_local(values, mesh, [Shard(0)])}, OUT / "sharded/dtensor.pt")
    torch.save({"weight": DTensor.from_local(values, mesh, [Partial()])}, OUT / "sharded/partial.pt")
    places = [sharded_tensor.ShardMetadata([2 * rank, 0], [2, 3], f"rank:{rank}/cpu") for rank in range(2)]
    sharded = sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata(
        [sharded_tensor.Shard(values, places[0])], sharded_tensor.ShardedTensorMetadata(places, torch.Size([4, 3]))
    )
    torch.save({"weight": sharded}, OUT / "sharded/sharded-tensor.pt")
    dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        dcp.save({"a": torch.zeros(2), "b": torch.ones(2)}, checkpoint_id=folder, no_dist=True)
        shutil.copy(Path(folder, "__0_0.distcp"), OUT / "sharded")


def write_deepspeed() -> None:
    """DeepSpeed does not write these: they have the keys that its engine saves and its zero_to_fp32.py reads."""

    def model_states(weight: torch.Tensor, mp_world_size: int) -> dict[str, Any]:
        return {"module": {"head.weight": weight}, "dp_world_size": 2, "mp_world_size": mp_world_size}

    save_family(model_states(torch.randn(2, 2), 1), "zero2", ["zip2"])
    torch.save(model_states(torch.empty(0), 1), OUT / "sharded/zero3.pt")
    torch.save(model_states(torch.randn(1, 2), 2), OUT / "sharded/model-parallel.pt")
    torch.save({"optimizer_state_dict": {"fp32_flat_groups": [torch.randn(2)]}}, OUT / "sharded/zero-optimizer.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in ["objects", "sharded"]:
        (OUT / name).mkdir(exist_ok=True)
    torch.save({"weight": torch.arange(6.0)}, OUT / "objects/checkpoint_best_epoch.pth")
    write_modules()
    write_numpy()
    write_left_out()
    write_distributed()
    write_deepspeed()
