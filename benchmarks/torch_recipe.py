"""RAE's whole training step in PyTorch: L1, LPIPS, and a discriminator on DINO with DiffAug and the adaptive weight.

`torch_peer.py recipe` times this step, and `tests/reference/adversarial.py` takes Sconce's expected values from it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VGG16_WIDTHS, VGG16_DEPTHS = (64, 128, 256, 512, 512), (2, 2, 3, 3, 3)


def imagenet(pictures: Tensor) -> Tensor:
    """From a scale of 0 to 1 to the one that VGG16, DINO and DINOv2 take."""
    mean, std = pictures.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (pictures - mean) / std


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.proj = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class VitBlock(nn.Module):
    def __init__(self, width: int, mlp: int, heads: int, gelu: str = "none") -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn, self.gelu = Attention(width, heads), gelu
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, mlp), "fc2": nn.Linear(mlp, width)})

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x)), approximate=self.gelu))


class Vit(nn.Module):
    """An encoder under the names of DINO's release. It returns the patches' stream after every block."""

    def __init__(self, width: int, mlp: int, layers: int, patch: int, size: int, gelu: str) -> None:
        super().__init__()
        self.size, self.patch_embed = size, nn.ModuleDict({"proj": nn.Conv2d(3, width, patch, patch)})
        self.cls_token = nn.Parameter(torch.randn(1, 1, width) / 50)
        self.pos_embed = nn.Parameter(torch.randn(1, 1 + (size // patch) ** 2, width) / 50)
        self.blocks = nn.ModuleList(VitBlock(width, mlp, width // 64, gelu) for _ in range(layers))
        self.norm = nn.LayerNorm(width, 1e-6)
        self.requires_grad_(False)

    def forward(self, pictures: Tensor, resize: str) -> list[Tensor]:
        patches = self.patch_embed["proj"](imagenet(F.interpolate(pictures, self.size, mode=resize))).flatten(2).mT
        x, streams = torch.cat([self.cls_token.expand(len(patches), -1, -1), patches], 1) + self.pos_embed, []
        for block in self.blocks:
            x = block(x)
            streams.append(x[:, 1:])
        return streams


class Lpips(nn.Module):
    """`features` is numbered as torchvision's VGG16."""

    def __init__(self, widths: tuple[int, ...] = VGG16_WIDTHS) -> None:
        super().__init__()
        self.features, self.ends, inputs = nn.Sequential(), [], 3
        for width, depth in zip(widths, VGG16_DEPTHS, strict=True):
            for _ in range(depth):
                convolution, inputs = nn.Conv2d(inputs, width, 3, padding=1), width
                nn.init.kaiming_normal_(convolution.weight)
                self.features.extend([convolution, nn.ReLU(inplace=True)])
            self.ends.append(len(self.features))
            self.features.append(nn.MaxPool2d(2))
        self.heads = nn.ParameterList(torch.rand(1, width, 1, 1) for width in widths)
        self.requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """The distance of each pair of pictures on a scale of 0 to 1."""
        pair, total = [imagenet(first), imagenet(second)], first.new_zeros(len(first))
        for start, end, head in zip([0, *self.ends], self.ends, self.heads, strict=False):
            pair = [self.features[start:end](x) for x in pair]
            a, b = (x / (x.norm(dim=1, keepdim=True) + 1e-10) for x in pair)
            total = total + F.conv2d((a - b) ** 2, head).mean((1, 2, 3))
        return total


class Head(nn.Module):
    def __init__(self, width: int, kernel: int, groups: int, spectral_norm: bool) -> None:
        super().__init__()

        def convolution(outputs: int, size: int) -> nn.Module:
            layer = nn.Conv1d(width, outputs, size, padding=size // 2, padding_mode="circular")
            return nn.utils.spectral_norm(layer) if spectral_norm else layer

        self.conv1, self.conv2, self.logits = convolution(width, 1), convolution(width, kernel), convolution(1, 1)
        self.norm1, self.norm2 = nn.GroupNorm(groups, width, 1e-6), nn.GroupNorm(groups, width, 1e-6)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = F.leaky_relu(self.norm1(self.conv1(tokens.mT)), 0.2)
        return self.logits((hidden + F.leaky_relu(self.norm2(self.conv2(hidden)), 0.2)) * 0.5**0.5).flatten(1)


def augment(x: Tensor, used: list[bool], draws: Tensor, cutout: float) -> Tensor:
    """DiffAug on a scale of -1 to 1. `used` picks the shift, colour and cut-out, and `draws` is [7, batch] uniforms."""
    side, (down, right, brightness, saturation, contrast, top, left) = x.shape[-1], draws[..., None, None, None]
    lines = torch.arange(side, device=x.device)
    if used[0]:
        reach = round(side / 8)
        rows, columns = ((draw * (2 * reach + 1)).long() for draw in (down, right))
        x = F.pad(x, [reach] * 4)
        x = x.gather(2, (rows + lines[:, None]).expand(-1, 3, -1, x.shape[-1]))
        x = x.gather(3, (columns + lines).expand(-1, 3, side, -1))
    if used[1]:
        x = x + brightness - 0.5
        x = torch.lerp(x.mean(1, keepdim=True), x, 2 * saturation)
        x = torch.lerp(x.mean((1, 2, 3), keepdim=True), x, contrast + 0.5)
    if used[2] and (size := round(side * cutout)):
        rows, columns = ((draw * (side + 1 - size % 2)).long() - size // 2 for draw in (top, left))
        rows, columns = lines[:, None] - rows, lines - columns
        x = x * ~((rows >= 0) & (rows < size) & (columns >= 0) & (columns < size))
    return x


class Discriminator(nn.Module):
    def __init__(self, dino: Vit, depths: list[int], kernel: int, groups: int | None, spectral_norm: bool) -> None:
        super().__init__()
        self.dino, self.depths, width = dino, [-1, *depths], dino.cls_token.shape[-1]
        self.heads = nn.ModuleList(Head(width, kernel, groups or width, spectral_norm) for _ in self.depths)

    def forward(self, x: Tensor) -> Tensor:
        streams = self.dino((x + 1) / 2, "bilinear")
        return torch.cat([head(streams[depth]) for head, depth in zip(self.heads, self.depths, strict=True)], 1)


@dataclass
class Recipe:
    """The two halves of a step. Each leaves gradients for the caller's optimiser, and returns its figures."""

    lpips: Lpips
    discriminator: Discriminator
    last_layer: Tensor
    autocast: Callable[[], torch.autocast]
    lpips_weight: float = 1.0
    gan_weight: float = 0.75
    max_adaptive_weight: float = 1e4
    penalty: Callable[[Tensor], Tensor] = lambda margin: F.relu(1 - margin)

    def generator(
        self,
        reconstruct: Callable[[], Tensor],
        images: Tensor,
        diffaug: Callable[[Tensor], Tensor],
        phases: tuple[bool, bool] = (True, True),
    ) -> dict[str, Tensor]:
        self.discriminator.eval().requires_grad_(False)
        with self.autocast():
            pictures = reconstruct()
            figures = {"pixel_loss": F.l1_loss(pictures, images)}
            loss = figures["pixel_loss"]
            if phases[0]:
                figures["lpips"] = self.lpips(pictures, images).mean()
                loss = loss + self.lpips_weight * figures["lpips"]
            if phases[1]:
                figures["gan_loss"] = -self.discriminator(diffaug(2 * pictures - 1)).mean()
        if phases[1]:
            pulls = [
                torch.autograd.grad(term, self.last_layer, retain_graph=True) for term in (loss, figures["gan_loss"])
            ]
            weight = (pulls[0][0].norm() / (pulls[1][0].norm() + 1e-6)).clamp(max=self.max_adaptive_weight)
            figures["adaptive_weight"], loss = weight, loss + self.gan_weight * weight * figures["gan_loss"]
        loss.backward()
        return figures | {"loss": loss}

    def critic(
        self, reconstruct: Callable[[], Tensor], images: Tensor, diffaugs: list[Callable[[Tensor], Tensor]]
    ) -> dict[str, Tensor]:
        self.discriminator.train().heads.requires_grad_(True)
        with self.autocast():
            with torch.no_grad():
                rounded = (reconstruct().clamp(0, 1) * 255).round() / 255
            fake = self.discriminator(diffaugs[0](2 * rounded - 1))
            real = self.discriminator(diffaugs[1](2 * images - 1))
            loss = (self.penalty(real).mean() + self.penalty(-fake).mean()) / 2
        loss.backward()
        return {"discriminator_loss": loss, "real_logit": real.mean(), "fake_logit": fake.mean()}
