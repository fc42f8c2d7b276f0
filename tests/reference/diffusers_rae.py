#!/usr/bin/env python3
"""Write tests/fixtures/diffusers: a small AutoencoderRAE as diffusers saves it, with its latents and pictures.

With --check FOLDER ORIGINALS SAMPLES, load an export instead, and print how far its pictures of the one .npz file are
from those in the other.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderRAE
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from vision import ROOT, randomise, to_tensor

OUT = ROOT / "tests/fixtures/diffusers"


def levels(pictures: Tensor) -> Tensor:
    return (255 * pictures.clamp(0, 1)).permute(0, 2, 3, 1).contiguous()


def write() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    torch.manual_seed(0)
    sizes = {"encoder_hidden_size": 64, "encoder_num_hidden_layers": 1, "encoder_input_size": 56, "patch_size": 4}
    sizes |= {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}
    statistics = {"latents_mean": torch.randn(64, 1, 1), "latents_std": 0.5 + torch.rand(64, 1, 1)}
    model = AutoencoderRAE(**sizes, decoder_intermediate_size=24, **statistics, scaling_factor=0.5)
    randomise(model)
    # The table must be DINOv2's 37 by 37. With few distinct values it takes little room in Git.
    table = model.encoder.embeddings.position_embeddings
    table.copy_(table.sign() / 4)
    model.half().save_pretrained(OUT / "rae")

    model = AutoencoderRAE.from_pretrained(OUT / "rae", torch_dtype=torch.float32)
    images = to_tensor([Image.open(path) for path in sorted((ROOT / "tests/fixtures/vision/images").glob("*.png"))])
    latents = model.encode(images).latent
    save_file({"latents": latents, "picture": levels(model.decode(latents).sample)}, OUT / "expected.safetensors")


def check(folder: Path, originals: Path, samples: Path) -> None:
    model, report = AutoencoderRAE.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report
    images = torch.from_numpy(np.load(originals)["arr_0"]).permute(0, 3, 1, 2) / 255
    theirs = levels(model(images).sample).byte().int()
    apart = (theirs - torch.from_numpy(np.load(samples)["arr_0"])).abs()
    print(f"at most {apart.max()} levels apart, in {apart.count_nonzero()} of {apart.numel()} values")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", nargs=3, type=Path, metavar=("FOLDER", "ORIGINALS", "SAMPLES"))
    paths = parser.parse_args().check
    with torch.no_grad():
        check(*paths) if paths else write()
