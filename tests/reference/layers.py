"""Writes tests/fixtures/nn: what PyTorch makes, in f64, of each guarded layer and of a short fit."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

FOLDER = Path(__file__).parents[1] / "fixtures" / "nn"
Shapes = dict[str, tuple[int, ...]]
Inputs = dict[str, Tensor]


def rounded(*shape: int) -> Tensor:
    """Normal values that bf16 and f16 both hold exactly, so that only the arithmetic differs."""
    return (torch.randn(shape, dtype=torch.float64) * 16).round().clamp(-63, 63) / 32


def padding(batch: int, tokens: int) -> Tensor:
    """The first sequence is padded on the left, so with a causal mask some of its queries see nothing."""
    keep = torch.ones(batch, tokens, dtype=torch.bool)
    keep[0, : tokens // 3] = False
    keep[1:, tokens - tokens // 4 :] = False
    return keep


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, padded: bool) -> Tensor:
    visible = torch.ones(q.shape[0], 1, q.shape[2], k.shape[2], dtype=torch.bool)
    if causal:
        visible = visible.tril()
    if padded:
        visible = visible & padding(k.shape[0], k.shape[2])[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, visible)


def self_attention(t: Inputs, masked: bool) -> Tensor:
    q, k, v = F.linear(t["x"], t["qkv.weight"], t["qkv.bias"]).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    context = attend(q, k, v, masked, masked).transpose(1, 2).flatten(2)
    return F.linear(context, t["proj.weight"], t["proj.bias"])


def mlp(t: Inputs) -> Tensor:
    return F.linear(F.gelu(F.linear(t["x"], t["fc1.weight"], t["fc1.bias"])), t["fc2.weight"], t["fc2.bias"])


def residual_attention(t: Inputs) -> Tensor:
    normed = F.layer_norm(t["x"], [16], t["norm.weight"], t["norm.bias"], 1e-5)
    return t["x"] + self_attention(t | {"x": normed}, True)


def residual_mlp(t: Inputs) -> Tensor:
    return t["x"] + mlp(t | {"x": F.rms_norm(t["x"], [16], t["norm.weight"], 1e-5)})


def qkv(queries: int, keys: int, head_dim: int, value_dim: int) -> Shapes:
    return {"x": (2, 1, queries, head_dim), "k": (2, 1, keys, head_dim), "v": (2, 1, keys, value_dim)}


def attention(causal: bool, padded: bool) -> Callable[[Inputs], Tensor]:
    return lambda t: attend(t["x"], t["k"], t["v"], causal, padded)


HIDDEN: Shapes = {"fc1.weight": (40, 16), "fc1.bias": (40,), "fc2.weight": (16, 40), "fc2.bias": (16,)}
PROJECTIONS: Shapes = {"qkv.weight": (48, 16), "qkv.bias": (48,), "proj.weight": (16, 16), "proj.bias": (16,)}
IDS = torch.tensor([[3, 0, 3, 10, 7], [3, 3, 1, 10, 0]])
CASES: dict[str, tuple[Shapes, Callable[[Inputs], Tensor]]] = {
    "linear": (
        {"x": (3, 5, 37), "weight": (19, 37), "bias": (19,)},
        lambda t: F.linear(t["x"], t["weight"], t["bias"]),
    ),
    "matmul": ({"x": (2, 3, 7, 13), "b": (3, 13, 5)}, lambda t: t["x"] @ t["b"]),
    "matmul_transposed": ({"x": (3, 13, 7), "b": (3, 5, 13)}, lambda t: t["x"].mT @ t["b"].mT),
    "conv1d": (
        {"x": (3, 5, 23), "weight": (7, 5, 4), "bias": (7,)},
        lambda t: F.conv1d(t["x"], t["weight"], t["bias"], stride=2, padding=3, dilation=2),
    ),
    "conv1d_depthwise": ({"x": (2, 6, 11), "weight": (6, 1, 3)}, lambda t: F.conv1d(t["x"], t["weight"], groups=6)),
    "conv2d": (
        {"x": (2, 3, 11, 9), "weight": (5, 3, 3, 3), "bias": (5,)},
        lambda t: F.conv2d(t["x"], t["weight"], t["bias"], stride=2, padding=1),
    ),
    "conv2d_grouped": (
        {"x": (2, 4, 7, 10), "weight": (6, 2, 2, 2), "bias": (6,)},
        lambda t: F.conv2d(t["x"], t["weight"], t["bias"], padding=2, dilation=3, groups=2),
    ),
    "attention": (qkv(37, 37, 16, 16), attention(False, False)),
    "attention_causal": (qkv(83, 83, 8, 8), attention(True, False)),
    "attention_padded": (qkv(37, 37, 8, 8), attention(False, True)),
    "attention_causal_padded": (qkv(211, 211, 8, 8), attention(True, True)),
    "attention_odd_heads": (qkv(19, 19, 5, 5), attention(True, True)),
    "attention_across": (qkv(7, 13, 6, 3), attention(True, True)),
    "self_attention": ({"x": (2, 21, 16), **PROJECTIONS}, lambda t: self_attention(t, False)),
    "self_attention_masked": ({"x": (2, 21, 16), **PROJECTIONS}, lambda t: self_attention(t, True)),
    "mlp": ({"x": (3, 7, 16), **HIDDEN}, mlp),
    "layer_norm": (
        {"x": (3, 5, 37), "weight": (37,), "bias": (37,)},
        lambda t: F.layer_norm(t["x"], [37], t["weight"], t["bias"], 1e-5),
    ),
    "layer_norm_wide": ({"x": (2, 1027), "weight": (1027,)}, lambda t: F.layer_norm(t["x"], [1027], t["weight"])),
    "rms_norm": ({"x": (7, 44), "weight": (44,)}, lambda t: F.rms_norm(t["x"], [44], t["weight"], 1e-5)),
    "softmax": ({"x": (3, 37, 5)}, lambda t: t["x"].softmax(1)),
    "gelu": ({"x": (5, 37)}, lambda t: F.gelu(t["x"], approximate="tanh")),
    "gelu_erf": ({"x": (5, 37)}, lambda t: F.gelu(t["x"])),
    "embedding": ({"weight": (11, 13)}, lambda t: F.embedding(IDS, t["weight"])),
    "residual_attention": (
        {"x": (2, 21, 16), "norm.weight": (16,), "norm.bias": (16,), **PROJECTIONS},
        residual_attention,
    ),
    "residual_mlp": ({"x": (3, 7, 16), "norm.weight": (16,), **HIDDEN}, residual_mlp),
}


def layers() -> Inputs:
    tensors: dict[str, torch.Tensor] = {}
    for case, (shapes, layer) in CASES.items():
        inputs = {name: rounded(*shape).requires_grad_() for name, shape in shapes.items()}
        output = layer(inputs)
        upstream = rounded(*output.shape)
        gradients = torch.autograd.grad(output, list(inputs.values()), upstream)
        tensors |= {f"{case}.output": output.float(), f"{case}.upstream": upstream.bfloat16()}
        for (name, value), gradient in zip(inputs.items(), gradients, strict=True):
            tensors |= {f"{case}.input.{name}": value.bfloat16(), f"{case}.grad.{name}": gradient.float()}
    return tensors


def fit() -> Inputs:
    """Twelve steps on all of 21 samples, with a linear warm-up and decay, clipping, weight decay and an average."""
    shapes: Shapes = {"fc1.weight": (8, 4), "fc1.bias": (8,), "fc2.weight": (4, 8), "fc2.bias": (4,)}
    weights = {name: rounded(*shape).requires_grad_() for name, shape in shapes.items()}
    x, y, val_x, val_y = rounded(21, 4), rounded(21, 4), rounded(9, 4), rounded(9, 4)
    tensors = {"x": x, "y": y, "val_x": val_x, "val_y": val_y}
    average = {name: weight.detach().clone() for name, weight in weights.items()}
    tensors |= {f"first.{name}": weight.clone() for name, weight in average.items()}
    groups = [
        {"params": [weight for weight in weights.values() if weight.dim() == rank], "weight_decay": decay}
        for rank, decay in [(2, 0.1), (1, 0.0)]
    ]
    optimizer, losses = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for step in range(12):
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * min((step + 1) / 2, 1 - max(step - 2, 0) / 10)
        loss = F.mse_loss(mlp(weights | {"x": x}), y)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.3)
        optimizer.step()
        losses.append(loss.detach())
        for name, weight in weights.items():
            average[name].lerp_(weight.detach(), 0.5)
    predicted, real = 8 * mlp(average | {"x": val_x}) + 15, 8 * val_y + 15
    errors = predicted - real
    r2 = (1 - errors.square().sum(0) / (real - real.mean(0)).square().sum(0)).mean()
    tensors |= {
        "losses": torch.stack(losses),
        "figures": torch.stack([errors.square().mean(), errors.abs().mean(), r2]),
    }
    tensors |= {f"average.{name}": weight for name, weight in average.items()}
    return {name: tensor.float() for name, tensor in tensors.items()}


def main() -> None:
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    for name, tensors in [("layers", layers()), ("fit", fit())]:
        save_file({key: value.detach().contiguous() for key, value in tensors.items()}, FOLDER / f"{name}.safetensors")


if __name__ == "__main__":
    main()
