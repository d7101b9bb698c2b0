"""Compares `vaddr test` and `vaddr train` with real Caffe on seeded random nets.

    scripts/with-caffe python crates/caffe/tests/against_caffe.py VADDR DEVICE FIRST_SEED COUNT [KEEP]

Caffe brings Python 3.6. With KEEP, each case and Caffe's results stay in that folder, as those in cases/ were made.
"""

import os
import random
import subprocess
import sys
import tempfile
from subprocess import PIPE

os.environ["GLOG_minloglevel"] = "2"  
import caffe
import numpy as np


class Net:
    def __init__(self, rng):
        self.rng, self.lines, self.count = rng, [], 0
        self.shapes = {"data": [rng.randint(1, 4), rng.choice([1, 2, 3, 4, 6]), rng.randint(5, 13), rng.randint(5, 13)]}
        self.inputs = {"data": None}
        self.declare("data")

    def declare(self, name):
        self.lines.append(
            f'layer {{ name: "{name}" type: "Input" top: "{name}" '
            f"input_param {{ shape {{ dim: {self.shapes[name]} }} }} }}"
        )

    def add(self, kind, bottoms, shapes, settings="", in_place=False):
        self.count += 1
        name = f"{kind.lower()}{self.count}"
        tops = bottoms[:1] if in_place else [f"{name}_{i}" for i in range(len(shapes))]
        blobs = " ".join([f'bottom: "{b}"' for b in bottoms] + [f'top: "{t}"' for t in tops])
        self.lines.append(f'layer {{ name: "{name}" type: "{kind}" {blobs} {settings} }}')
        self.shapes.update(zip(tops, shapes))
        return tops

    def multipliers(self, count):
        pick = self.rng.choice
        return " ".join(f"param {{ lr_mult: {pick([0, 1, 1, 2])} decay_mult: {pick([0, 1, 3])} }}" for _ in range(count))

    def convolution(self, x, same=False):
        rng, (n, c, *sides) = self.rng, self.shapes[x]
        group = rng.choice([g for g in (1, 2, 3) if c % g == 0])
        filters, bias = c if same else group * rng.randint(1, 3), rng.random() < 0.7
        while True:
            k, p, s, d = ([rng.randint(low, high) for _ in sides] for low, high in [(1, 4), (0, 2), (1, 3), (1, 2)])
            if same:
                k, p, s, d = [3, 1], [1, 0], [1, 1], [1, 1]
            room = [sides[i] + 2 * p[i] - d[i] * (k[i] - 1) - 1 for i in (0, 1)]
            if min(room) >= 0:
                break
        form = rng.choice(["kernel_size: {0} kernel_size: {1} pad: {2} pad: {3} stride: {4} stride: {5}",
                           "kernel_h: {0} kernel_w: {1} pad_h: {2} pad_w: {3} stride_h: {4} stride_w: {5}"])
        settings = f"num_output: {filters} group: {group} bias_term: {bias} dilation: {d} " + form.format(*k, *p, *s)
        shape = [n, filters] + [room[i] // s[i] + 1 for i in (0, 1)]
        [y] = self.add("Convolution", [x], [shape], f"{self.multipliers(1 + bias)} convolution_param {{ {settings} }}")
        return self.relu(y, in_place=True) if rng.random() < 0.4 else y

    def relu(self, x, in_place=False):
        settings = f"relu_param {{ negative_slope: {self.rng.choice([0, 0.1])} }}"
        return self.add("ReLU", [x], [self.shapes[x]], settings, in_place)[0]

    def pooling(self, x):
        rng, (n, c, *sides) = self.rng, self.shapes[x]
        settings, out = "global_pooling: true", [1, 1]
        if rng.random() < 0.9:
            k = [rng.randint(1, min(4, side)) for side in sides]
            p, s = [rng.randint(0, size - 1) for size in k], [rng.randint(1, size) for size in k]
            out = [-(-(sides[i] + 2 * p[i] - k[i]) // s[i]) + 1 for i in (0, 1)]
            out = [out[i] - (any(p) and (out[i] - 1) * s[i] >= sides[i] + p[i]) for i in (0, 1)]
            settings = "kernel_h: {} kernel_w: {} pad_h: {} pad_w: {} stride_h: {} stride_w: {}".format(*k, *p, *s)
        return self.add("Pooling", [x], [[n, c, *out]], f"pooling_param {{ pool: {rng.choice(['MAX', 'AVE'])} {settings} }}")[0]

    def lrn(self, x):
        region = self.rng.choice(["ACROSS_CHANNELS", "WITHIN_CHANNEL"])
        settings = f"lrn_param {{ local_size: {self.rng.choice([1, 3, 5])} alpha: 0.6 beta: 0.7 k: 2 norm_region: {region} }}"
        return self.add("LRN", [x], [self.shapes[x]], settings)[0]

    def softmax(self, x):
        return self.add("Softmax", [x], [self.shapes[x]], f"softmax_param {{ axis: {self.rng.randint(-3, 3)} }}")[0]

    def eltwise(self, x):
        bottoms = [x] + [self.convolution(x, same=True) for _ in range(self.rng.randint(1, 2))]
        coefficients = [self.rng.choice([1, -1, 0.5]) for _ in bottoms]
        settings = self.rng.choice(["operation: PROD", "operation: MAX", f"coeff: {coefficients}"])
        return self.add("Eltwise", bottoms, [self.shapes[x]], f"eltwise_param {{ {settings} }}")[0]

    def shuffle(self, x):
        shape, axis = self.shapes[x], self.rng.randint(0, 3)
        if shape[axis] < 2:
            return self.add("Split", [x], [shape] * 2)[1]
        cut = self.rng.randint(1, shape[axis] - 1)
        shapes = [shape[:axis] + [size] + shape[axis + 1 :] for size in (cut, shape[axis] - cut)]
        first, rest = self.add("Slice", [x], shapes, f"slice_param {{ axis: {axis - 4} slice_point: {cut} }}")
        return self.add("Concat", [self.relu(rest), first], [shape], f"concat_param {{ axis: {axis} }}")[0]

    def loss(self, x):
        rng = self.rng
        if rng.random() < 0.7 or self.shapes[x][1] < 2:
            n, *rest = self.shapes[x]
            if rng.random() < 0.5:
                [x] = self.add("Flatten", [x], [[n, int(np.prod(rest))]])
            settings = f"inner_product_param {{ num_output: 5 transpose: {rng.random() < 0.5} }}"
            [x] = self.add("InnerProduct", [x], [[n, 5]], settings)
        n, classes, *rest = self.shapes[x]
        label = f"label{self.count}"
        self.shapes[label], self.inputs[label] = [n, *rest], classes
        self.declare(label)
        ignore = rng.choice(["", "ignore_label: 1"])
        mode = rng.choice(["", "normalize: false", "normalization: FULL", "normalization: BATCH_SIZE"])
        self.add("Accuracy", [x, label], [[]], f"accuracy_param {{ top_k: {rng.randint(1, 2)} {ignore} }}")
        self.add("SoftmaxWithLoss", [x, label], [[]], f"loss_weight: {rng.choice([1, 0.3])} loss_param {{ {ignore} {mode} }}")


def random_case(rng):
    net = Net(rng)
    x = net.convolution("data")
    for _ in range(rng.randint(2, 7)):
        x = rng.choice([net.convolution, net.pooling, net.lrn, net.softmax, net.eltwise, net.shuffle, net.relu])(x)
        if rng.random() < 0.15:
            net.loss(x)
    net.loss(x)
    policy = rng.choice(['"fixed"', '"step" stepsize: 2', '"exp"', '"inv"', '"poly"', '"sigmoid" stepsize: 1',
                         '"multistep" stepvalue: 1 stepvalue: 1'])
    solver = (
        f'net: "net.prototxt" base_lr: 0.01 momentum: 0.8 weight_decay: 0.05 lr_policy: {policy} gamma: 0.5 power: 2\n'
        f"iter_size: {rng.randint(1, 2)} clip_gradients: {rng.choice([-1, 0.5])} "
        f'regularization_type: "{rng.choice(["L1", "L2"])}" max_iter: 3 snapshot_after_train: false solver_mode: CPU\n'
    )
    return net, solver


def save(folder, arrays):
    os.makedirs(folder)
    for name, array in arrays.items():
        np.save(f"{folder}/{name}.npy", np.array(array, dtype="<f4"))


def run_caffe(seed):
    net, solver = random_case(random.Random(seed))
    with open("net.prototxt", "w") as file:
        file.write("\n".join(net.lines) + "\n")
    with open("solver.prototxt", "w") as file:
        file.write(solver)
    numbers, solver = np.random.RandomState(seed), caffe.SGDSolver("solver.prototxt")
    parameters = {f"{layer}.{i}": blob for layer, blobs in solver.net.params.items() for i, blob in enumerate(blobs)}
    for blob in parameters.values():
        blob.data[...] = numbers.uniform(-0.4, 0.4, blob.data.shape)
    solver.net.save("weights.caffemodel")
    for name, classes in net.inputs.items():
        shape = net.shapes[name]
        solver.net.blobs[name].data[...] = numbers.randint(classes, size=shape) if classes else numbers.randn(*shape)
    save("input", {name: solver.net.blobs[name].data for name in net.inputs})
    solver.net.forward()
    # With every label ignored Caffe's accuracy is NaN, and ours is 0.
    save("forward", {name: np.nan_to_num(solver.net.blobs[name].data) for name in net.shapes if name not in net.inputs})
    solver.step(3)
    save("step3", {name: blob.data for name, blob in parameters.items()})


def differences(vaddr, device):
    for expected, command in [("forward", "test -model net.prototxt"), ("step3", "train -solver solver.prototxt")]:
        with tempfile.TemporaryDirectory() as dump:
            options = f"--weights weights.caffemodel --input input --device {device} --dump".split()
            ran = subprocess.run([vaddr, *command.split(), *options, dump], stdout=PIPE, stderr=PIPE, check=False)
            if ran.returncode:
                yield ran.stderr.decode()
                return
            for name in sorted(os.listdir(expected)):
                theirs, ours = np.load(f"{expected}/{name}"), np.load(f"{dump}/{name}")
                if ours.shape != theirs.shape or not np.allclose(ours, theirs, atol=2e-5, rtol=1e-4):
                    yield f"{expected}/{name}"


def main():
    vaddr, device, first, count, *keep = sys.argv[1:]
    vaddr, failed = os.path.abspath(vaddr), 0
    with tempfile.TemporaryDirectory() as scratch:
        root = os.path.abspath(keep[0]) if keep else scratch
        for seed in range(int(first), int(first) + int(count)):
            os.makedirs(f"{root}/random-{seed}")
            os.chdir(f"{root}/random-{seed}")
            run_caffe(seed)
            found = list(differences(vaddr, device))
            if found:
                failed += 1
                print(f"seed {seed} differs in", *found)
    print(f"{int(count) - failed} of {count} nets match")
    sys.exit(failed > 0)


main()
