"""Writes tests/fixtures/text: transformers' chat renderings, sampling distributions, rotary frequencies and sizes.

SCONCE_SHARED=... python tests/reference/qwen3_text.py
"""

import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from qwen3_models import make_tokenizer
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

OUT = Path(__file__).parents[1] / "fixtures" / "text"
SHARED = Path(os.environ["SCONCE_SHARED"]) / "data" / "qwen3"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

AWKWARD = {
    "z": "<a href='x'>&\"\\/\n\t\x01\x7f é 灯 🕯 \u2028",
    "floats": [1.0, -0.0, 0.1, 1e-4, 1e-5, 1.5e-7, 1e15, 1e16, 1.25e300, 123456.789],
    "a": [None, True, False, -3, 2**63, {}, [], {"k": [1]}],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Météo", "parameters": AWKWARD}},
    {"type": "function", "function": {"name": "time", "parameters": {}}},
]
CALLS = [
    {"type": "function", "function": {"name": "weather", "arguments": {"town": "Zürich", "days": 2}}},
    {"name": "time", "arguments": '{"zone":"CET"}'},
]
SNIPPETS = [
    "{{ tools[0] | tojson }}",
    "{{ tools[0] | tojson(indent=2) }}",
    "{{ tools[0] | tojson(indent=0, sort_keys=true) }}",
    "{{ tools[0] | tojson(ensure_ascii=true, separators=(',', ':')) }}",
    "{{ tools[1] | tojson(true, '\t') }}",
    "{{ {1: 'a', none: 2.5, false: (1, 2)} | tojson }}",
    "{{ true }} {{ none }} {{ missing }} {{ 1.0 }} {{ documents is none }} {{ eos_token }} {{ bos_token is defined }}",
    "  {% for m in messages %}\n  {{ m.content.upper() }}\n  {% break %}\n  {% endfor %}\n<end>\n",
    "{% if true %}\r\na\r\n{% endif %}\r\nb\r\n",
    "{% for m in messages %}{% generation %}{{ m.content }}{%- endgeneration -%} {% endfor %}",
]
TEXTS = ["", "the lamp's 1234  lights\r\n\n", "a  12 e\u0301 灯🕯", "<|im_start|>the<think> a</think><|im_end|>[PAD319]"]


def say(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def conversations() -> list[dict[str, Any]]:
    system, question = say("system", "Be brief."), say("user", "Weather in Zürich? 灯")
    thought = say("assistant", "<think>\nLook outside.\n</think>\n\nRain.")
    calls = say("assistant", "", tool_calls=CALLS, reasoning_content="\nAsk.\n")
    results = [say("tool", '{"sky": "rain"}'), say("tool", "noon")]
    return [
        {"messages": [question]},
        {"messages": [system, question], "enable_thinking": False},
        {"messages": [question, thought, say("user", " And\ntomorrow? ")], "enable_thinking": True},
        {"messages": [question, thought], "add_generation_prompt": False},
        {"messages": [system, question, calls, *results], "tools": TOOLS},
        {"messages": [question, calls | {"content": "Wait."}, *results, thought, system, question], "tools": TOOLS[1:]},
    ]


def chats() -> dict[str, Any]:
    tiny = make_tokenizer("qwen2")

    def render(tokenizer: Any, template: str | None, chat: dict[str, Any]) -> str:
        options = {"add_generation_prompt": True} | chat
        return tokenizer.apply_chat_template(options.pop("messages"), chat_template=template, tokenize=False, **options)

    templates: dict[str, tuple[Any, str | None]]
    templates = {path.name: (tiny, path.read_text()) for path in sorted((SHARED / "templates").glob("*.jinja"))}
    templates |= {"tiny": (tiny, None), SMOLLM2: (transformers.AutoTokenizer.from_pretrained(SMOLLM2), None)}
    return {
        "conversations": conversations(),
        "rendered": {name: [render(*pair, chat) for chat in conversations()] for name, pair in templates.items()},
        "snippets": {snippet: render(tiny, snippet, conversations()[4]) for snippet in SNIPPETS},
    }


def encodings() -> dict[str, Any]:
    return {pre: {text: make_tokenizer(pre).encode(text) for text in TEXTS} for pre in ["qwen2", "smollm"]}


def distributions() -> dict[str, Any]:
    logits = 2 * torch.randn(1, 200, generator=torch.Generator().manual_seed(0))
    ranked = logits[0].argsort(descending=True).tolist()
    logits[0, ranked[5]] = logits[0, ranked[4]]
    prompt = [ranked[0], ranked[2], ranked[0], ranked[-1]]
    steps = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    all_settings: list[dict[str, float]] = [
        {"temperature": 1.7, "repetition_penalty": 1.3},
        {"top_k": 5},
        {"top_p": 0.8},
        {"top_p": 0.0},
        {"temperature": 3.0, "top_p": 0.99},
        {"min_p": 0.1, "temperature": 1.5},
        {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
        {"repetition_penalty": 1.2, "temperature": 2.0, "top_k": 40, "top_p": 0.9, "min_p": 0.3},
    ]
    cases = []
    for settings in all_settings:
        scores = logits.clone()
        for name, step in steps.items():
            if name in settings:
                scores = step(settings[name])(torch.tensor([prompt]), scores)
        kept = {token: p for token, p in enumerate(scores[0].softmax(-1).tolist()) if p > 0}
        cases.append({"settings": settings, "probabilities": kept})
    logprobs = logits[0].log_softmax(-1).tolist()
    return {"logits": logits[0].tolist(), "logprobs": logprobs, "prompt": prompt, "cases": cases}


def rotations() -> list[dict[str, Any]]:
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    cases = []
    for head_dim, theta, scaling in [
        (128, 5e6, None),
        (80, 1e5, None),
        (128, 1e6, yarn),
        (64, 1e4, {"type": "yarn", "factor": 2.5, "beta_fast": 16, "beta_slow": 2, "truncate": False}),
        (32, 1e6, yarn | {"attention_factor": 1.25}),
        (32, 1e6, yarn | {"mscale": 1.0, "mscale_all_dim": 0.5}),
    ]:
        settings = {
            "head_dim": head_dim,
            "rope_theta": theta,
            "rope_scaling": scaling,
            "max_position_embeddings": 40960,
        }
        rotary = Qwen3RotaryEmbedding(transformers.Qwen3Config(**json.loads(json.dumps(settings))))
        cases.append({"settings": settings, "inverse": rotary.inv_freq.tolist(), "factor": rotary.attention_scaling})
    return cases


def parameter_counts() -> dict[str, int]:
    counts = {}
    for path in sorted(SHARED.glob("*/config.json")):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path.parent))
        counts[path.parent.name] = model.num_parameters()
    return counts


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    for make in [chats, encodings, distributions, rotations, parameter_counts]:
        (OUT / f"{make.__name__}.json").write_text(json.dumps(make()) + "\n")


if __name__ == "__main__":
    main()
