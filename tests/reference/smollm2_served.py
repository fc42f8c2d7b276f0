"""Writes tests/fixtures/smollm2/served.json: SmolLM2's greedy replies to sixteen conversations, in f32.

    python tests/reference/smollm2_served.py

Each reply has its tokens, their log-probabilities, and the log-probabilities of each one's runner-up.
"""

import json
from typing import Any

import torch
from smollm2 import MODEL, OUT, load
from transformers import AutoTokenizer

NEW_TOKENS = 12
QUESTIONS = [
    "What is the capital of France?",
    "Name a yellow fruit.",
    "Count from one to five.",
    "Why is the sky blue?",
    "Say hello in Spanish.",
    "What is 12 times 12?",
    "Write one line about a lamp.",
    "Who wrote Hamlet?",
    "Give me a synonym for bright.",
    "How many legs does a spider have?",
    "Translate 灯 into English.",
    "Finish this: the early bird",
    "What does a sconce hold? 🕯",
    "Write a Python function that adds two numbers.",
    "Is ice colder than steam? Answer yes or no.",
    "List three planets. " + "Keep the answer short and do not number the list. " * 8,
]


@torch.no_grad()
def reply(model: Any, tokenizer: Any, question: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    made = model.generate(
        **prompt, do_sample=False, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    prompt_tokens = prompt["input_ids"][0].tolist()
    tokens = made.sequences[0, len(prompt_tokens) :].tolist()
    best, second = torch.cat(made.logits).double().log_softmax(-1).topk(2).values.T
    assert (best - second).min() > 1e-3, f"rounding could decide the reply to {question!r}"
    return {
        "messages": messages,
        "prompt_tokens": prompt_tokens,
        "tokens": tokens,
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "logprobs": best.round(decimals=6).tolist(),
        "runners_up": second.round(decimals=6).tolist(),
    }


def main() -> None:
    model, tokenizer = load(), AutoTokenizer.from_pretrained(MODEL)
    replies = [reply(model, tokenizer, question) for question in QUESTIONS]
    (OUT / "served.json").write_text(json.dumps({"max_tokens": NEW_TOKENS, "replies": replies}) + "\n")


if __name__ == "__main__":
    main()
