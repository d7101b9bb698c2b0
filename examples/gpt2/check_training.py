"""Compares the example's training with NumPy, on a tiny model with random weights.

check_training.py numpy PROGRAM DEVICE...       the losses, gradients and parameters, and the errors for bad input
check_training.py budgets PROGRAM DEVICE...     the same bits in half and in a quarter of the memory
check_training.py mpi PROGRAM LAUNCHER...       the same numbers in several processes
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Callable, Dict, Tuple

import check
import export
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Tensors = Dict[str, Array]
# A result, and the function that turns its gradient into that of the input.
Differentiable = Tuple[Array, Callable[[Array], Array]]

# No size is a multiple of a work-group, so that the kernels' guards matter.
BATCH, SEQUENCE, STEPS, RATE, DECAY = 3, 37, 4, 1e-3, 0.1
ROWS = BATCH * SEQUENCE
CONFIG, START = check.tiny_model()
# Enough for three steps, so that the fourth starts again.
TEXT = np.random.RandomState(2).randint(CONFIG["vocab_size"], size=4 * ROWS)


def loss_and_gradients(w: Tensors, text: NDArray[np.int64]) -> tuple[float, Tensors]:
    c, heads = CONFIG["n_embd"], CONFIG["n_head"]
    gradients = {name: np.zeros_like(tensor) for name, tensor in w.items()}

    def norm(x: Array, name: str) -> Differentiable:
        deviation = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        unit = (x - x.mean(-1, keepdims=True)) / deviation

        def backward(d: Array) -> Array:
            gradients[name + ".weight"] += (d * unit).sum(0)
            gradients[name + ".bias"] += d.sum(0)
            d = d * w[name + ".weight"]
            return (d - d.mean(-1, keepdims=True) - unit * (d * unit).mean(-1, keepdims=True)) / deviation

        return unit * w[name + ".weight"] + w[name + ".bias"], backward

    def linear(x: Array, name: str) -> Differentiable:
        def backward(d: Array) -> Array:
            gradients[name + ".weight"] += x.T @ d
            gradients[name + ".bias"] += d.sum(0)
            return d @ w[name + ".weight"].T

        return x @ w[name + ".weight"] + w[name + ".bias"], backward

    def softmax(x: Array) -> Array:
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def attention(x: Array, _: str) -> Differentiable:
        query, key, value = x.reshape(BATCH, SEQUENCE, 3, heads, -1).transpose(2, 0, 3, 1, 4)
        scale = (c // heads) ** -0.5
        shares = softmax(np.where(np.tri(SEQUENCE, dtype=bool), query @ key.swapaxes(2, 3) * scale, -np.inf))

        def backward(d: Array) -> Array:
            d = d.reshape(BATCH, SEQUENCE, heads, -1).swapaxes(1, 2)
            d_shares = d @ value.swapaxes(2, 3)
            d_scores = shares * (d_shares - (d_shares * shares).sum(-1, keepdims=True)) * scale
            d_qkv = np.stack([d_scores @ key, d_scores.swapaxes(2, 3) @ query, shares.swapaxes(2, 3) @ d])
            return d_qkv.transpose(1, 3, 0, 2, 4).reshape(ROWS, 3 * c)

        return (shares @ value).swapaxes(1, 2).reshape(ROWS, c), backward

    def gelu(x: Array, _: str) -> Differentiable:
        root = np.sqrt(2 / np.pi)
        tanh = np.tanh(root * (x + 0.044715 * x * x * x))
        return x * (1 + tanh) / 2, lambda d: d * (1 + tanh + x * (1 - tanh**2) * root * (1 + 3 * 0.044715 * x**2)) / 2

    branches = [
        [(norm, "ln_1"), (linear, "attn.c_attn"), (attention, ""), (linear, "attn.c_proj")],
        [(norm, "ln_2"), (linear, "mlp.c_fc"), (gelu, ""), (linear, "mlp.c_proj")],
    ]
    inputs, targets, positions = text[:-1], text[1:], np.arange(ROWS) % SEQUENCE
    x = w["wte.weight"][inputs] + w["wpe.weight"][positions]
    tape: list[list[Callable[[Array], Array]]] = []
    for layer in range(CONFIG["n_layer"]):
        for branch in branches:
            y = x
            tape.append([])
            for function, part in branch:
                y, backward = function(y, f"h.{layer}.{part}")
                tape[-1].append(backward)
            x = x + y
    normed, last_backward = norm(x, "ln_f")
    chances = softmax(normed @ w["wte.weight"].T)

    d_logits = (chances - np.eye(CONFIG["vocab_size"])[targets]) / ROWS
    gradients["wte.weight"] += d_logits.T @ normed
    d_x = last_backward(d_logits @ w["wte.weight"])
    for backwards in reversed(tape):
        d_y = d_x
        for backward in reversed(backwards):
            d_y = backward(d_y)
        d_x = d_x + d_y
    np.add.at(gradients["wte.weight"], inputs, d_x)
    np.add.at(gradients["wpe.weight"], positions, d_x)
    return -np.log(chances[np.arange(ROWS), targets]).mean(), gradients


def check_reference(w: Tensors) -> None:
    """Compares the gradients above with the loss's slope in a random direction, so that a shared mistake cannot pass."""
    random, text, distance = np.random.RandomState(3), TEXT[: ROWS + 1], 1e-7
    direction = {name: random.normal(size=tensor.shape) for name, tensor in w.items()}
    below, above = (
        loss_and_gradients({name: w[name] + t * direction[name] for name in w}, text)[0] for t in (-distance, distance)
    )
    slope = sum((gradient * direction[name]).sum() for name, gradient in loss_and_gradients(w, text)[1].items())
    assert np.isclose((above - below) / (2 * distance), slope, rtol=1e-6), (below, above, slope)


def flat(tensors: Tensors) -> Array:
    return np.concatenate([tensor.ravel() for tensor in tensors.values()])


def reference() -> tuple[list[float], Tensors, Tensors, NDArray[np.bool_]]:
    """Returns the losses, the last gradients, the parameters, and which of those can be compared."""
    w = {name: tensor.astype(np.float64) for name, tensor in START.items()}
    check_reference(w)
    means, squares = ({name: np.zeros_like(tensor) for name, tensor in w.items()} for _ in range(2))
    losses, is_stable = [], np.ones(len(flat(w)), bool)
    for step in range(1, STEPS + 1):
        loss, gradients = loss_and_gradients(w, TEXT[(step - 1) % 3 * ROWS :][: ROWS + 1])
        losses.append(loss)
        for name, gradient in gradients.items():
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
            w[name] -= RATE * (
                means[name] / (1 - 0.9**step) / (np.sqrt(squares[name] / (1 - 0.999**step)) + 1e-8) + DECAY * w[name]
            )
        # AdamW divides a gradient by its own size, so one that is near zero turns rounding into a whole step.
        size = np.sqrt(flat(squares) / (1 - 0.999**step))
        is_stable &= (size == 0) | (size > 1e-5)
    assert is_stable.mean() > 0.99, is_stable.mean()
    return losses, gradients, w, is_stable


def prepare(folder: Path) -> list[str]:
    """Writes the model and the text, and returns the options that train on them."""
    export.write(folder / "tiny.bin", CONFIG, [b"<%d>" % token for token in range(CONFIG["vocab_size"])], START)
    (folder / "text").write_text(" ".join(map(str, TEXT)))
    sizes = f"--batch {BATCH} --sequence {SEQUENCE} --steps {STEPS} --learning-rate {RATE} --weight-decay {DECAY}"
    return ["--checkpoint", f"{folder}/tiny.bin", "--tokens", f"{folder}/text", *sizes.split()]


def read_saved(path: Path) -> Tensors:
    """Reads a file that must have the same header and size as the tiny model's."""
    saved, original = path.read_bytes(), path.with_name("tiny.bin").read_bytes()
    sizes = [tensor.size for tensor in START.values()]
    header = len(original) - 4 * sum(sizes)
    assert len(saved) == len(original) and saved[:header] == original[:header]
    parts = np.split(np.frombuffer(saved[header:], np.float32).astype(np.float64), np.cumsum(sizes)[:-1])
    return {name: part.reshape(START[name].shape) for name, part in zip(START, parts)}


def run(*command: str) -> str:
    return subprocess.check_output(command, text=True)


def hashes(printed: str) -> list[str]:
    return re.findall(r"hash of the parameters: (\w+)", printed)


def assert_trains_as_numpy(folder: Path, *commands: list[str]) -> list[str]:
    """Each of a command's programs gets the options where it has `...`. Returns what they have printed."""
    options = [*prepare(folder), "--save", f"{folder}/trained", "--save-gradients", f"{folder}/gradients"]
    losses, gradients, parameters, is_stable = reference()
    outputs = []
    for command in commands:
        printed = run(*(word for given in command for word in (options if given == "..." else [given])))
        np.testing.assert_allclose(list(map(float, re.findall(r"loss (\S+),", printed))), losses, rtol=1e-5)
        for name, gradient in read_saved(folder / "gradients").items():
            np.testing.assert_allclose(gradient, gradients[name], rtol=0, atol=1e-3 * abs(gradients[name]).max(), err_msg=name)
        trained = flat(read_saved(folder / "trained"))
        np.testing.assert_allclose(trained[is_stable], flat(parameters)[is_stable], rtol=0, atol=0.02 * RATE)
        print(f"{' '.join(Path(word).name for word in command)}: {STEPS} steps as in NumPy")
        outputs.append(printed)
    return outputs


def test_mpi(folder: Path, program: str, launcher: list[str]) -> None:
    one = ["-n", "1", program, "opencl", "..."]
    threads, ranks, _ = assert_trains_as_numpy(
        folder,
        [program, "opencl", "--device", "opencl", "..."],
        [*launcher, *one, ":", *one],
        [*launcher, *one, ":", *one, "--device", "opencl,spill=on,budget=1MiB"],
    )
    assert hashes(threads) == hashes(ranks), (threads, ranks)


def test_numpy(folder: Path, program: str, devices: list[str]) -> None:
    options = prepare(folder)
    # The batch of three is uneven on two devices.
    together = [program, devices[0], "--device", devices[-1], "..."]
    assert_trains_as_numpy(folder, *([program, device, "..."] for device in devices), together)

    random = [program, devices[0], "--shape", "50,8,1,2,6", "--sequence", "8", "--steps", "2", "--seed"]
    first, again, other = (hashes(run(*random, seed)) for seed in "112")
    assert first == again != other, (first, again, other)

    (folder / "cut").write_bytes((folder / "tiny.bin").read_bytes()[:-1])
    (folder / "foreign").write_text("5 211")
    for arguments, cause in [
        ([], "either --checkpoint or --shape"),
        ([*options, "--shape", "124M"], "either --checkpoint or --shape"),
        (["--shape", "124"], "124M or VOCABULARY"),
        (["--shape", "50,64,1,4,6"], "heads that do not divide"),
        (["--shape", "124M", "--batch", "1000000"], "too large"),
        ([*options, "--checkpoint", f"{folder}/cut"], "ends too early"),
        ([*options, "--tokens", f"{folder}/foreign"], "from 0 to 210, not 211"),
        ([*options, "--batch", "12"], "has 444 tokens, and a step needs 445"),
        ([*options, "--batch", "1", "--device", devices[0]], "a sequence to each of the 2"),
        ([*options, "--sequence", "49"], "from 1 to 48"),
        ([*options, "--learning-rate", "nan"], "from 0 to 1"),
        ([*options, "--budgets", "50,"], "from 1 to 100"),
        ([*options, "--save", f"{folder}/absent/trained"], "cannot write"),
        ([*options, "--steps"], "needs a value"),
        ([*options, "--step", "1"], "not an option"),
    ]:
        refused = subprocess.run([program, devices[0], *arguments], capture_output=True, text=True)
        assert refused.returncode == 1 and cause in refused.stderr, refused


def test_budgets(folder: Path, program: str, devices: list[str]) -> None:
    options = prepare(folder)
    for device in devices:
        printed = run(program, device, *options, "--budgets", "50,25")
        whole, half, quarter = hashes(printed)
        assert whole == half == quarter, printed
        memory = [list(map(float, re.findall(r"[0-9.]+", line))) for line in re.findall(r"memory, MiB: .*", printed)]
        for share, (_, on_device, _, spilled, restored) in zip([0.5, 0.25], memory[1:]):
            # The figures are rounded to 0.1 MiB.
            assert on_device <= share * memory[0][0] + 0.1 and spilled > 0 and restored > 0, printed
        print(f"gpt2-train on {device}: the same bits in half and in a quarter of the memory")


if __name__ == "__main__":
    tests = {"numpy": test_numpy, "budgets": test_budgets, "mpi": test_mpi}
    if len(sys.argv) < 4 or sys.argv[1] not in tests:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        tests[sys.argv[1]](Path(scratch), sys.argv[2], sys.argv[3:])
