#!/usr/bin/env python3
"""Write tests/fixtures/bands: a ViT-MAE for five channels of 16 bits at 12x20, and what PyTorch computes with it."""

import json
import shutil

import numpy as np
import tifffile
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from torchmetrics.functional.image import structural_similarity_index_measure
from vision import BATCH, ROOT, STEPS, randomise, train

OUT = ROOT / "tests/fixtures/bands"
HEIGHT, WIDTH, CHANNELS, PATCH = 12, 20, 5, 4
BLACK, WHITE = 100, 4000
MEAN, STD = [0.4, 0.45, 0.5, 0.55, 0.6], [0.2, 0.3, 0.25, 0.35, 0.15]


def write_images() -> np.ndarray:
    """The same values as arrays in both orders of axes, and as TIFF files of both layouts. Some are past the window."""
    stored = np.random.default_rng(0).integers(0, 4096, (BATCH, 17, 23, CHANNELS), dtype=np.uint16)
    (OUT / "tiff").mkdir(parents=True)
    np.save(OUT / "images.npy", stored)
    np.save(OUT / "channels-first.npy", stored.transpose(0, 3, 1, 2).astype(">i2", order="C"))
    for index, image in enumerate(stored):
        if index % 2:
            planes = image.transpose(2, 0, 1).astype(np.float32)
            tifffile.imwrite(OUT / f"tiff/{index}.tif", planes, photometric="minisblack", planarconfig="separate")
        else:
            tifffile.imwrite(OUT / f"tiff/{index}.tif", image, photometric="minisblack", planarconfig="contig")
    Image.fromarray(stored[0, ..., 0]).save(OUT / "grey.png")
    return stored


def prepare(stored: np.ndarray) -> Tensor:
    unit = ((stored.astype(np.float64) - BLACK) / (WHITE - BLACK)).clip(0, 1).astype(np.float32)
    planes = unit.transpose(0, 3, 1, 2).reshape(-1, *stored.shape[1:3])
    resized = [np.asarray(Image.fromarray(plane).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)) for plane in planes]
    return torch.from_numpy(np.stack(resized)).view(BATCH, CHANNELS, HEIGHT, WIDTH).clamp(0, 1)


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    torch.manual_seed(0)
    images = prepare(write_images())
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    sizes |= {"decoder_hidden_size": 12, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 3}
    sizes |= {"decoder_intermediate_size": 16, "image_size": 16, "patch_size": PATCH, "num_channels": CHANNELS}
    model = tf.ViTMAEForPreTraining(tf.ViTMAEConfig(**sizes, mask_ratio=0.6))
    randomise(model)
    model.save_pretrained(OUT / "mae")
    preprocessor = {"size": {"height": HEIGHT, "width": WIDTH}, "resample": 3, "image_mean": MEAN, "image_std": STD}
    (OUT / "mae/preprocessor_config.json").write_text(json.dumps(preprocessor | {"value_window": [BLACK, WHITE]}))

    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (MEAN, STD))
    pixels, noise = (images - mean) / std, torch.rand(STEPS, BATCH, HEIGHT * WIDTH // PATCH**2)
    np.save(OUT / "noise.npy", noise[0].numpy())
    with torch.no_grad():
        output = model(pixels, noise[0], interpolate_pos_encoding=True)
        patches = torch.where(output.mask.bool()[..., None], output.logits, model.patchify(pixels, True))
        picture = (model.unpatchify(patches, (HEIGHT, WIDTH)) * std + mean).clamp(0, 1)
    ours, theirs = picture.double(), images.double()
    extras = {
        "images": images.permute(0, 2, 3, 1).contiguous(),
        "noise": noise,
        "picture": (BLACK + (WHITE - BLACK) * picture).permute(0, 2, 3, 1).contiguous(),
        "psnr": (-10 * (ours - theirs).square().mean((1, 2, 3)).log10()).mean().float(),
        "ssim": structural_similarity_index_measure(ours, theirs, data_range=1.0).float(),
    }
    results = train(model, lambda step: model(pixels, noise[step], interpolate_pos_encoding=True).loss)
    kept = {name: value for name, value in results.items() if not name.startswith(("weights", "average"))}
    save_file(kept | extras, OUT / "expected.safetensors")


if __name__ == "__main__":
    main()
