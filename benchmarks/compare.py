#!/usr/bin/env python3
"""Time Sconce beside its peers on this machine, and print the tables of docs/benchmarks.md.

compare.py --sconce target/release/sconce [--cpu]            # training, beside PyTorch
compare.py --sconce target/release/sconce --images FOLDER    # training from files, beside resident data
compare.py --sconce target/release/sconce --qwen3            # Qwen3-4B on a GPU, beside transformers
compare.py --sconce target/release/sconce --serve            # the same over HTTP, beside the GPU's limit
compare.py --sconce target/release/sconce --faults           # each rung of the ladder on a GPU
compare.py --sconce target/release/sconce --gguf FILE...     # Qwen3 on the CPU, beside llama.cpp
compare.py --sconce target/release/sconce --formats          # Qwen3-4B on a GPU in FP8, AWQ and NF4, beside bf16
compare.py --sconce target/release/sconce --gpu-gguf FILE... # Qwen3 on a GPU, beside llama-batched-bench
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
TORCH, LLAMA = ([sys.executable, str(Path(__file__).with_name(f"{name}_peer.py"))] for name in ("torch", "llama_cpp"))
WORKLOAD = Path(__file__).with_name("serving_workload.py")


@dataclass
class Training:
    job: str
    peer_mode: str
    # Where the peer names the same work differently.
    peer_job: str = ""
    portable: bool = False


GPU_JOBS = [
    Training("decoder --size XL --batch 64", "eager"),
    Training("decoder --size XL --batch 64", "compile"),
    Training("decoder --size XL --batch 64", "compile", portable=True),
    Training("decoder --size XL --batch 16 --image-size 512", "compile", "decoder --size XL --batch 16 --tokens 1025"),
    Training("decoder --size B --batch 64", "compile"),
    Training("nn --size B --batch 64", "sdpa", "decoder --size B --batch 64"),
    Training("mae --batch 256", "compile"),
    Training("recipe --size XL --batch 64", "compile"),
]
# The guard checks one step in twenty, and a shorter run has more than that share.
CPU_JOBS = [
    Training("decoder --size S --batch 4 --steps 20", "sdpa", "decoder --size S --batch 4"),
    Training("recipe --size S --batch 2", "sdpa"),
]
# Without bf16 instructions PyTorch's autocast is far slower than its f32, and so no peer.
CPU_BF16_JOB = Training(
    "decoder --size S --batch 4 --dtype bf16 --steps 20", "sdpa", "decoder --size S --batch 4 --dtype bf16"
)
# The XL decoder behind a frozen ViT-B encoder, for `sconce train` and `sconce bench` alike.
WHOLE_MODEL = "--set model.encoder.size=B --set model.decoder.size=XL --set train.batch=64"
WARM_UP_STEPS, TIMED_STEPS = 10, 100
# Sconce's flags, and transformers' where it has a figure to beat.
QWEN3_JOBS = {
    "": "--mode compile",
    "--quant nf4": None,
    "--quant int8": None,
    "--batch 32 --new-tokens 64": None,
    "--prompt-tokens 4096": "--mode sdpa --prompt-tokens 4096",
    "--prompt-tokens 8192 --new-tokens 64": None,
    "--prompt-tokens 32000 --new-tokens 8": None,
}
# The flags that give Qwen3-4B each kind of weights.
FORMATS = {"bf16": "", "FP8": "--weights fp8", "AWQ, GPTQ": "--weights int4-g128", "NF4": "--quant nf4"}
# Streams, and the tokens of each one's prompt and reply.
GGUF_LOADS = [(1, 512, 128), (32, 128, 64)]
# The loads of serving_workload.py, and the requests in flight.
SERVING_LOADS = {"batch": 256, "stream": 1, "prefix": 1}
# The least that Qwen3-4B can do for `batch`: the cache and weights that decoding reads, and prefill's arithmetic.
BATCH_GB, BATCH_TFLOP = 26_100, 1_040

# What is broken: the faults to inject, and whether the kernels that only Hopper has are left out.
BROKEN = {
    "Nothing": ([], False),
    "cuBLAS in bf16": (["dtype=bf16,kind=wrong,route=library"], False),
    "The same, on the portable kernels": (["dtype=bf16,kind=wrong,route=library"], True),
    "bf16 and f16 on every route": (["dtype=bf16,kind=wrong", "dtype=f16,kind=wrong"], False),
}


def output_of(command: list[str], cpu: bool, portable: bool = False) -> str:
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if cpu else {})
    if portable:
        environment["SCONCE_SIMD"] = "none"
    # llama.cpp logs a thousand lines a run, which would bury the table.
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode != 0:
        raise SystemExit(f"{done.stderr}`{' '.join(command)}` exited with {done.returncode}")
    return done.stdout


def measure(command: list[str], cpu: bool, portable: bool = False) -> Figures:
    return json.loads(output_of(command, cpu, portable))


def bench(sconce: str, arguments: list[str], cpu: bool, portable: bool = False) -> Figures:
    device = "cpu" if cpu else "cuda:0"
    return measure([sconce, "bench", *arguments, "--device", device, "--strict", "--json"], cpu, portable)


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    print("|---" * len(cells) + "|")


def training(sconce: str, cpu: bool, rounds: int) -> None:
    def speed(turns: list[Figures]) -> float:
        return float(statistics.median(figures["images_per_s"] for figures in turns))

    def cell(turns: list[Figures]) -> str:
        return (
            f"{speed(turns):.3f} images/s" if cpu else f"{speed(turns):,.0f} images/s, {turns[0]['peak_gib']:.1f} GiB"
        )

    jobs = CPU_JOBS if cpu else GPU_JOBS
    if cpu and "avx512_bf16" in Path("/proc/cpuinfo").read_text():
        jobs = [*jobs, CPU_BF16_JOB]
    header("Job", "Device", "Sconce", "PyTorch mode", "PyTorch", "Ratio")

    # Rows that differ only on one side share the other side's turn.
    @functools.cache
    def our_turn(job: str, portable: bool, _turn: int) -> Figures:
        return bench(sconce, job.split(), cpu, portable)

    @functools.cache
    def their_turn(job: str, mode: str, _turn: int) -> Figures:
        return measure([*TORCH, *job.split(), "--mode", mode], cpu)

    for job in jobs:
        ours, theirs = [], []
        # In turn, so that a busy neighbour slows both alike.
        for turn in range(rounds):
            ours.append(our_turn(job.job, job.portable, turn))
            theirs.append(their_turn(job.peer_job or job.job, job.peer_mode, turn))
        device = ours[0]["device"] + (", portable kernels" if job.portable else "")
        row(f"`{job.job}`", device, cell(ours), job.peer_mode, cell(theirs), f"{speed(ours) / speed(theirs):.2f}")


def seconds_between_steps(command: list[str], first: int, last: int) -> float:
    """Watch a real run's log from outside, so that all it does between two steps is counted."""
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen([*command, "--out", folder]) as run:
        log, times = Path(folder) / "metrics.jsonl", []
        try:
            for step in (first, last):
                while not log.exists() or log.read_text().count("\n") < step:
                    if run.poll() is not None:
                        raise SystemExit(f"the run ended before step {step}")
                    time.sleep(0.005)
                times.append(time.perf_counter())
        finally:
            run.kill()
    return times[1] - times[0]


def from_files(sconce: str, images: Path) -> None:
    resident = bench(sconce, ["decoder", *WHOLE_MODEL.split()], cpu=False)
    # An empty config, in place of the quick start's.
    flags = f"/dev/null {WHOLE_MODEL} --set train.steps=1000 --device cuda:0 --strict".split()
    command = [sconce, "train", *flags, "--data", str(images)]
    rate = resident["batch"] * TIMED_STEPS / seconds_between_steps(command, WARM_UP_STEPS, WARM_UP_STEPS + TIMED_STEPS)
    header("Device", "From files", "On resident data", "Ratio")
    cells = (f"{figure:,.0f} images/s" for figure in (rate, resident["images_per_s"]))
    row(resident["device"], *cells, f"{rate / resident['images_per_s']:.2f}")


def qwen3(sconce: str) -> None:
    def cell(figures: Figures) -> str:
        return f"{figures['first_token_ms']:.1f} ms, then {figures['decode_tokens_per_s']:,.0f} tokens/s"

    bandwidth = measure([*TORCH, "ceilings"], cpu=False)["read_gb_per_s"]
    header("Flags", "Device", "Weights", "Sconce", f"Share of {bandwidth:,.0f} GB/s", "transformers")
    for flags, theirs in QWEN3_JOBS.items():
        ours = bench(sconce, ["qwen3", "--size", "4B", *flags.split()], cpu=False)
        peer = cell(measure([*TORCH, "qwen3", "--size", "4B", *theirs.split()], cpu=False)) if theirs else ""
        weights, share = f"{ours['weights_gib']:.2f} GiB", f"{ours['decode_gb_per_s'] / bandwidth:.0%}"
        row(f"`{flags}`" if flags else "None", ours["device"], weights, cell(ours), share, peer)


def serving(sconce: str) -> None:
    def cell(times: Figures) -> str:
        return f"{times['p50']:,.1f}; {times['p99']:,.1f}" if times["p50"] else ""

    ceilings = measure([*TORCH, "ceilings"], cpu=False)
    least_seconds = BATCH_GB / ceilings["read_gb_per_s"] + BATCH_TFLOP / ceilings["gemm_tflops"]
    header("Load", "Device", "Tokens/s", "Share of the limit", "First token, ms: p50; p99", "Between tokens")
    for load, at_once in SERVING_LOADS.items():
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as requests:
            subprocess.run([sys.executable, WORKLOAD, load], stdout=requests, check=True)
            job = ["serve", "--size", "4B", "--requests", requests.name, "--concurrency", str(at_once)]
            ours = bench(sconce, job, cpu=False)
        share = f"{least_seconds / ours['seconds']:.0%}" if load == "batch" else ""
        times = (cell(ours[name]) for name in ("first_token_ms", "between_tokens_ms"))
        row(f"`{load}`", ours["device"], f"{ours['output_tokens_per_s']:,.0f}", share, *times)


def faults(sconce: str) -> None:
    decoder, qwen3_job = "decoder --size XL --batch 64".split(), "qwen3 --size 4B --prompt-tokens 4096".split()
    header("Broken", "Device", "ViT-XL, images/s", "Qwen3-4B prefill, tokens/s", "Its decoding, tokens/s")
    healthy: list[float] = []
    for broken, (specs, portable) in BROKEN.items():
        flags = ["--device", "cuda:0", "--json", *(f"--inject-fault={spec}" for spec in specs)]
        trained, generated = (measure([sconce, "bench", *job, *flags], False, portable) for job in (decoder, qwen3_job))
        if bool(specs) != bool(trained["runtime"]["fallbacks"]):
            raise SystemExit(f"with {specs} injected, the fallbacks were {trained['runtime']['fallbacks']}")
        speeds = [trained["images_per_s"], generated["prefill_tokens_per_s"], generated["decode_tokens_per_s"]]
        healthy = healthy or speeds
        cells = (f"{speed:,.0f} ({speed / full:.0%})" for speed, full in zip(speeds, healthy, strict=True))
        row(broken, trained["device"], *cells)
    peer = measure([*TORCH, *decoder, "--dtype", "tf32", "--mode", "compile"], cpu=False)
    row("Compiled PyTorch, switched to TF32 by hand", peer["device"], f"{peer['images_per_s']:,.0f}", "", "")


def gguf(sconce: str, files: list[Path], dtypes: list[str], rounds: int) -> None:
    def cells(ours: list[Figures], theirs: list[Figures], name: str) -> list[str]:
        mine, peer = (statistics.median(figures[name] for figures in side) for side in (ours, theirs))
        return [f"{mine:.1f}", f"{peer:.1f}", f"{mine / peer:.2f}"]

    header("Weights", "`--dtype`", "Decode", "llama.cpp", "Ratio", "Prefill", "llama.cpp", "Ratio")
    for file in files:
        by_dtype: dict[str, list[Figures]] = {dtype: [] for dtype in dtypes}
        theirs = []
        # In turn, so that a busy neighbour slows both alike.
        for _ in range(rounds):
            for dtype, ours in by_dtype.items():
                ours.append(bench(sconce, ["qwen3", "--gguf", str(file), "--dtype", dtype], cpu=True))
            theirs.append(measure([*LLAMA, "time", str(file)], cpu=True))
        for dtype, ours in by_dtype.items():
            decode, prefill = (cells(ours, theirs, f"{phase}_tokens_per_s") for phase in ("decode", "prefill"))
            row(file.stem, dtype, *decode, *prefill)


def formats(sconce: str) -> None:
    header("Weights", "Device", "Size", "One stream, tokens/s", "Over bf16", "32 streams", "Over bf16")
    in_bf16: list[float] = []
    for name, flags in FORMATS.items():
        job = ["qwen3", "--size", "4B", *flags.split()]
        runs = [bench(sconce, [*job, *load.split()], cpu=False) for load in ("", "--batch 32 --new-tokens 64")]
        speeds = [run["decode_tokens_per_s"] for run in runs]
        in_bf16 = in_bf16 or speeds
        cells = (f"{speed:,.0f} | {speed / usual:.2f}" for speed, usual in zip(speeds, in_bf16, strict=True))
        row(name, runs[0]["device"], f"{runs[0]['weights_gib']:.2f} GiB", *cells)


def llama_on_gpu(program: str, file: Path, streams: int, prompt: int, reply: int) -> Figures:
    """The best of three runs, with flash attention and every layer on the GPU."""
    context = streams * -(-(prompt + reply) // 256) * 256
    flags = f"-ngl 999 -fa on -c {context} -npp {prompt} -ntg {reply} -npl {streams},{streams},{streams}"
    lines = output_of([program, "-m", str(file), *flags.split(), "--output-format", "jsonl"], cpu=False).splitlines()
    runs = [json.loads(line) for line in lines if line.startswith("{")]
    if not runs:
        raise SystemExit(f"{program} printed no figures for {file}")
    return {phase: max(run[key] for run in runs) for phase, key in (("prefill", "speed_pp"), ("decode", "speed_tg"))}


def gpu_gguf(sconce: str, files: list[Path], program: str) -> None:
    header("File", "Device", "Work", "llama.cpp, tokens/s", "Sconce", "Ratio", "On the portable kernels", "Ratio")
    for file in files:
        for streams, prompt, reply in GGUF_LOADS:
            load = f"--batch {streams} --prompt-tokens {prompt} --new-tokens {reply}"
            job = ["qwen3", "--gguf", str(file), *load.split()]
            ours = [bench(sconce, job, cpu=False, portable=portable) for portable in (False, True)]
            theirs = llama_on_gpu(program, file, streams, prompt, reply)
            works = {"decode": f"Decode after {prompt} tokens, {streams} at once"}
            if streams == 1:
                works["prefill"] = f"Prefill of {prompt}"
            for phase, work in works.items():
                speeds = [figures[f"{phase}_tokens_per_s"] for figures in ours]
                cells = (f"{speed:,.0f} | {speed / theirs[phase]:.2f}" for speed in speeds)
                row(file.stem, ours[0]["device"], work, f"{theirs[phase]:,.0f}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sconce", default="sconce", help="the command to time")
    parser.add_argument(
        "--rounds", type=int, help="turns for a median: of training, or with --gguf (default: 7 on a CPU)"
    )
    parser.add_argument("--dtypes", nargs="+", default=["f32", "bf16"], help="with --gguf, Sconce's activations")
    parser.add_argument("--llama", default="llama-batched-bench", help="with --gpu-gguf, that program built for CUDA")
    table = parser.add_mutually_exclusive_group()
    table.add_argument("--cpu", action="store_true")
    table.add_argument("--images", type=Path, metavar="FOLDER")
    table.add_argument("--qwen3", action="store_true")
    table.add_argument("--serve", action="store_true")
    table.add_argument("--faults", action="store_true")
    table.add_argument("--gguf", nargs="+", type=Path, metavar="FILE")
    table.add_argument("--gpu-gguf", nargs="+", type=Path, metavar="FILE")
    table.add_argument("--formats", action="store_true")
    args = parser.parse_args()
    if args.gguf:
        gguf(args.sconce, args.gguf, args.dtypes, args.rounds or 7)
    elif args.gpu_gguf:
        gpu_gguf(args.sconce, args.gpu_gguf, args.llama)
    elif args.formats:
        formats(args.sconce)
    elif args.images:
        from_files(args.sconce, args.images)
    elif args.serve:
        serving(args.sconce)
    elif args.faults:
        faults(args.sconce)
    elif args.qwen3:
        qwen3(args.sconce)
    else:
        training(args.sconce, args.cpu, args.rounds or (7 if args.cpu else 1))


if __name__ == "__main__":
    main()
