"""Writes tests/fixtures/qwen3/long_context.json: how far transformers' bf16 is from its f32 at 4,096 positions.

    python tests/reference/qwen3_long_context.py

It scores random tokens with the `tied` model, and keeps the last 512 log-probabilities.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

FOLDER = Path(__file__).parents[1] / "fixtures" / "qwen3"
POSITIONS = 4096
KEPT = 512


def logprobs(tokens: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(FOLDER / "tied", dtype=dtype).eval()
    logits = model(tokens[None, :-1]).logits[0].double()
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[-KEPT:, 0]


@torch.no_grad()
def main() -> None:
    tokens = torch.randint(300, (POSITIONS + 1,), generator=torch.Generator().manual_seed(0))
    exact, narrow = logprobs(tokens, torch.float32), logprobs(tokens, torch.bfloat16)
    expected = {
        "tokens": tokens.tolist(),
        "f32": [round(value, 5) for value in exact.tolist()],
        "bf16_rms_error": round((narrow - exact).square().mean().sqrt().item(), 5),
    }
    (FOLDER / "long_context.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
