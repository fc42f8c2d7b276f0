#!/usr/bin/env python3
"""Write tests/fixtures/encoders: small ViT, CLIP, DINOv2-giant and DINOv3 encoders, and their latents in transformers.

With --hub, write instead the latents of two released encoders.
"""

import argparse
import json
import shutil
from typing import Any

import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from vision import MEAN, ROOT, STD, RaeDecoder, Tensors, randomise, to_tensor

OUT = ROOT / "tests/fixtures/encoders"
SIZES: dict[str, Any] = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
SIZES |= {"patch_size": 3, "image_size": 9}
TEXT = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 4, "vocab_size": 8}
HALF = torch.full((3, 1, 1), 0.5)
CLIP_STATISTICS = [
    torch.tensor(x).view(3, 1, 1) for x in (tf.CLIPImageProcessor.image_mean, tf.CLIPImageProcessor.image_std)
]


def models() -> dict[str, tuple[nn.Module, list[Tensor]]]:
    """Each model, with the mean and deviation that its family takes."""
    plain = SIZES | {"intermediate_size": 24}
    gated = {"use_gated_mlp": True, "hidden_act": "silu", "query_bias": False, "value_bias": False, "rope_theta": 50.0}
    return {
        "vit": (tf.ViTForImageClassification(tf.ViTConfig(**plain)), [HALF, HALF]),
        "clip": (tf.CLIPModel(tf.CLIPConfig(vision_config=plain, text_config=TEXT, projection_dim=4)), CLIP_STATISTICS),
        "clip-gelu": (tf.CLIPVisionModel(tf.CLIPVisionConfig(**plain, hidden_act="gelu")), CLIP_STATISTICS),
        "dinov2-giant": (tf.Dinov2Model(tf.Dinov2Config(**SIZES, use_swiglu_ffn=True, mlp_ratio=2)), [MEAN, STD]),
        "dinov3": (tf.DINOv3ViTModel(tf.DINOv3ViTConfig(**plain, num_register_tokens=4)), [MEAN, STD]),
        "dinov3-gated": (tf.DINOv3ViTModel(tf.DINOv3ViTConfig(**plain, **gated)), [MEAN, STD]),
    }


def block_outputs(model: nn.Module, pixels: Tensor) -> list[Tensor]:
    """Each block's patch tokens after a norm without gain or offset, as `[batch, width, rows, columns]`."""
    tower = getattr(model, "vit", None) or getattr(model, "vision_model", model)
    config, outputs = tower.config, []
    blocks = next(module for module in tower.modules() if isinstance(module, nn.ModuleList))
    hooks = [block.register_forward_hook(lambda _, __, output: outputs.append(output)) for block in blocks]
    tower(pixels, **({} if "dino" in config.model_type else {"interpolate_pos_encoding": True}))
    for hook in hooks:
        hook.remove()
    rows, columns = (side // config.patch_size for side in pixels.shape[2:])
    normed = [F.layer_norm(x[:, -rows * columns :], x.shape[-1:], eps=config.layer_norm_eps) for x in outputs]
    return [x.transpose(1, 2).unflatten(2, (rows, columns)).contiguous() for x in normed]


def averaged(outputs: list[Tensor], blocks: list[int]) -> Tensor:
    return torch.stack([outputs[block] for block in blocks]).mean(0)


def rae_v2(outputs: list[Tensor]) -> Tensors:
    """RAEv2's latents of `dinov3mls[layers=0.2]`, and what the small RAE's decoder draws from them there."""
    latents = averaged(outputs, [0, 2]) + outputs[2].mean((2, 3), keepdim=True)
    folder = ROOT / "tests/fixtures/vision/rae"
    stored = json.loads((folder / "decoder/config.json").read_text())
    sizes = {key.removeprefix("decoder_"): value for key, value in stored.items() if key.startswith("decoder_")}
    config = tf.ViTMAEConfig(**sizes)
    config._attn_implementation = "eager"
    decoder = RaeDecoder(config, 16)
    weights = torch.load(folder / "model.pt", map_location="cpu")
    renames = {"attention.attention.query": "attention.q_proj", "attention.attention.key": "attention.k_proj"}
    renames |= {"attention.attention.value": "attention.v_proj", "attention.output.dense": "attention.o_proj"}
    renames |= {"intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"}
    for theirs, ours in renames.items():
        weights = {name.replace(theirs, ours): value for name, value in weights.items()}
    decoder.load_state_dict(weights)
    # RAEv2 does not undo the encoder's normalisation.
    picture = (decoder(latents.flatten(2).transpose(1, 2)) - MEAN) / STD
    return {"v2.latents": latents, "v2.picture": (255 * picture.clamp(0, 1)).permute(0, 2, 3, 1).contiguous()}


def small() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    torch.manual_seed(0)
    images = to_tensor([Image.open(path) for path in sorted((ROOT / "tests/fixtures/vision/images").glob("*.png"))])
    square = F.interpolate(images, (12, 12), mode="bicubic")
    # The centre of each picture, for a decoder of patch 4 at 8x16.
    wide = F.interpolate(images[:, :, 4:12], (6, 12), mode="bicubic")
    expected: dict[str, Tensor] = {}
    for name, (model, (mean, std)) in models().items():
        # CLIP's temperature has no axes, which `randomise` does not take.
        randomise(getattr(model.eval(), "vision_model", model))
        model.save_pretrained(OUT / name)
        outputs = block_outputs(model, (square - mean) / std)
        expected |= {f"{name}.16": outputs[-1], f"{name}.8x16": block_outputs(model, (wide - mean) / std)[-1]}
        expected[f"{name}.averaged"] = averaged(outputs, [0, 1])
        if name == "dinov3":
            expected |= rae_v2(outputs)
    save_file(expected, OUT / "expected.safetensors")


def released() -> None:
    paths = sorted((ROOT / "tests/fixtures/vision-hub/images").glob("*.png"))[:2]
    images = to_tensor([Image.open(path).convert("RGB").resize((256, 256), Image.Resampling.BICUBIC) for path in paths])
    vit = block_outputs(tf.ViTModel.from_pretrained("google/vit-base-patch16-224"), (images - 0.5) / 0.5)
    pixels = (F.interpolate(images, (224, 224), mode="bicubic") - MEAN) / STD
    dinov2 = block_outputs(tf.Dinov2Model.from_pretrained("facebook/dinov2-small"), pixels)
    expected = {"vit": vit[-1], "dinov2.averaged": averaged(dinov2, [2, 5, 8, 11])}
    save_file({name: x.flatten()[::97].contiguous() for name, x in expected.items()}, OUT / "hub.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hub", action="store_true")
    with torch.no_grad():
        released() if parser.parse_args().hub else small()
