#!/usr/bin/env python3
"""Write tests/fixtures/fid: an Inception with random weights, and the features and FID that torch-fidelity gives.

It is torch-fidelity's own network with every width divided by 16. With --full OUT FIRST SECOND, it has the real widths:
its weights go to OUT, and the FID of two .npz files of images is printed.
"""

import argparse
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch_fidelity
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from torch_fidelity import feature_extractor_inceptionv3 as inception
from vision import ROOT

OUT = ROOT / "tests/fixtures/fid"
BUILD_LAYER = inception.BasicConv2d.__init__
Extractor = inception.FeatureExtractorInceptionV3


class Images(torch.utils.data.Dataset):
    def __init__(self, array: np.ndarray) -> None:
        self.images = torch.from_numpy(array).permute(0, 3, 1, 2)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        return self.images[index]


def narrow_layer(layer: nn.Module, inputs: int, outputs: int, **settings: Any) -> None:
    BUILD_LAYER(layer, 3 if inputs == 3 else inputs // 16, outputs // 16, **settings)


def random_network(images: np.ndarray) -> nn.Module:
    """Its batch norms have the statistics of `images`, as trained ones would, so that no layer is dead."""
    with mock.patch.object(inception, "load_state_dict_from_url"), mock.patch.object(Extractor, "load_state_dict"):
        network = Extractor("inception-v3-compat", ["2048"])
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            module.weight.uniform_(0.5, 1.5)
            module.bias.normal_(0.5, 0.2)
    network.train()(Images(images).images)
    # The file has 16 bits, to be small.
    return network.eval().half().float()


def fid(network: nn.Module, first: np.ndarray, second: np.ndarray) -> float:
    with mock.patch.object(inception, "load_state_dict_from_url", return_value=network.state_dict()):
        inputs = {"input1": Images(first), "input2": Images(second)}
        metrics = torch_fidelity.calculate_metrics(
            **inputs, fid=True, cuda=False, verbose=False, cache=False, batch_size=4
        )
    return metrics["frechet_inception_distance"]


def small() -> None:
    photos = [Image.open(path) for path in sorted((ROOT / "assets/photos").glob("*.jpg"))]
    first = np.stack([np.asarray(photo.resize((24, 20))) for photo in photos])
    second = np.stack([np.asarray(photo.resize((6, 5)).resize((24, 20))) for photo in photos])
    # Larger than Inception's input on one side, and smaller on the other.
    large = np.array(photos[0].resize((310, 12)))[None]
    with mock.patch.object(inception.BasicConv2d, "__init__", narrow_layer):
        network = random_network(first)
        distance = fid(network, first, second)
    OUT.mkdir(exist_ok=True)
    for name, array in {"first": first, "second": second, "large": large}.items():
        np.save(OUT / f"{name}.npy", array)
    unused = ("num_batches_tracked", "fc.weight")
    weights = {name: value.half() for name, value in network.state_dict().items() if not name.endswith(unused)}
    save_file(weights, OUT / "inception.safetensors")
    features = torch.cat([network(Images(array).images)[0] for array in (first[:1], large)])
    save_file({"features": features, "fid": torch.tensor([distance])}, OUT / "expected.safetensors")


def full(out: Path, first: Path, second: Path) -> None:
    images = [np.load(path)["arr_0"] for path in (first, second)]
    network = random_network(images[0][:8])
    torch.save(network.state_dict(), out)
    print(fid(network, *images))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", nargs=3, type=Path, metavar=("OUT", "FIRST", "SECOND"))
    paths = parser.parse_args().full
    torch.manual_seed(0)
    with torch.no_grad():
        full(*paths) if paths else small()
