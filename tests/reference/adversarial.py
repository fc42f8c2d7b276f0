#!/usr/bin/env python3
"""Write tests/fixtures/adversarial: a small VGG16 and DINO, and ten steps of RAE's whole recipe in PyTorch, in f64.

The decoder and the images are those of tests/fixtures/vision, so run vision.py first.
"""

import json
import math
import re
import shutil
import sys
import tomllib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from vision import BATCH, RENAMES, ROOT, SplitMix, features, latent_noise, load_decoder, renamed, stack_qkv, to_tensor
from vision import OUT as VISION

sys.path.append(str(ROOT / "benchmarks"))
from torch_recipe import Discriminator, Lpips, Recipe, Vit, augment

OUT = VISION.with_name("adversarial")
COMMON = """model.from = "../vision/rae"
data = { train = "../vision/images", augment = false }
train = { steps = 10, batch = 4 }
"""
CONFIGS = {
    # The paper's settings, with every phase inside ten steps.
    "paper": """
optimizer = { lr = 2e-4, final_lr = 2e-5, warmup = 2, epsilon = 1e-4, ema = 0.8 }
lpips = { weight = 1.0, start = 1, vgg = "vgg.safetensors", heads = "heads.pth" }
gan = { weight = 0.75, start = 4 }

[discriminator]
backbone = "dino.safetensors"
start = 2
depths = [0, 2]
kernel = 3
optimizer = { lr = 3e-4, final_lr = 3e-5, warmup = 2, epsilon = 1e-4 }
""",
    # The other side of every choice that RAE's config offers.
    "options": """
lpips = { weight = 0.5, vgg = "vgg.safetensors", heads = "heads.pth" }
gan = { weight = 0.5, start = "1 epoch", max_adaptive_weight = 0.25 }

[optimizer]
lr = 2e-4
final_lr = 2e-5
schedule = "linear"
warmup = 2
warmup_from_zero = false
decay_end = 8
epsilon = 1e-4
weight_decay = 0.1
decay_all = true
clip = 0.1

[discriminator]
backbone = "dino.safetensors"
start = 0
updates = 2
loss = "softplus"
depths = [1]
kernel = 5
groups = 32
spectral_norm = false
augment = 0.7
cutout = 0.3
optimizer = { lr = 3e-4, final_lr = 3e-5, warmup = 2, epsilon = 1e-4 }
""",
}


def named(rng: SplitMix, *names: str) -> SplitMix:
    return rng.fork(*(index for name in names for index in (SplitMix.MASK, *name.encode())))


def uniforms(rng: SplitMix, count: int) -> Tensor:
    return torch.tensor([(rng.draw(rng.seed, index) >> 11) / 2**53 for index in range(count)])


def normals(rng: SplitMix, count: int) -> Tensor:
    draws = torch.tensor([[(b >> 40) + 1, b % 2**24] for b in (rng.draw(rng.seed, i) for i in range(count))]) / 2**24
    return (-2 * draws[:, 0].log()).sqrt() * (math.tau * draws[:, 1]).cos()


def our_name(name: str) -> str:
    return "discriminator.heads." + name.replace("weight_orig", "weight").replace("weight_", "")


def by_tap(value: Tensor, width: int) -> Tensor:
    """Sconce orders a convolution's inputs as [tap, channel], where PyTorch has [channel, tap]."""
    return value.reshape(-1, width, value.numel() // width // (len(value) if value.ndim > 1 else 1)).mT


def draw_heads(heads: nn.Module, width: int) -> None:
    """Give the heads the values that Sconce starts them with."""
    for name, value in heads.state_dict().items():
        rng = named(SplitMix(0), "weights", our_name(name))
        if name.endswith(("_u", "_v")):
            drawn = F.normalize(normals(rng, value.numel()), dim=0)
        elif value.ndim == 3:
            drawn = (2 * uniforms(rng, value.numel()) - 1) * value[0].numel() ** -0.5
        else:
            drawn = torch.full_like(value, float(name.endswith("weight")))
        target = by_tap(value, width) if value.ndim == 3 or name.endswith("_v") else value
        target.copy_(drawn.view(target.shape))


class Optimizer:
    def __init__(self, parameters: Iterable[nn.Parameter], settings: dict[str, Any]) -> None:
        self.parameters, self.settings, self.updates = [p for p in parameters if p.requires_grad], settings, 0
        decay = settings.get("weight_decay", 0)
        self.adamw = torch.optim.AdamW(self.parameters, betas=(0.9, 0.95), eps=settings["epsilon"], weight_decay=decay)

    def step(self) -> Tensor:
        settings, warmup = self.settings, self.settings["warmup"]
        progress = min((self.updates - warmup) / (settings.get("decay_end", 10) - warmup), 1)
        share = 1 - progress if "schedule" in settings else (1 + math.cos(math.pi * progress)) / 2
        rate = settings["final_lr"] + (settings["lr"] - settings["final_lr"]) * share
        if self.updates < warmup:
            rate = settings["lr"] * ((self.updates + 1) / warmup if settings.get("warmup_from_zero", True) else 1)
        self.adamw.param_groups[0]["lr"], self.updates = rate, self.updates + 1
        norm = nn.utils.clip_grad_norm_(self.parameters, settings.get("clip", math.inf))
        self.adamw.step()
        self.adamw.zero_grad()
        return norm


def diffaug(settings: dict[str, Any], step: int, turn: int) -> Callable[[Tensor], Tensor]:
    rng = named(SplitMix(0), "augmentation").fork(step, turn)
    used = (uniforms(rng, 3) < settings.get("augment", 1)).tolist()
    draws = torch.stack([uniforms(rng.fork(image), 7) for image in range(BATCH)], 1)
    return lambda x: augment(x, used, draws, settings.get("cutout", 0))


def train(config: dict[str, Any], lpips: Lpips, dino: Vit, images: Tensor) -> tuple[list[Any], dict[str, Tensor]]:
    """Return each step's figures, and the final weights under Sconce's names."""
    settings, gan, decoder = config["discriminator"], config["gan"], load_decoder("sdpa")
    decoder.decoder_pos_embed.requires_grad_(False)
    shape = settings["depths"], settings["kernel"], settings.get("groups"), settings.get("spectral_norm", True)
    discriminator, width = Discriminator(dino, *shape), dino.cls_token.shape[-1]
    draw_heads(discriminator.heads, width)
    recipe = Recipe(lpips, discriminator, decoder.decoder_pred.weight, lambda: torch.autocast("cpu", enabled=False))
    recipe.lpips_weight, recipe.gan_weight = config["lpips"]["weight"], gan["weight"]
    recipe.max_adaptive_weight = gan.get("max_adaptive_weight", 1e4)
    if settings.get("loss") == "softplus":
        recipe.penalty = lambda margin: F.softplus(-margin)
    optimizer = Optimizer(decoder.parameters(), config["optimizer"])
    head_optimizer = Optimizer(discriminator.heads.parameters(), settings["optimizer"])
    latents = features(tf.AutoModel.from_pretrained(VISION / "rae/encoder").double(), images, 12)

    def take(step: int) -> dict[str, float]:
        noise = torch.stack([latent_noise(step, image, latents[0].numel()) for image in range(BATCH)]).view_as(latents)
        # The four images are one epoch.
        phases = step >= config["lpips"].get("start", 0), step >= int(re.sub(" epoch", "", str(gan["start"])))
        figures = recipe.generator(lambda: decoder(latents + noise), images, diffaug(settings, step, 0), phases)
        figures["grad_norm"] = optimizer.step()
        for update in range(settings.get("updates", 1) if step >= settings["start"] else 0):
            diffaugs = [diffaug(settings, step, 2 * update + turn) for turn in (1, 2)]
            figures |= recipe.critic(lambda: decoder(latents), images, diffaugs)
            figures["discriminator_grad_norm"] = head_optimizer.step()
        return {name: value.item() for name, value in figures.items()}

    steps = [take(step) for step in range(10)]
    trained = {f"decoder.{name}": value for name, value in decoder.named_parameters() if value.requires_grad}
    weights = renamed(stack_qkv(trained), RENAMES)
    for name, value in discriminator.heads.state_dict().items():
        weights[our_name(name)] = by_tap(value, width) if value.ndim == 3 or name.endswith("_v") else value
    return steps, {name: value.flatten().float() for name, value in weights.items()}


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    lpips, dino = Lpips((8, 12, 16, 16, 20)), Vit(64, 32, 3, patch=4, size=12, gelu="tanh")
    for parameter in dino.parameters():
        parameter.add_(torch.randn_like(parameter) / (4 if parameter.ndim in (1, 3) else 10))
    # Stored in 16 bits, to keep the files small.
    lpips, dino = lpips.half(), dino.half()
    save_file({f"features.{name}": x for name, x in lpips.features.state_dict().items()}, OUT / "vgg.safetensors")
    torch.save({f"lin{index}.model.1.weight": x.float() for index, x in enumerate(lpips.heads)}, OUT / "heads.pth")
    save_file(dino.state_dict(), OUT / "dino.safetensors")
    lpips, dino = lpips.double(), dino.double()

    images = to_tensor([Image.open(path) for path in sorted((VISION / "images").iterdir())])
    # An odd side, so that pooling drops a row and a column.
    photos = [Image.open(ROOT / f"assets/photos/{name}.jpg").resize((37, 37)) for name in ("chelsea", "coffee")]
    for index, photo in enumerate(photos):
        photo.save(OUT / f"odd-{index}.png", optimize=True)
    odd = to_tensor(photos)
    expected: dict[str, Any] = {"distances": lpips(images, images.roll(-1, 0)).tolist()}
    expected["odd_distance"] = lpips(odd[:1], odd[1:]).item()
    for name, text in CONFIGS.items():
        (OUT / f"{name}.toml").write_text(COMMON + text.lstrip())
        expected[name], weights = train(tomllib.loads(text), lpips, dino, images)
        if name == "paper":
            save_file(weights, OUT / "paper.safetensors")
    (OUT / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
