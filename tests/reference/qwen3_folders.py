"""Writes tests/fixtures/qwen3-folders: the experts of the `moe` model, fused as transformers holds them.

    python tests/reference/qwen3_folders.py

It also checks that transformers keeps the stored head of the `untied` model under a config that ties it.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

FIXTURES = Path(__file__).parents[1] / "fixtures"
OUT = FIXTURES / "qwen3-folders"


@torch.no_grad()
def main() -> None:
    OUT.mkdir(exist_ok=True)
    moe = AutoModelForCausalLM.from_pretrained(FIXTURES / "qwen3/moe", dtype=torch.bfloat16)
    fused = {name: tensor.contiguous() for name, tensor in moe.state_dict().items() if ".experts." in name}
    save_file(fused, OUT / "fused_experts.safetensors")

    case = json.loads((FIXTURES / "qwen3/expected.json").read_text())["untied"][1]
    model = AutoModelForCausalLM.from_pretrained(
        FIXTURES / "qwen3/untied", tie_word_embeddings=True, dtype=torch.float32
    )
    ids = torch.tensor([case["prompt_tokens"]])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=len(case["tokens"])
    )
    assert output[0, ids.shape[1] :].tolist() == case["tokens"], "transformers does not keep the stored head"


if __name__ == "__main__":
    main()
