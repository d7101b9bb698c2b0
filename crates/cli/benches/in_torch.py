"""Runs a net of `imagenet.rs` in eager PyTorch on one thread, and prints the median milliseconds of a warm step.

usage: in_torch.py NET BATCH SIDE. A batch of 1 is inference. The images are random, and come from no database.
"""

import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

Layer = Callable[..., Tensor]


def layer_of(kind: str, line: str, shape: torch.Size) -> Layer:
    def number(name: str, default: int = 0) -> int:
        found = re.search(rf"{name}: (\d+)", line)
        return int(found[1]) if found else default

    size, stride, pad = number("kernel_size"), number("stride", 1), number("pad")
    if kind == "Convolution":
        has_bias = "bias_term: false" not in line
        layer = nn.Conv2d(shape[1], number("num_output"), size, stride, pad, groups=number("group", 1), bias=has_bias)
        nn.init.kaiming_normal_(layer.weight)
        return layer
    if kind == "InnerProduct":
        return nn.Sequential(nn.Flatten(), nn.Linear(shape[1:].numel(), number("num_output")))
    if kind == "Pooling":
        return (nn.AvgPool2d if "AVE" in line else nn.MaxPool2d)(size, stride, pad, ceil_mode=True)
    if kind == "BatchNorm":
        return nn.BatchNorm2d(shape[1])
    # PyTorch's BatchNorm includes Caffe's Scale.
    plain: dict[str, Layer] = {
        "Scale": nn.Identity(),
        "ReLU": nn.ReLU(inplace=True),
        "Dropout": nn.Dropout(),
        "LRN": nn.LocalResponseNorm(5, alpha=1),
        "Eltwise": torch.add,
        "Concat": lambda *parts: torch.cat(parts, 1),
        "SoftmaxWithLoss": nn.CrossEntropyLoss(),
    }
    return plain[kind]


def main(path: str, batch: int, side: int) -> None:
    torch.set_num_threads(1)
    inputs = {"data": torch.randn(batch, 3, side, side), "label": torch.randint(1000, (batch,))}
    blobs, layers, modules = dict(inputs), [], nn.ModuleList()
    for kind, line in re.findall(r"type: '([A-Z]\w+)'(.*)", Path(path).read_text()):
        if kind == "Data":
            continue
        bottoms, top = re.findall(r"bottom: '(\w+)'", line), re.findall(r"top: '(\w+)'", line)[0]
        layer = layer_of(kind, line, blobs[bottoms[0]].shape)
        layers.append((layer, bottoms, top))
        if isinstance(layer, nn.Module):
            modules.append(layer)
        with torch.no_grad():
            blobs[top] = layer(*(blobs[name] for name in bottoms))

    trains, times = batch > 1, []
    modules.train(trains)
    optimizer = torch.optim.SGD(modules.parameters(), lr=1e-5, momentum=0.9, weight_decay=5e-4, fused=True)
    torch.set_grad_enabled(trains)
    for _ in range(5 if trains else 40):
        start, blobs = time.perf_counter(), dict(inputs)
        for layer, bottoms, top in layers:
            blobs[top] = layer(*(blobs[name] for name in bottoms))
        if trains:
            optimizer.zero_grad()
            blobs[top].backward()
            optimizer.step()
        if not blobs[top].isfinite():
            sys.exit("the loss is not finite")
        times.append(time.perf_counter() - start)
    print(1e3 * statistics.median(times[2:]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
