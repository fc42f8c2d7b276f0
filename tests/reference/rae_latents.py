#!/usr/bin/env python3
"""Write tests/fixtures/latents/rae.safetensors: some of the latents that RAE's own code makes of one picture.

CHECKOUT is a copy of github.com/bytetriper/RAE, and FOLDER holds rae.yaml and input.png.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from unittest import mock

import torch
import yaml
from PIL import Image
from safetensors.torch import save_file
from vision import ROOT, to_tensor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkout", type=Path)
parser.add_argument("folder", type=Path)
args = parser.parse_args()
sys.path.insert(0, str(args.checkout.resolve() / "src"))
# Its decoder imports names that transformers 5 has dropped, and encoding does not need it.
sys.modules["stage1.decoders"] = mock.MagicMock()
from stage1 import RAE  # noqa: E402

with contextlib.chdir(args.folder), torch.no_grad():
    params = yaml.safe_load(Path("rae.yaml").read_text())["stage_1"]["params"]
    with mock.patch("stage1.rae.AutoConfig"):
        model = RAE(**params | {"pretrained_decoder_path": None}).eval()
    latents = model.encode(to_tensor([Image.open("input.png").convert("RGB")]))
save_file({"latents": latents.flatten()[::37].contiguous()}, ROOT / "tests/fixtures/latents/rae.safetensors")
