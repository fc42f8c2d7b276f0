#!/usr/bin/env python3
"""Write tests/fixtures/latents: a small SigLIP, latent statistics, Fréchet distances by scipy, and LPIPS.

It builds on tests/fixtures/vision and tests/fixtures/adversarial. With --hub, write instead what transformers computes
with the released SigLIP2 and DINOv2.
"""

import argparse
import sys

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from vision import MEAN, ROOT, SIDE, STD, Tensors, features, load_decoder, photo, randomise, to_tensor
from vision import OUT as VISION

sys.path.append(str(ROOT / "benchmarks"))
from torch_recipe import Lpips

OUT = VISION.with_name("latents")
IMAGES, EPSILON = 41, 0.01


def frechet(first: Tensor, second: Tensor) -> Tensor:
    rows = [part.double().numpy() for part in (first, second)]
    a, b = (np.atleast_2d(np.cov(part, rowvar=False)) for part in rows)
    shift = rows[0].mean(0) - rows[1].mean(0)
    return torch.tensor([shift @ shift + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)])


def frechet_cases() -> Tensors:
    def draw(count: int, width: int) -> Tensor:
        return torch.randn(count, width) @ torch.randn(width, width) + 3 * torch.randn(width)

    cases = {"many": (draw(60, 24), draw(45, 24)), "few": (draw(9, 24), draw(13, 24)), "two": (draw(2, 5), draw(2, 5))}
    cases |= {"constant": (draw(20, 6), torch.full((20, 6), 0.3)), "one_feature": (draw(9, 1), draw(9, 1))}
    cases["same"] = (cases["many"][0].clone(), cases["many"][0].clone())
    return {
        f"{case}.{name}": value
        for case, (first, second) in cases.items()
        for name, value in {"first": first, "second": second, "distance": frechet(first, second)}.items()
    }


def siglip_features(model: tf.SiglipModel, images: Tensor, side: int) -> Tensor:
    """Patch features as RAE takes them: the last norm has no gain or offset."""
    tower = model.vision_model
    tower.post_layernorm.weight = tower.post_layernorm.bias = None
    pixels = (F.interpolate(images, side, mode="bicubic") - 0.5) / 0.5
    return tower(pixels, interpolate_pos_encoding=True).last_hidden_state.contiguous()


def siglip() -> Tensors:
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    text = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4, "vocab_size": 4}
    text |= {"bos_token_id": 0, "eos_token_id": 2}
    model = tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config=sizes | {"patch_size": 3, "image_size": 12}))
    randomise(model.vision_model)
    model.save_pretrained(OUT / "siglip")
    images = to_tensor([Image.open(path) for path in sorted((VISION / "images").iterdir())])
    return {f"siglip.{side}": siglip_features(model, images, side) for side in (12, 6)}


def class_features(dinov2: tf.PreTrainedModel, images: list[Image.Image]) -> Tensor:
    side = 16 * dinov2.config.patch_size
    resized = to_tensor([image.resize((side, side), Image.Resampling.BICUBIC) for image in images])
    return dinov2((resized - MEAN) / STD).pooler_output.contiguous()


def load_lpips() -> nn.Module:
    folder = VISION.with_name("adversarial")
    heads = torch.load(folder / "heads.pth")
    weights = {f"heads.{stage}": heads[f"lin{stage}.model.1.weight"] for stage in range(5)}
    lpips = Lpips(tuple(head.shape[1] for head in weights.values()))
    lpips.load_state_dict(weights | load_file(folder / "vgg.safetensors"))
    return lpips


def to_bytes(pictures: Tensor) -> Tensor:
    return (pictures.clamp(0, 1) * 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def rae() -> Tensors:
    """The statistics of some crops, RAE's way into and out of their latents, and the reconstructions' metrics."""
    photos = [photo(name, 64) for name in ("astronaut", "chelsea", "coffee", "rocket")]
    corners = torch.randint(64 - SIDE, (IMAGES, 2)).tolist()
    crops = [photos[index % 4].crop((x, y, x + SIDE, y + SIDE)) for index, (x, y) in enumerate(corners)]
    np.save(OUT / "images.npy", np.stack(crops))
    tokens = features(tf.AutoModel.from_pretrained(VISION / "rae/encoder"), to_tensor(crops), 12)
    latents = tokens.mT.reshape(IMAGES, 16, 4, 4)
    mean, variance = latents.mean(0), latents.var(0, unbiased=False)
    torch.save({"mean": mean, "var": variance}, OUT / "stat.pt")
    torch.save({"mean": None, "var": variance.mean((1, 2), keepdim=True)[None]}, OUT / "stat-by-channel.pt")
    deviation, drawn, decoder = (variance + EPSILON).sqrt(), torch.randn(2, 16, 4, 4), load_decoder("eager")
    found = {
        "standardised": ((latents - mean) / deviation)[:2],
        "standardised_by_channel": (latents / (variance.mean((1, 2), keepdim=True) + EPSILON).sqrt())[:2],
        "drawn": drawn,
    }
    found = {name: value.flatten(2).mT.contiguous() for name, value in found.items()}
    found["decoded"] = to_bytes(decoder((drawn * deviation + mean).flatten(2).mT)).float()

    pictures = [Image.fromarray(picture.numpy()) for picture in to_bytes(decoder(tokens))]
    dinov2 = tf.AutoModel.from_pretrained(VISION / "dinov2")
    found["frechet"] = frechet(class_features(dinov2, crops), class_features(dinov2, pictures)).float()
    return found | {"lpips": load_lpips()(to_tensor(pictures), to_tensor(crops))}


def hub() -> Tensors:
    paths = sorted((VISION.with_name("vision-hub") / "images").iterdir())
    images = [Image.open(path).resize((256, 256), Image.Resampling.BICUBIC) for path in paths]
    model = tf.SiglipModel.from_pretrained("google/siglip2-base-patch16-256")
    return {
        "siglip2": siglip_features(model, to_tensor(images), 256)[:, ::85].contiguous(),
        "dinov2": class_features(tf.AutoModel.from_pretrained("facebook/dinov2-small"), images),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hub", action="store_true")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    OUT.mkdir(exist_ok=True)
    if parser.parse_args().hub:
        return save_file(hub(), OUT / "hub.safetensors")
    save_file(siglip() | rae(), OUT / "expected.safetensors")
    save_file(frechet_cases(), OUT / "frechet.safetensors")


if __name__ == "__main__":
    main()
