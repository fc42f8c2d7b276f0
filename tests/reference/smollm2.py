"""Writes tests/fixtures/smollm2/expected.json: SmolLM2's greedy tokens, log-probabilities and perplexities.

    python tests/reference/smollm2.py

Everything that bitsandbytes does not quantise is computed in f32.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from qwen3_models import copy_dequantised, greedy
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT = Path(__file__).parents[1] / "fixtures" / "smollm2"
WINDOW = 512
WINDOWING = (
    "The whole file is tokenised with no template and no BOS, and cut into consecutive windows that do not overlap; "
    "the last is shorter. Each window starts at position 0, and its first token is not scored. "
    "Perplexity is exp of the mean negative log-likelihood over all scored tokens."
)


def load(**scheme: Any) -> Any:
    options = {"quantization_config": BitsAndBytesConfig(**scheme)} if scheme else {}
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, device_map="cpu", **options).eval()


def perplexity(model: Any, windows: tuple[torch.Tensor, ...]) -> float:
    losses = [
        torch.nn.functional.cross_entropy(model(w[None]).logits[0, :-1], w[1:], reduction="none") for w in windows
    ]
    return round(math.exp(torch.cat(losses).double().mean().item()), 5)


@torch.no_grad()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    as_published = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))

    def encode(text: str) -> list[int]:
        ids = tokenizer.encode(text)
        assert ids == as_published.encode(text).ids
        return ids

    model = load()
    cases = []
    for prompt, raw in [("The three primary colours are", True), ("What is the capital of France?", False)]:
        chat = [{"role": "user", "content": prompt}]
        text = prompt if raw else tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        case = greedy(model, encode(text), 16)
        reply = tokenizer.decode(case["tokens"], skip_special_tokens=True)
        cases.append({"prompt": prompt, "raw": raw, **case, "text": reply})

    ids = torch.tensor(encode((OUT / "perplexity.txt").read_text()))
    windows = ids.split(WINDOW)
    figures = {"f32": perplexity(model, windows)}
    nf4 = load(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    for module in nf4.modules():
        # Otherwise bitsandbytes computes in bf16 on processors that have it.
        module.support_avx512bf16_for_cpu = False
    figures["nf4"] = perplexity(nf4, windows)
    int8 = load(load_in_8bit=True)
    figures["int8_weights_only"] = perplexity(copy_dequantised(int8, model), windows)
    figures["llm_int8"] = perplexity(int8, windows)
    counts = {"window": WINDOW, "tokens": len(ids), "scored": len(ids) - len(windows)}
    expected = {"model": MODEL, "cases": cases, "perplexity": {"windowing": WINDOWING, **counts, **figures}}
    (OUT / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
