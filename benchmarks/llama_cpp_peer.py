#!/usr/bin/env python3
"""llama.cpp as a peer on the CPU. It must be built for the machine, since packaged builds are several times slower:

CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf
llama_cpp_peer.py write FOLDER    # Qwen3-0.6B's shapes with random weights, in bf16, Q8_0 and Q4_K_M
llama_cpp_peer.py write FOLDER --types Q5_0 Q3_K_M IQ4_XS    # The same in other mixes
llama_cpp_peer.py time FILE       # A 128-token prompt and 64 single tokens on every core: the best of three
"""

import argparse
import ctypes
import json
import os
import time
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np

VOCAB, WIDTH, MLP, LAYERS, HEADS, KV_HEADS, HEAD = 151936, 1024, 3072, 28, 16, 8, 128
PROMPT, NEW = 128, 64
MATRICES = {"attn_q": (HEADS * HEAD, WIDTH), "attn_k": (KV_HEADS * HEAD, WIDTH), "attn_v": (KV_HEADS * HEAD, WIDTH)}
MATRICES |= {"attn_output": (WIDTH, HEADS * HEAD), "ffn_gate": (MLP, WIDTH), "ffn_up": (MLP, WIDTH)}
MATRICES |= {"ffn_down": (WIDTH, MLP)}
NORMS = {"attn_norm": WIDTH, "ffn_norm": WIDTH, "attn_q_norm": HEAD, "attn_k_norm": HEAD}


def write_bf16(path: Path) -> None:
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "qwen3")

    def add_matrix(name: str, shape: tuple[int, int]) -> None:
        bits = (0.02 * rng.standard_normal(shape, dtype=np.float32)).view(np.uint32) >> 16
        writer.add_tensor(name, bits.astype(np.uint16), raw_dtype=gguf.GGMLQuantizationType.BF16)

    writer.add_context_length(40960)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_vocab_size(VOCAB)
    writer.add_tokenizer_model("none")
    add_matrix("token_embd.weight", (VOCAB, WIDTH))
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(LAYERS):
        for name, shape in MATRICES.items():
            add_matrix(f"blk.{layer}.{name}.weight", shape)
        for name, size in NORMS.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(folder: Path, mixes: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_bf16(folder / "bf16.gguf")
    for name in mixes:
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{name}")
        source, target = bytes(folder / "bf16.gguf"), bytes(folder / f"{name}.gguf")
        if llama.llama_model_quantize(source, target, ctypes.byref(settings)) != 0:
            raise SystemExit(f"llama.cpp could not write {name}")


def measure(path: Path) -> None:
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    if not model:
        raise SystemExit(f"llama.cpp could not load {path}")
    settings = llama.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
    context = llama.llama_init_from_model(model, settings)

    def seconds_to_decode(count: int) -> float:
        tokens, start = (ctypes.c_int32 * count)(*range(count)), time.perf_counter()
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, count)) != 0:
            raise SystemExit("llama_decode failed")
        llama.llama_synchronize(context)
        return time.perf_counter() - start

    def one_run() -> tuple[float, float]:
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        return PROMPT / seconds_to_decode(PROMPT), NEW / sum(seconds_to_decode(1) for _ in range(NEW))

    prefill, decode = (max(rates) for rates in zip(*(one_run() for _ in range(3)), strict=True))
    print(json.dumps({"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["write", "time"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_K_M"], help="the mixes that `write` quantises to")
    args = parser.parse_args()
    llama.llama_backend_init()
    if args.job == "write":
        write(args.path, args.types)
    else:
        measure(args.path)


if __name__ == "__main__":
    main()
