#!/usr/bin/env python3
"""Print a load for `sconce bench serve`, with one /v1/completions body on each line.

batch    256 prompts and replies of 100 to 1,024 tokens each, the load that nano-vllm reports on
stream   the work of `sconce bench qwen3`, eight times
prefix   101 prompts that share their first 16,000 tokens, so that the median is a cached one's
"""

import argparse
import json
import random
from typing import Any


def load(name: str) -> list[dict[str, Any]]:
    draw = random.Random(0).randint

    def tokens(count: int) -> list[int]:
        return [draw(0, 10000) for _ in range(count)]

    if name == "batch":
        prompts = [tokens(draw(100, 1024)) for _ in range(256)]
        return [{"prompt": prompt, "max_tokens": draw(100, 1024), "temperature": 0.6} for prompt in prompts]
    if name == "stream":
        return [{"prompt": tokens(128), "max_tokens": 129, "temperature": 0} for _ in range(8)]
    prefix = tokens(16_000)
    return [{"prompt": prefix + tokens(32), "max_tokens": 1} for _ in range(101)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("load", nargs="?", choices=["batch", "stream", "prefix"], default="batch")
    for body in load(parser.parse_args().load):
        print(json.dumps(body | {"ignore_eos": True}))


if __name__ == "__main__":
    main()
