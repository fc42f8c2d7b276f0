#!/usr/bin/env python3
"""Write tests/fixtures/fid/lpips.json: what the lpips package makes of the released VGG16, from the Hub."""

import json
from pathlib import Path
from unittest import mock

import lpips
import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from vision import ROOT

OUT = ROOT / "tests/fixtures/fid"

vgg = torchvision.models.vgg16()
released = load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"))
vgg.features.load_state_dict({name.removeprefix("features."): x for name, x in released.items() if "features" in name})
with mock.patch.object(torchvision.models, "vgg16", return_value=vgg):
    network = lpips.LPIPS(net="vgg", pretrained=False, verbose=False).eval()
# The package's own file is from before PyTorch 1.6, which `weights_only` does not read.
heads = torch.load(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth", map_location="cpu", weights_only=False)
assert not network.load_state_dict(heads, strict=False).unexpected_keys
first, second = (
    torch.from_numpy(np.load(OUT / f"{name}.npy")).permute(0, 3, 1, 2) / 255 for name in ("first", "second")
)
(OUT / "lpips.json").write_text(json.dumps(network(first, second, normalize=True).mean().item()) + "\n")
