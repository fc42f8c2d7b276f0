#!/usr/bin/env python3
"""Write tests/fixtures/vision: small ViT-MAE, DINOv2 and RAE models, and what PyTorch computes with them.

Every weight is random, position tables, biases and norms included, so that none can be ignored unnoticed.
With --hub, write instead what transformers computes with three released models on two PNG files.
"""

import argparse
import json
import math
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.models.vit_mae.modeling_vit_mae import ViTMAELayer

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "tests/fixtures/vision"
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
SIDE, BATCH, STEPS = 16, 4, 20
OPTIMIZER = {"lr": 3e-3, "final_lr": 3e-4, "warmup": 4, "betas": [0.9, 0.95], "epsilon": 1e-6}
OPTIMIZER |= {"weight_decay": 0.1, "clip": 0.15, "ema": 0.8}
Tensors = dict[str, Tensor]


def photo(name: str, side: int) -> Image.Image:
    return Image.open(ROOT / f"assets/photos/{name}.jpg").resize((side, side), Image.Resampling.BICUBIC)


def to_tensor(images: list[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2) / 255


def randomise(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and not name.endswith("bias")
        spread = 0.25 if parameter.ndim in (1, 3) else parameter[0].numel() ** -0.5
        parameter.data.normal_(float(is_gain), spread)
        parameter.requires_grad_("pos" not in name)


RENAMES = [
    (r"^vit\.embeddings\.cls_token", "encoder.tokens"),
    (r"^vit\.embeddings\.patch_embeddings\.projection", "encoder.patch_embed"),
    (r"^vit\.layernorm", "encoder.norm"),
    (r"^vit\.layers", "encoder.blocks"),
    (r"decoder_layers", "blocks"),
    (r"mask_token|trainable_cls_token", "token"),
    (r"decoder_pred", "head"),
    (r"decoder_(embed|norm)", r"\1"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.o_proj", "attn.proj"),
]


def stack_qkv(tensors: Tensors) -> Tensors:
    stacked = {name: value for name, value in tensors.items() if not re.search(r"[qkv]_proj", name)}
    for name in (name for name in tensors if "q_proj" in name):
        parts = [tensors[name.replace("q_proj", f"{part}_proj")] for part in "qkv"]
        stacked[name.replace("attention.q_proj", "attn.qkv")] = torch.cat(parts)
    return stacked


def renamed(tensors: Tensors, renames: list[tuple[str, str]]) -> Tensors:
    result = {}
    for name, value in tensors.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        result[name] = value.detach().clone().contiguous()
    return result


def train(model: nn.Module, loss_of: Callable[[int], Tensor]) -> Tensors:
    """Take the first gradient and then STEPS steps, and return the results under Sconce's names."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    settings = argparse.Namespace(**OPTIMIZER)
    groups = [
        {
            "params": [p for p in trained.values() if (p.ndim > 1) == decayed],
            "weight_decay": decayed * settings.weight_decay,
        }
        for decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=tuple(settings.betas), eps=settings.epsilon)
    average = {name: parameter.detach().clone() for name, parameter in trained.items()}
    results, losses, norms = {}, [], []
    for step in range(STEPS):
        cosine = (1 + math.cos(math.pi * (step - settings.warmup) / (STEPS - settings.warmup))) / 2
        rate = settings.final_lr + (settings.lr - settings.final_lr) * cosine
        for group in optimizer.param_groups:
            group["lr"] = settings.lr * (step + 1) / settings.warmup if step < settings.warmup else rate
        optimizer.zero_grad()
        loss = loss_of(step)
        loss.backward()
        if step == 0:
            results["gradient"] = {name: p.grad.clone() for name, p in trained.items()}
        losses.append(loss.detach())
        norms.append(nn.utils.clip_grad_norm_(trained.values(), settings.clip))
        optimizer.step()
        for name, parameter in trained.items():
            average[name].lerp_(parameter.detach(), 1 - settings.ema)
    results |= {"weights": trained, "average": average}
    named = {
        f"{group}.{name}": value.flatten()
        for group, tensors in results.items()
        for name, value in renamed(stack_qkv(tensors), RENAMES).items()
    }
    return named | {"losses": torch.stack(losses), "norms": torch.stack(norms)}


def write_layouts(model: tf.ViTMAEForPreTraining) -> None:
    """The model as this transformers saves it, in memory, as on the Hub, and as the original release has it."""
    model.save_pretrained(OUT / "mae")
    saved, layouts = load_file(OUT / "mae/model.safetensors"), OUT / "mae-layouts"
    assert any("decoder_encoder.layer" in name for name in saved)
    layouts.mkdir()
    save_file(renamed(model.state_dict(), []), layouts / "state-dict.safetensors")
    save_file(renamed(saved, [(r"decoder_encoder\.layer", "decoder_layers")]), layouts / "hub.safetensors")
    renames = [(r"^vit\.(embeddings\.)?|^decoder\.", ""), (r"layers\.", "blocks."), (r"^layernorm\.", "norm.")]
    renames += [
        (r"patch_embeddings\.projection", "patch_embed.proj"),
        ("position_embeddings", "pos_embed"),
        *RENAMES[-3:],
    ]
    original = renamed(stack_qkv(model.state_dict()), renames)
    torch.save({"model": original, "args": argparse.Namespace(epochs=1)}, layouts / "original.pth")
    encoder = {name: value for name, value in original.items() if not re.match("decoder|mask", name)}
    torch.save({"model": encoder}, layouts / "encoder-only.pth")


def mae(images: Tensor) -> None:
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
    sizes |= {"decoder_hidden_size": 24, "decoder_num_hidden_layers": 2, "decoder_num_attention_heads": 3}
    config = tf.ViTMAEConfig(
        **sizes, decoder_intermediate_size=32, image_size=SIDE, patch_size=4, mask_ratio=0.6, norm_pix_loss=True
    )
    model = tf.ViTMAEForPreTraining(config)
    randomise(model)
    write_layouts(model)
    noise, pixels = torch.rand(STEPS, BATCH, 16), (images - MEAN) / STD
    with torch.no_grad():
        output, target = model(pixels, noise[0]), model.patchify(pixels)
        guess = output.logits * (target.var(-1, keepdim=True) + 1e-6).sqrt() + target.mean(-1, keepdim=True)
        picture = model.unpatchify(torch.where(output.mask.bool()[..., None], guess, target)) * STD + MEAN
    extras = {"noise": noise, "picture": picture.clamp(0, 1).permute(0, 2, 3, 1).contiguous() * 255}
    save_file(train(model, lambda step: model(pixels, noise[step]).loss) | extras, OUT / "mae-expected.safetensors")


class SplitMix:
    """Sconce's seeded generator, which the latent noise is drawn from."""

    MASK = 2**64 - 1

    def __init__(self, seed: int) -> None:
        self.seed = self.mix(seed)

    @classmethod
    def mix(cls, bits: int) -> int:
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & cls.MASK
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & cls.MASK
        return bits ^ bits >> 31

    @classmethod
    def draw(cls, seed: int, index: int) -> int:
        return cls.mix(seed + 0x9E3779B97F4A7C15 * (index + 1) & cls.MASK)

    def fork(self, *indices: int) -> "SplitMix":
        return SplitMix(self.draw(~self.seed & self.MASK, indices[0])).fork(*indices[1:]) if indices else self


def latent_noise(step: int, image: int, count: int) -> Tensor:
    rng = SplitMix(0).fork(SplitMix.MASK, *b"training noise", step, image, SplitMix.MASK, *b"latent")
    deviation, seed = 0.8 * (rng.draw(rng.seed, 0) >> 11) / 2**53, rng.draw(rng.seed, 1) % 2**32
    draws = [rng.draw(seed, index) for index in range(count)]
    radii = [math.sqrt(-2 * math.log(((bits >> 40) + 1) / 2**24)) for bits in draws]
    return deviation * torch.tensor(radii) * torch.tensor([math.cos(math.tau * (b % 2**24) / 2**24) for b in draws])


class RaeDecoder(nn.Module):
    def __init__(self, config: tf.ViTMAEConfig, latent: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.decoder_embed = nn.Linear(latent, width)
        self.trainable_cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.decoder_pos_embed = nn.Parameter(torch.empty(1, 17, width))
        self.decoder_layers = nn.ModuleList(ViTMAELayer(config) for _ in range(config.num_hidden_layers))
        self.decoder_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.decoder_pred = nn.Linear(width, 48)

    def forward(self, latents: Tensor) -> Tensor:
        x = torch.cat([self.trainable_cls_token.expand(len(latents), -1, -1), self.decoder_embed(latents)], 1)
        x = x + self.decoder_pos_embed
        for layer in self.decoder_layers:
            x = layer(x)
        patches = self.decoder_pred(self.decoder_norm(x))[:, 1:].view(-1, 4, 4, 4, 4, 3)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, 3, SIDE, SIDE) * STD + MEAN


def decoder_config(attention: str) -> tf.ViTMAEConfig:
    config = tf.ViTMAEConfig(hidden_size=24, num_hidden_layers=2, num_attention_heads=3, intermediate_size=40)
    config._attn_implementation = attention
    return config


def load_decoder(attention: str) -> RaeDecoder:
    """The decoder that `write_rae_files` saved."""
    renames = [(r"attention\.attention\.(.)\w+", r"attention.\1_proj"), ("attention.output.dense", "attention.o_proj")]
    renames += [("intermediate.dense", "mlp.fc1"), ("output.dense", "mlp.fc2")]
    decoder = RaeDecoder(decoder_config(attention), 16)
    decoder.load_state_dict(renamed(torch.load(OUT / "rae/model.pt"), renames))
    return decoder


def features(encoder: tf.PreTrainedModel, images: Tensor, side: int) -> Tensor:
    """Patch features as RAE takes them: the last norm has no gain or offset."""
    encoder.layernorm.weight = encoder.layernorm.bias = None
    pixels = (F.interpolate(images, side, mode="bicubic") - MEAN) / STD
    patches = (side // encoder.config.patch_size) ** 2
    with torch.no_grad():
        if isinstance(encoder, tf.ViTMAEModel):
            encoder.config.mask_ratio = 0.0
            in_order = torch.arange(patches).expand(len(images), -1).float()
            return encoder(pixels, in_order, interpolate_pos_encoding=True).last_hidden_state[:, -patches:]
        return encoder(pixels).last_hidden_state[:, -patches:]


def rae(images: Tensor) -> None:
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 2}
    sizes |= {"patch_size": 3, "image_size": 21}
    encoders = {
        "dinov2": tf.Dinov2Model(tf.Dinov2Config(**sizes)),
        "rae/encoder": tf.Dinov2WithRegistersModel(tf.Dinov2WithRegistersConfig(**sizes, num_register_tokens=2)),
    }
    found = {"features.mae": features(tf.ViTMAEModel.from_pretrained(OUT / "mae"), images, 32).contiguous()}
    for name, encoder in encoders.items():
        randomise(encoder)
        encoder.save_pretrained(OUT / name)
        found[f"features.{name}"] = features(encoder, images, 12).contiguous()

    config = decoder_config("eager")
    model = nn.ModuleDict({"decoder": RaeDecoder(config, 16)})
    randomise(model)
    write_rae_files(model.state_dict(), config)
    latents = found["features.rae/encoder"]

    def loss(step: int) -> Tensor:
        noise = torch.stack([latent_noise(step, image, latents[0].numel()) for image in range(BATCH)])
        return F.l1_loss(model["decoder"](latents + noise.view_as(latents)), images)

    found["clean_loss"] = F.l1_loss(model["decoder"](latents), images).detach()
    save_file(train(model, loss) | found, OUT / "rae-expected.safetensors")


def write_rae_files(state: Tensors, config: tf.ViTMAEConfig) -> None:
    """A released decoder, and a training checkpoint whose average is that decoder."""
    renames = [("q_proj", "attention.query"), ("k_proj", "attention.key"), ("v_proj", "attention.value")]
    renames += [("o_proj", "output.dense"), ("mlp.fc1", "intermediate.dense"), ("mlp.fc2", "output.dense")]
    flat = renamed(state, [*renames, (r"^decoder\.", "")])
    torch.save(flat, OUT / "rae/model.pt")
    halved = {f"module.decoder.{name}": value / 2 for name, value in flat.items()}
    average = {f"_orig_mod.decoder.{name}": value for name, value in flat.items()}
    torch.save({"step": 7, "model": halved, "ema": average, "scheduler": None}, OUT / "rae/training.pt")
    keys = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    settings = {f"decoder_{key}": getattr(config, key) for key in keys} | {"patch_size": "SHOULD BE RELOADED"}
    (OUT / "rae/decoder").mkdir()
    (OUT / "rae/decoder/config.json").write_text(json.dumps(settings))
    params = {"encoder_cls": "Dinov2withNorm", "encoder_config_path": "encoder", "encoder_input_size": 12}
    params |= {"encoder_params": "{'dinov2_path': 'encoder', 'normalize': True}", "decoder_config_path": "decoder"}
    params |= {"decoder_patch_size": 4, "noise_tau": 0.8, "pretrained_decoder_path": "model.pt"}
    lines = "".join(f"    {key}: {value}\n" for key, value in params.items())
    (OUT / "rae/rae.yaml").write_text(f"stage_1:\n  target: stage1.RAE\n  params:\n{lines}")


def hub() -> None:
    out = OUT.with_name("vision-hub")
    (out / "images").mkdir(parents=True, exist_ok=True)
    # Not the model's size, so that its own resizing is tested too.
    images = [Image.open(ROOT / f"assets/photos/{name}.jpg").resize((150, 100)) for name in ("chelsea", "coffee")]
    for index, image in enumerate(images):
        image.save(out / f"images/{index}.png", optimize=True)
    noise = torch.rand(2, 196)
    np.save(out / "noise.npy", noise.numpy())
    pixels = (to_tensor([image.resize((224, 224), Image.Resampling.BILINEAR) for image in images]) - MEAN) / STD
    with torch.no_grad():
        found = {"loss": tf.ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base")(pixels, noise).loss}
    square = to_tensor([image.resize((256, 256), Image.Resampling.BICUBIC) for image in images])
    for name in ("facebook/dinov2-small", "facebook/dinov2-with-registers-small"):
        found[name] = features(tf.AutoModel.from_pretrained(name), square, 224)[:, ::51].contiguous()
    save_file(found, out / "expected.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hub", action="store_true")
    torch.manual_seed(0)
    if parser.parse_args().hub:
        return hub()
    shutil.rmtree(OUT, ignore_errors=True)
    (OUT / "images").mkdir(parents=True)
    images = [photo(name, SIDE) for name in ("astronaut", "chelsea", "coffee", "rocket")]
    for index, image in enumerate(images):
        image.save(OUT / f"images/{index}.png")
    settings = "".join(f"{key} = {value}\n" for key, value in OPTIMIZER.items())
    (OUT / "training.toml").write_text(f"[train]\nsteps = {STEPS}\nbatch = {BATCH}\n\n[optimizer]\n{settings}")
    mae(to_tensor(images))
    rae(to_tensor(images))


if __name__ == "__main__":
    main()
