#!/usr/bin/env python3
"""Write tests/fixtures/vision-settings: ViT-MAE's loss under transformers' own image processors and training arguments.

The model is that of vision.py. Each processor is loaded from a file, so its defaults and spellings are transformers'.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf
from PIL import Image
from vision import MEAN, RENAMES, ROOT, STD, randomise, renamed, stack_qkv, to_tensor

MODEL = ROOT / "tests/fixtures/vision/mae"
OUT = ROOT / "tests/fixtures/vision-settings"
# Pillow 12 and 13 order the two passes differently for tall pictures, so that one is not interpolated.
SIZES = {"wide": [(37, 23), (30, 29)], "tall": [(13, 31), (21, 40)], "square": [(16, 16), (16, 16)]}
CROP: dict[str, Any] = {"do_center_crop": True, "crop_size": 16}
PROCESSORS: list[tuple[str, dict[str, Any]]] = [
    ("wide", {"size": 16}),
    ("wide", {"size": [16, 16], "resample": 1, "image_mean": 0.4, "image_std": 0.3}),
    ("wide", {"size": 16, "feature_extractor_type": "ViTFeatureExtractor", "do_normalize": False}),
    ("wide", {"size": 16, "rescale_factor": 1 / 127.5, "image_mean": [1, 0.9, 1.1], "image_std": [1, 1, 2]}),
    ("wide", {"size": 16, "do_rescale": False, "image_mean": [123.7, 116.3, 103.5], "image_std": 57}),
    ("wide", {"size": 16, "rescale_factor": 0.01, "do_normalize": False}),
    ("wide", {"size": {"height": 21, "width": 19}, **CROP}),
    ("wide", {"size": [19, 24], "do_center_crop": True, "crop_size": [16, 16], "resample": 3}),
    ("wide", {"size": {"shortest_edge": 19}, "do_center_crop": True, "crop_size": {"height": 16, "width": 16}}),
    ("wide", {"size": {"shortest_edge": 13}, **CROP}),
    ("wide", {"size": 18, "crop_size": 16, "image_processor_type": "BitImageProcessor"}),
    ("wide", {"size": 18, "crop_size": 16, "image_processor_type": "CLIPImageProcessor"}),
    ("wide", {"size": 18, "crop_size": 16, "image_processor_type": "DeiTImageProcessor"}),
    ("wide", {"size": [16, 16], "image_processor_type": "SiglipImageProcessor"}),
    ("wide", {"size": 18, "default_to_square": False, **CROP}),
    ("tall", {"size": {"shortest_edge": 18}, "resample": 0, **CROP}),
    ("tall", {"do_resize": False, **CROP}),
    ("square", {"do_resize": False}),
]


def write_images() -> None:
    for shape, sizes in SIZES.items():
        (OUT / shape).mkdir(parents=True)
        for index, (name, size) in enumerate(zip(("chelsea", "coffee"), sizes, strict=True)):
            Image.open(ROOT / f"assets/photos/{name}.jpg").resize(size).save(OUT / shape / f"{index}.png")


def images(shape: str) -> list[Image.Image]:
    return [Image.open(path) for path in sorted((OUT / shape).iterdir())]


def processed_loss(shape: str, settings: dict[str, Any], noise: torch.Tensor) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(MODEL, Path(scratch) / "model"))
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        processor = tf.AutoImageProcessor.from_pretrained(folder, backend="pil")
    pixels = processor(images(shape), return_tensors="pt").pixel_values
    return float(tf.ViTMAEForPreTraining.from_pretrained(MODEL)(pixels, noise).loss)


def original_checkpoint(noise: torch.Tensor) -> float:
    """Save a training checkpoint as the original release does, and return its loss."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {f"decoder_{key}": value for key, value in sizes.items()}
    config = tf.ViTMAEConfig(
        **sizes, image_size=16, patch_size=4, layer_norm_eps=1e-6, mask_ratio=0.5, norm_pix_loss=True
    )
    model = tf.ViTMAEForPreTraining(config)
    randomise(model)
    renames = [(r"^vit\.(embeddings\.)?|^decoder\.", ""), (r"layers\.", "blocks."), (r"^layernorm\.", "norm.")]
    renames += [(r"patch_embeddings\.projection", "patch_embed.proj"), ("position_embeddings", "pos_embed")]
    state = renamed(stack_qkv(model.state_dict()), renames + RENAMES[-3:])
    args = argparse.Namespace(
        model="mae_vit_tiny", input_size=16, mask_ratio=0.5, norm_pix_loss=True, num_heads=2, decoder_num_heads=2
    )
    torch.save({"model": state, "epoch": 3, "args": args}, OUT / "checkpoint.pth")
    return float(model((to_tensor(images("square")) - MEAN) / STD, noise).loss)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(OUT, ignore_errors=True)
    write_images()
    noise = torch.rand(2, 16)
    np.save(OUT / "noise.npy", noise.numpy())
    cases = [
        {"images": shape, "settings": settings, "loss": processed_loss(shape, settings, noise)}
        for shape, settings in PROCESSORS
    ]
    lines = ",\n".join(json.dumps(case) for case in cases)
    (OUT / "expected.json").write_text(f'{{"checkpoint": {original_checkpoint(noise)}, "processors": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
