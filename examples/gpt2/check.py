"""Compares the example with GPT-2 in NumPy.

check.py test PROGRAM DEVICE...                         a tiny model with random weights
check.py bench PROGRAM MODEL CHECKPOINT TOKEN...        a real model, on one core
"""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import export  # noqa: E402
import numpy as np  # noqa: E402
from numpy.typing import NDArray  # noqa: E402

Array = NDArray[np.float32]


def decode(config: dict[str, int], w: dict[str, Array], prompt: list[int], count: int) -> tuple[list[int], float, float]:
    """Returns all tokens, the new ones a second, and the least lead of a chosen token's logit."""
    c, heads = config["n_embd"], config["n_head"]
    cache = np.zeros((config["n_layer"], 2, heads, len(prompt) + count, c // heads), np.float32)

    def norm(x: Array, name: str) -> Array:
        return (x - x.mean()) / np.sqrt(x.var() + np.float32(1e-5)) * w[name + ".weight"] + w[name + ".bias"]

    def linear(x: Array, name: str) -> Array:
        return x @ w[name + ".weight"] + w[name + ".bias"]

    tokens, chosen = list(prompt), []
    for position in range(len(prompt) + count - 1):
        if position == len(prompt):
            start = time.perf_counter()
        x = w["wte.weight"][tokens[position]] + w["wpe.weight"][position]
        for layer, (keys, values) in enumerate(cache):
            h = f"h.{layer}."
            qkv = linear(norm(x, h + "ln_1"), h + "attn.c_attn")
            query, keys[:, position], values[:, position] = qkv.reshape(3, heads, -1)
            scores = query[:, None] @ keys[:, : position + 1].transpose(0, 2, 1) * (c // heads) ** -0.5
            scores = np.exp(scores - scores.max(-1, keepdims=True))
            x = x + linear((scores / scores.sum(-1, keepdims=True) @ values[:, : position + 1]).reshape(c), h + "attn.c_proj")
            v = linear(norm(x, h + "ln_2"), h + "mlp.c_fc")
            x = x + linear(0.5 * v * (1 + np.tanh(0.7978845608 * (v + 0.044715 * v * v * v))), h + "mlp.c_proj")
        if position + 1 >= len(prompt):
            chosen.append(w["wte.weight"] @ norm(x, "ln_f"))
            tokens.append(int(chosen[-1].argmax()))
    rate = (count - 1) / (time.perf_counter() - start)
    assert chosen[0].dtype == np.float32
    return tokens, rate, min(np.diff(np.sort(logits)[-2:])[0] for logits in chosen)


def run(program: str, checkpoint: str | Path, device: str, prompt: list[int], count: int) -> tuple[list[int], float, list[float]]:
    """Returns the tokens, the rate and the memory counts."""
    printed = subprocess.check_output([program, checkpoint, device, str(count), *map(str, prompt)]).decode(errors="replace")
    tokens, _, rate, _, memory = (line.split(": ", 1)[1] for line in printed.splitlines()[-5:])
    return list(map(int, tokens.split())), float(rate), list(map(float, re.findall(r"[0-9.]+", memory)))


def tiny_model() -> tuple[dict[str, int], dict[str, Array]]:
    config = {"vocab_size": 211, "n_positions": 48, "n_layer": 3, "n_head": 3, "n_embd": 108}
    random, c = np.random.RandomState(1), config["n_embd"]
    shapes = {"wte": (211, c), "wpe": (48, c), "attn.c_attn": (c, 3 * c), "attn.c_proj": (c, c)}
    shapes.update({"mlp.c_fc": (c, 4 * c), "mlp.c_proj": (4 * c, c)})
    tensors = {}
    for name in export.tensor_names(config["n_layer"]):
        part, kind = re.sub(r"^h\.\d\.", "", name).rsplit(".", 1)
        shape = shapes.get(part, (c,))
        values = random.normal(part.startswith("ln") and kind == "weight", 0.2, shape if kind == "weight" else shape[-1])
        tensors[name] = values.astype(np.float32)
    return config, tensors


def test(program: str, *devices: str) -> None:
    (config, tensors), prompt, count = tiny_model(), [5, 210, 0, 77], 44
    expected, _, lead = decode(config, tensors, prompt, count)
    # Otherwise a wrong model could pass, or a right one fail by rounding.
    assert len(set(expected)) > 15 and lead > 1e-3, (expected, lead)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tiny.bin")
        export.write(path, config, [b"<%d>" % token for token in range(211)], tensors)
        for device in devices:
            tokens, _, memory = run(program, path, device, prompt, count)
            assert tokens == expected, (device, tokens, expected)
            # Weights come from their file once, unless they have had to make way.
            assert (memory[-1] > 2 * memory[0]) == ("spill=on" in device), (device, memory)
            print(f"gpt2 on {device}: {count} tokens as in NumPy")
        path.with_suffix(".cut").write_bytes(path.read_bytes()[:-1])
        for checkpoint, rest, cause in [
            (path, ["45", "1", "2", "3", "4"], "from 1 to 44"),
            (path, ["1", "211"], "from 0 to 210"),
            (path.with_suffix(".cut"), ["1", "1"], "ends too early"),
        ]:
            refused = subprocess.run([program, checkpoint, devices[0], *rest], capture_output=True, text=True)
            assert refused.returncode == 1 and cause in refused.stderr, refused


def bench(program: str, model: str, checkpoint: str, *words: str) -> None:
    (config, tensors), prompt, count = export.load(model), list(map(int, words)), 100
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    core = "opencl:0.0"
    peak_mib = run(program, checkpoint, core, prompt, count)[2][0]
    devices = [core, f"{core},spill=on,budget={0.9 * peak_mib:.0f}MiB", f"{core},max-buffer=160MiB"]
    rounds = []
    for _ in range(5):
        expected, rate, _ = decode(config, tensors, prompt, count)
        runs = [run(program, checkpoint, device, prompt, count) for device in devices]
        assert all(tokens == expected for tokens, _, _ in runs)
        rounds.append([rate] + [rate for _, rate, _ in runs])
    print("| Device | ms a token | Peer | Time over it (lowest to highest) | Target | Moved, spilled and back, MiB |")
    for column, (peer, most) in enumerate([(0, 1.2), (1, 1.3), (1, None)], 1):
        ratios = sorted(rates[peer] / rates[column] for rates in rounds)
        target = "the same tokens: met" if most is None else f"at most {most}: {'met' if ratios[2] <= most else 'MISSED'}"
        millis = 1000 / statistics.median(rates[column] for rates in rounds)
        spread = f"{ratios[2]:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        name = ["NumPy", "no limit"][peer]
        print(f"| {devices[column - 1]} | {millis:.1f} | {name} | {spread} | {target} | {runs[column - 1][2][2:]} |")


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"test": test, "bench": bench}
    commands[sys.argv[1]](*sys.argv[2:])
