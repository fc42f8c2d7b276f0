"""Writes tests/fixtures/qwen3-formats: weights packed and dequantised by each format's makers, and LoRA adapters.

    pip install llama-cpp-python peft && pip install --no-deps autoawq auto-gptq
    python tests/reference/qwen3_formats.py

expected.json has what transformers, or PEFT, makes of each model in f32, as qwen3_models.py describes it.
"""

import copy
import ctypes
import importlib.util
import json
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import qwen3_models as base
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

OUT = base.OUT.with_name("qwen3-formats")
TYPES = gguf.GGMLQuantizationType
MIXED = {
    "token_embd": "Q2_K",
    "output": "Q3_K",
    "attn_q": "Q4_0",
    "attn_k": "Q5_0",
    "attn_v": "Q5_1",
    "attn_output": "Q4_1",
    "ffn_gate": "IQ4_NL",
    "ffn_up": "IQ4_XS",
    "ffn_down": "Q5_K",
}
Tensors = dict[str, torch.Tensor]
# A layer's stored tensors, and its weights as its makers dequantise them.
Packed = tuple[Tensors, torch.Tensor]


def without_package(name: str) -> Any:
    """Import a module, but not the packages around it, which need an older transformers."""
    top, *inner = name.split(".")
    spec = None if top in sys.modules else importlib.util.find_spec(top)
    root = Path(spec.origin).parent if spec and spec.origin else Path(sys.modules[top].__path__[0])
    for depth in range(len(inner)):
        package = types.ModuleType(".".join([top, *inner[:depth]]))
        package.__path__ = [str(root.joinpath(*inner[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def ggml_quantise(values: np.ndarray, kind: Any) -> np.ndarray:
    ggml = ctypes.CDLL(str(Path(llama_cpp.__file__).parent / "lib/libggml-base.so"))
    values = np.ascontiguousarray(values, np.float32)
    blocks = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (values, blocks)]
    sizes = [ctypes.c_int64(size) for size in (0, values.size // values.shape[-1], values.shape[-1])]
    assert ggml.ggml_quantize_chunk(int(kind), *pointers, *sizes, None) == blocks.size
    return blocks


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def uneven_weights(rows: int, columns: int) -> torch.Tensor:
    """Every 16 have a size and a mean of their own, so that a scale in the wrong place shows."""
    size, mean = (torch.rand(rows, columns // 16, 1) for _ in range(2))
    return ((torch.randn(rows, columns // 16, 16) - mean) * size).flatten(1)


def write_blocks() -> None:
    writer = gguf.GGUFWriter(OUT / "blocks.gguf", "none")
    for name in [*MIXED.values(), "Q8_0", "Q4_K", "Q6_K", "TQ2_0"]:
        kind = TYPES[name]
        blocks = ggml_quantise(uneven_weights(2, 256 if name.endswith(("_K", "XS", "2_0")) else 288).numpy(), kind)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
        writer.add_tensor(f"{name}.dequantised", gguf.dequantize(blocks, kind))
    finish(writer)


def requantised(model: Any, tokenizer: Any, name: str, kinds: dict[str, str], **options: Any) -> Any:
    """Write `model` with each matrix in its own type, and return a copy that has those weights."""
    writer = gguf.GGUFWriter(OUT / name, model.config.model_type.replace("_", ""), **options)
    with tempfile.TemporaryDirectory() as folder:
        base.write_gguf(Path(folder) / "f32.gguf", model, tokenizer, "qwen2", TYPES.F32)
        for key, field in gguf.GGUFReader(Path(folder) / "f32.gguf").fields.items():
            if not key.startswith(("GGUF.", "general.")):
                writer.add_key_value(key, field.contents(), *field.types)
    model = copy.deepcopy(model)
    for tensor, view in base.gguf_views(model).items():
        if kind := kinds.get(tensor.split(".")[-2]):
            blocks = ggml_quantise(view.numpy(), TYPES[kind])
            writer.add_tensor(tensor, blocks, raw_dtype=TYPES[kind])
            view.copy_(torch.tensor(gguf.dequantize(blocks, TYPES[kind])))
        else:
            writer.add_tensor(tensor, view.numpy())
    finish(writer)
    return model


def on_grid(weight: torch.Tensor, bits: int, groups: torch.Tensor) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """A layer whose weights are rounded to the nearest code, with the scales and zero points of its `groups`."""
    members = [weight[:, groups == group] for group in groups.unique()]
    scales = torch.stack([2.5 * part.abs().amax(1) / 2**bits for part in members], 1).half().float()
    zeros = torch.randint(2**bits * 3 // 8, 2**bits * 5 // 8 + 1, scales.shape).float()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
    return layer, scales, zeros


def awq(weight: torch.Tensor, size: int) -> Packed:
    layer, scales, zeros = on_grid(weight, 4, torch.arange(weight.shape[1]) // size)
    gemm = without_package("awq.modules.linear.gemm")
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, size, False, scales.T.contiguous(), zeros.T.contiguous())
    return packed.state_dict(), gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T


def gptq(weight: torch.Tensor, size: int, bits: int = 4, desc_act: bool = False) -> Packed:
    rows, columns = weight.shape
    groups = (torch.randperm(columns) if desc_act else torch.arange(columns)) // size
    layer, scales, zeros = on_grid(weight, bits, groups)
    kind = without_package("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed = kind(bits, size, columns, rows, bias=True, weight_dtype=torch.float32)
    packed.pack(layer, scales, zeros, groups.int())
    # Reordered layers are unpacked to the type of their scales.
    values = packed(torch.eye(columns)).T
    return packed.half().state_dict(), values.half().float() if desc_act else values


def fp8(weight: torch.Tensor, block: list[int] | None) -> Packed:
    config = types.SimpleNamespace(weight_block_size=block, scale_fmt="float")
    quantiser = types.SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantiser)._quantize_one("layer.weight", weight).values()
    values = Fp8Dequantize(quantiser)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, values


def save_tensors(tensors: Tensors, name: str) -> None:
    save_file({key: value.clone().contiguous() for key, value in tensors.items()}, OUT / f"{name}.safetensors")


def write_layers() -> None:
    """To save space, only some rows are stored dequantised."""
    small = uneven_weights(32, 256)
    tensors: Tensors = {}
    layers = {
        "awq": awq(small, 128),
        "gptq": gptq(small, 64),
        "gptq8": gptq(small, 128, bits=8),
        "desc_act": gptq(small, 32, desc_act=True),
        "fp8": fp8(uneven_weights(32, 384), [16, 128]),
    }
    for name, (stored, values) in layers.items():
        tensors |= {f"{name}.{key}": value for key, value in stored.items()} | {f"{name}.dequantised": values[::5]}
    save_tensors(tensors, "layers")


def packed_model(model: Any, name: str, pack: Callable[[torch.Tensor], Packed]) -> Any:
    """Write the tensors that replace the blocks' linear layers, and return a copy of `model` that has those weights."""
    model = copy.deepcopy(model)
    tensors: Tensors = {}
    for module, layer in model.named_modules():
        if module.endswith("_proj"):
            stored, values = pack(layer.weight)
            tensors |= {f"{module}.{key}": value for key, value in stored.items()}
            layer.weight.copy_(values)
    save_tensors(tensors, name)
    return model


def adapted(model: Any, name: str, **settings: Any) -> Any:
    """The same settings give the same adapter, on any base of one shape."""
    torch.manual_seed(1)
    model = get_peft_model(copy.deepcopy(model), LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.05 * torch.randn(weight.shape))
    model.peft_config["default"].base_model_name_or_path = "base"
    model.save_pretrained(OUT / name, save_embedding_layers=False)
    (OUT / name / "README.md").unlink()
    return model


@torch.no_grad()
def main() -> None:
    OUT.mkdir(exist_ok=True)
    torch.manual_seed(0)
    write_blocks()
    write_layers()
    tokenizer, smollm = base.make_tokenizer("qwen2"), base.make_tokenizer("smollm")
    tied = AutoModelForCausalLM.from_pretrained(base.OUT / "tied", dtype=torch.float32)
    wide = base.make_model("qwen3", 9, tokenizer, **base.WIDE, tie_word_embeddings=False)
    # A GPU groups experts whose widths are multiples of 64.
    moe = base.make_model("qwen3_moe", 10, tokenizer, **base.SHALLOW, **base.EXPERTS | {"moe_intermediate_size": 64})
    moe_kinds = dict.fromkeys([*MIXED, "ffn_gate_exps", "ffn_up_exps"], "Q4_0") | {"ffn_down_exps": "Q5_1"}
    models = {
        "mixed": requantised(wide, tokenizer, "mixed.gguf", MIXED, split_max_tensors=8),
        "moe": requantised(moe, tokenizer, "moe.gguf", moe_kinds),
        "awq": packed_model(tied, "awq", lambda weight: awq(weight, 32)),
        "gptq": packed_model(tied, "gptq", lambda weight: gptq(weight, 32)),
        # No layer is larger than one block.
        "fp8": packed_model(tied, "fp8", lambda weight: fp8(weight, None)),
    }
    lora = {
        "r": 4,
        "lora_alpha": 8,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head"],
        "rank_pattern": {"v_proj": 3},
        "alpha_pattern": {"^model.layers.1.mlp.down_proj": 2},
        "modules_to_save": ["input_layernorm"],
    }
    models |= {"lora": adapted(tied, "lora", **lora), "lora on awq": adapted(models["awq"], "lora", **lora)}
    expected = {name: base.expectations(model, tokenizer) for name, model in models.items()}
    llama = base.read_gguf(base.OUT / "llama_q8_0.gguf", base.make_model("llama", 7, smollm, **base.SHALLOW))
    llama = adapted(llama, "lora-llama", r=2, target_modules=["q_proj", "k_proj"], modules_to_save=["lm_head"])
    expected["lora-llama"] = base.expectations(llama, smollm)
    raw = {name: [case for case in cases if case["raw"]] for name, cases in expected.items()}
    (OUT / "expected.json").write_text(json.dumps(raw, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
