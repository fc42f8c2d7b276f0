"""lm-eval's `local-completions` beside its transformers back end. It needs `lm_eval[api,hf]`."""

import json
from pathlib import Path
from typing import Any

import lm_eval
import pytest
from served import SMOLLM2, serve

FACTS = [
    ("The capital of France is", ["Paris", "Rome", "a large fish"]),
    ("Water freezes at zero degrees", ["Celsius", "north", "Fahrenheit"]),
    ("Two plus two is", ["four", "five", "twenty-two"]),
    ("The opposite of hot is", ["cold", "warm", "red"]),
    ("A baby cat is called a", ["kitten", "puppy", "calf"]),
    ("The largest planet is", ["Jupiter", "Mars", "the Moon"]),
    ("Seventeen times three is", ["51", "41", "54"]),
    ("The Chinese character for lamp is", ["灯", "水", "山"]),
    ("A lamp that is fixed to a wall is a", ["sconce", "lamp", "chandelier"]),
    ("The chemical symbol of tungsten is", ["W", "T", "Tu"]),
]


def scores(folder: Path, model: str, arguments: dict[str, Any]) -> dict[str, Any]:
    data = folder / "facts.jsonl"
    data.write_text("".join(json.dumps({"text": text, "choices": choices}) + "\n" for text, choices in FACTS))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    common |= {"doc_to_text": "text"}
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": " {{choices[0]}}"}
    generation = {"generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False}}
    tasks = [
        common | choose | {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
        common | write | generation | {"metric_list": [{"metric": "exact_match"}]},
    ]
    return lm_eval.simple_evaluate(model=model, model_args=arguments, tasks=tasks, bootstrap_iters=0)


def test_both_back_ends_score_alike(tmp_path: Path) -> None:
    theirs = scores(tmp_path, "hf", {"pretrained": SMOLLM2, "dtype": "float32", "device": "cpu"})
    with serve(SMOLLM2) as server:
        arguments = {"model": SMOLLM2, "base_url": f"{server.url}/completions", "batch_size": 4}
        ours = scores(tmp_path, "local-completions", arguments)
    assert ours["results"] == theirs["results"]

    def responses(results: dict[str, Any], task: str) -> list[Any]:
        return [response for sample in results["samples"][task] for [response] in sample["resps"]]

    assert responses(ours, "write") == responses(theirs, "write")
    our_sums, our_greedy = zip(*responses(ours, "choose"), strict=True)
    their_sums, their_greedy = zip(*responses(theirs, "choose"), strict=True)
    assert our_greedy == their_greedy and any(our_greedy)
    assert our_sums == pytest.approx(their_sums, abs=2e-4)
    print(ours["results"], max(abs(a - b) for a, b in zip(our_sums, their_sums, strict=True)))
