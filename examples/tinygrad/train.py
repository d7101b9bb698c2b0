"""Trains a small transformer on two devices, each with half of every batch. It is plain tinygrad, and knows nothing of vaddr.

usage: train.py [STEPS]

It learns to continue its own source, byte by byte. The budget below is about a third of what each device needs:

    VADDR_DEVICES="opencl;opencl" VADDR_OPTIONS=budget=6MiB,spill=on python -m vaddr.tinygrad examples/tinygrad/train.py
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from models import Transformer
from tinygrad import Context, Device, Tensor, TinyJit, nn

BATCH, LENGTH = 8, 64


def main(steps: int) -> None:
    Tensor.manual_seed(1)
    devices = (Device.DEFAULT, f"{Device.DEFAULT}:1")
    model = Transformer(vocabulary=256, length=LENGTH, width=128, layers=2)
    parameters = nn.state.get_parameters(model)
    for parameter in parameters:
        parameter.shard_(devices)
    optimizer = nn.optim.AdamW(parameters, 2e-3)

    @TinyJit
    def learn(tokens: Tensor, following: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(tokens).sparse_categorical_crossentropy(following).backward()
        return loss.realize(*optimizer.schedule_step())

    text, random = np.fromfile(Path(__file__), np.uint8).astype(np.int32), np.random.default_rng(1)
    with Context(TRAINING=1):
        for step in range(steps):
            places = random.integers(len(text) - LENGTH, size=(BATCH, 1)) + np.arange(LENGTH)
            loss = learn(*(Tensor(text[places + shift]).shard(devices, axis=0) for shift in (0, 1)))
            print(f"step {step + 1}: loss {loss.item():.6f}")

    for name in devices:
        if device := getattr(Device[name], "vaddr", None):
            stats = device.stats()
            print(f"{name} held at most {stats.peak_reserved_bytes / 2**20:.1f} MiB, and spilled {stats.spilled_bytes / 2**20:.0f} MiB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
