"""Writes tests/fixtures/qwen3: tiny random models in the real file layouts, and what transformers makes of them.

    python tests/reference/qwen3_models.py [PATH/TO/llama-quantize]

expected.json maps each model to four prompts with greedy tokens and log-probabilities, computed in f32. A quantised
model is computed from its dequantised weights, so activations are never quantised. Prompts are drawn until no step
is a near tie, an EOS, or a logit without a token.
"""

import copy
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import gguf
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig, PreTrainedTokenizerFast

OUT = Path(__file__).parents[1] / "fixtures" / "qwen3"
NEW_TOKENS = 12
MIN_MARGIN = 0.05
VOCAB_SIZE = 320
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
USER_DEFINED = ["<think>", "</think>"]
WORDS = "the lamp on the wall gives a warm light and then the night is not so long in this little room 12 é 灯".split()
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{% for tool in tools or [] %}{{ '<|im_start|>tool\\n' + tool | tojson + eos_token + '\\n' }}{% endfor %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think></think>' }}{% endif %}{% endif %}"
)
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
SHALLOW = SMALL | {"num_hidden_layers": 1}
# As in Qwen3, heads times head_dim is not the width.
BASE = SMALL | {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
# K-quants need inner dimensions of 256.
WIDE = SHALLOW | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


def make_tokenizer(pre: str) -> Any:
    core = Tokenizer(models.BPE())
    if pre == "qwen2":
        core.normalizer = normalizers.NFC()
        first = pre_tokenizers.Split(Regex(QWEN2_SPLIT), "isolated")
    else:
        first = pre_tokenizers.Digits(individual_digits=True)
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre == "smollm")
    core.pre_tokenizer = pre_tokenizers.Sequence([first, byte_level])
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([" ".join(WORDS)], trainer)
    core.add_special_tokens(CONTROL)
    core.add_tokens([AddedToken(token, normalized=False) for token in USER_DEFINED])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=TEMPLATE
    )


def make_model(kind: str, seed: int, tokenizer: Any, **settings: Any) -> Any:
    """An f32 model whose weights are exact in bf16."""
    end_of_text, _, end_of_turn = tokenizer.convert_tokens_to_ids(CONTROL)
    common = {
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 2,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_turn,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **common | settings)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        gain = 3.0 if "embed_tokens" in name or "lm_head" in name else 1.5
        values = 1 + 0.25 * noise if weight.ndim == 1 else noise * gain / weight.shape[-1] ** 0.5
        # Sharper attention makes the output depend more on positions.
        weight.copy_((2 * values if "q_norm" in name else values).bfloat16())
    model.generation_config = GenerationConfig(
        do_sample=True,
        temperature=0.6,
        top_k=20,
        top_p=0.95,
        eos_token_id=[end_of_turn, end_of_text],
        pad_token_id=end_of_text,
    )
    return model


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def save(model: Any, tokenizer: Any, name: str, **options: Any) -> None:
    # A copy, because casting would also round the rotary frequencies.
    copy.deepcopy(model).bfloat16().save_pretrained(OUT / name, **options)
    save_tokenizer(tokenizer, OUT / name)


def greedy(model: Any, prompt: list[int], new_tokens: int) -> dict[str, Any]:
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=new_tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(output.logits).log_softmax(-1).topk(2).values
    return {
        "prompt_tokens": prompt,
        "tokens": output.sequences[0, len(prompt) :].tolist(),
        "logprobs": [round(value, 6) for value in best[:, 0].tolist()],
        "min_margin": round((best[:, 0] - best[:, 1]).min().item(), 4),
    }


def expectations(model: Any, tokenizer: Any) -> list[dict[str, Any]]:
    rng = random.Random(0)
    cases = []
    for words, raw in [(1, True), (7, True), (100, True), (16, False)]:
        for _ in range(400):
            prompt = " ".join(rng.choices(WORDS, k=words))
            chat = [{"role": "user", "content": prompt}]
            text = prompt if raw else tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            case = greedy(model, tokenizer.encode(text), NEW_TOKENS)
            tokens = case["tokens"]
            ordinary = max(tokens) < tokenizer.convert_tokens_to_ids(CONTROL[0])
            if ordinary and case["min_margin"] >= MIN_MARGIN and len(set(tokens)) > NEW_TOKENS // 3:
                cases.append({"prompt": prompt, "raw": raw, **case, "text": tokenizer.decode(tokens)})
                break
        else:
            raise RuntimeError(f"no prompt of {words} words is free of near ties")
    return cases


def dequantise_4bit(packed: torch.Tensor, state: Any) -> torch.Tensor:
    state = copy.deepcopy(state)
    state.dtype = torch.float32
    return bnb.functional.dequantize_4bit(packed, state)


def copy_dequantised(quantised: Any, model: Any) -> Any:
    """A copy of `model` with the weights that bitsandbytes holds in `quantised`."""
    model = copy.deepcopy(model)
    for name, module in quantised.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            weight = dequantise_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, bnb.nn.Linear8bitLt):
            weight = bnb.functional.int8_vectorwise_dequant(module.weight.data, module.state_dict()["SCB"])
        else:
            continue
        model.get_submodule(name).weight.copy_(weight)
    return model


def quantise_tied(model: Any, tokenizer: Any, name: str | None, **scheme: Any) -> Any:
    quantised = AutoModelForCausalLM.from_pretrained(
        OUT / "tied", quantization_config=BitsAndBytesConfig(**scheme), device_map="cpu", dtype=torch.bfloat16
    )
    if name:
        quantised.save_pretrained(OUT / name)
        save_tokenizer(tokenizer, OUT / name)
    return copy_dequantised(quantised, model)


def write_quantised_tensor() -> None:
    """More than 256 blocks, so that double quantisation has two outer blocks. One block is all zeros."""
    generator = torch.Generator().manual_seed(0)
    weight = (torch.randn(130, 128, generator=generator) * torch.rand(130, 1, generator=generator)).bfloat16()
    weight[1, :64] = 0
    # To save space, only these rows are stored dequantised.
    rows = torch.tensor([0, 1, 2, 127, 128, 129])
    tensors = {"weight": weight, "rows": rows}
    for name, kind, nested in [("nf4", "nf4", False), ("nf4_double", "nf4", True), ("fp4", "fp4", False)]:
        packed, state = bnb.functional.quantize_4bit(weight, blocksize=64, quant_type=kind, compress_statistics=nested)
        tensors |= {f"{name}.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
        tensors |= {f"{name}.weight": packed, f"{name}.dequantised": dequantise_4bit(packed, state)[rows]}
    codes, maxima, _ = bnb.functional.int8_vectorwise_quant(weight.half())
    dequantised = bnb.functional.int8_vectorwise_dequant(codes, maxima)[rows]
    tensors |= {"int8.weight": codes, "int8.SCB": maxima, "int8.dequantised": dequantised}
    save_file({key: value.clone().contiguous() for key, value in tensors.items()}, OUT / "bitsandbytes.safetensors")


def gguf_views(model: Any) -> dict[str, torch.Tensor]:
    """Views of the model's weights, by their GGUF names, whose elements come in GGUF's order."""
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    views = {}
    for name, weight in model.named_parameters():
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if name.endswith("experts.gate_up_proj"):
            views[f"{block}.ffn_gate_exps.weight"], views[f"{block}.ffn_up_exps.weight"] = weight.chunk(2, dim=1)
        elif name.endswith("experts.down_proj"):
            views[f"{block}.ffn_down_exps.weight"] = weight
        elif name.endswith("mlp.gate.weight"):
            views[f"{block}.ffn_gate_inp.weight"] = weight
        else:
            if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp rotates neighbouring pairs in Llama, so each head's two halves are interleaved.
                weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2)
            views[names.get_name(name, try_suffixes=[".weight"])] = weight
    return views


def write_gguf(path: Path, model: Any, tokenizer: Any, pre: str, kind: Any) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type.replace("_", ""))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = dict.fromkeys(CONTROL, gguf.TokenType.CONTROL) | dict.fromkeys(USER_DEFINED, gguf.TokenType.USER_DEFINED)
    padding = [f"[PAD{index}]" for index in range(len(tokens), VOCAB_SIZE)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens + padding)
    types = [added.get(token, gguf.TokenType.NORMAL) for token in tokens]
    writer.add_token_types(types + [gguf.TokenType.UNUSED] * len(padding))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)

    for name, view in gguf_views(model).items():
        values = (view.flatten(0, 2) if view.ndim == 4 else view).contiguous().numpy()
        if view.ndim == 1 or "gate_inp" in name:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(path: Path, model: Any) -> Any:
    """A copy of `model` with the file's weights, dequantised."""
    model = copy.deepcopy(model)
    views = gguf_views(model)
    for tensor in gguf.GGUFReader(path).tensors:
        view = views.pop(tensor.name)
        view.copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).view(view.shape))
    assert not views
    return model


@torch.no_grad()
def main() -> None:
    llama_quantize = sys.argv[1] if len(sys.argv) > 1 else "llama-quantize"
    OUT.mkdir(parents=True, exist_ok=True)
    tokenizers = {pre: make_tokenizer(pre) for pre in ["qwen2", "smollm"]}
    tokenizer = tokenizers["qwen2"]
    references = {
        "tied": make_model("qwen3", 1, tokenizer, **BASE),
        "untied": make_model("qwen3", 2, tokenizer, **SMALL, tie_word_embeddings=False),
        "yarn": make_model("qwen3", 3, tokenizer, **SMALL, rope_parameters=YARN, max_position_embeddings=512),
        "moe": make_model("qwen3_moe", 4, tokenizer, **SMALL, **EXPERTS, mlp_only_layers=[0]),
    }
    for name, model in references.items():
        save(model, tokenizer, name, max_shard_size="100KB" if name == "untied" else "1GB")

    tied = references["tied"]
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    references["nf4"] = quantise_tied(tied, tokenizer, "nf4", **nf4, bnb_4bit_use_double_quant=True)
    references["fp4"] = quantise_tied(tied, tokenizer, "fp4", load_in_4bit=True)
    references["int8"] = quantise_tied(tied, tokenizer, "int8", load_in_8bit=True)
    references["tied --quant nf4"] = quantise_tied(tied, tokenizer, None, **nf4)
    write_quantised_tensor()
    expected = {name: expectations(model, tokenizer) for name, model in references.items()}

    types = gguf.GGMLQuantizationType
    for name, model, pre, kind in [
        ("bf16.gguf", make_model("qwen3", 5, tokenizer, **SHALLOW), "qwen2", types.BF16),
        ("q8_0.gguf", references["untied"], "qwen2", types.Q8_0),
        ("moe_q8_0.gguf", make_model("qwen3_moe", 6, tokenizer, **SHALLOW, **EXPERTS), "qwen2", types.Q8_0),
        ("llama_q8_0.gguf", make_model("llama", 7, tokenizers["smollm"], **SHALLOW), "smollm", types.Q8_0),
    ]:
        write_gguf(OUT / name, model, tokenizers[pre], pre, kind)
        expected[name] = expectations(read_gguf(OUT / name, model), tokenizers[pre])
    wide = make_model("qwen3", 8, tokenizer, **WIDE)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder) / "bf16.gguf", OUT / "q4_k_m.gguf"
        write_gguf(source, wide, tokenizer, "qwen2", types.BF16)
        subprocess.run([llama_quantize, str(source), str(target), "Q4_K_M", "1"], check=True, capture_output=True)
    assert {tensor.tensor_type for tensor in gguf.GGUFReader(target).tensors} == {types.F32, types.Q4_K, types.Q6_K}
    expected[target.name] = expectations(read_gguf(target, wide), tokenizer)
    (OUT / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
