"""tinygrad from PyPI on the device VADDR. It opens each device once, so each set of options has its own number."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tinygrad import Context, Device, GlobalCounters, Tensor, TinyJit, Variable, dtypes, nn

import vaddr
import vaddr.tinygrad

MIB = 1 << 20
ROOMY, TIGHT, OTHER_TIGHT = "VADDR", "VADDR:1", "VADDR:2"
os.environ["VADDR_DEVICES"] = "opencl:0.0;opencl:0.1,budget=2MiB,spill=on;opencl:0.0,budget=2MiB,spill=on"


@pytest.fixture(autouse=True)
def default_device():
    with Context(DEV="VADDR"):
        yield


def stats(device):
    return Device[device].vaddr.stats()


def python(*args, **variables):
    return subprocess.run([sys.executable, *map(str, args)], env=os.environ | variables, capture_output=True, text=True)


def test_a_slice_at_any_offset_is_a_view():
    whole = Tensor(np.arange(64, dtype=np.float32)).realize()
    kernels, live_bytes = GlobalCounters.kernel_count, stats(ROOMY).live_bytes
    part = whole[3:10].contiguous().realize()
    assert (GlobalCounters.kernel_count, stats(ROOMY).live_bytes) == (kernels, live_bytes)
    assert (part * 2).tolist() == list(range(6, 20, 2))


@pytest.mark.parametrize("dtype", [dtypes.bool, dtypes.int8, dtypes.uint16, dtypes.int64, dtypes.half, dtypes.double])
def test_each_type_computes(dtype):
    values = Tensor([0, 1, 1, 0, 1]).cast(dtype).realize()
    assert (values[1:].contiguous() * values[:4]).tolist() == [0, 1, 0, 0]


def test_a_jit_is_one_graph_that_takes_new_inputs_and_sizes():
    @TinyJit
    def total(x):
        return ((x * 2).realize() + 1).realize().sum().realize()

    for length in (3, 9, 1, 10, 4):
        values = np.arange(10, dtype=np.float32) + length
        before = GlobalCounters.kernel_count
        result = total(Tensor(values).realize()[: Variable("n", 1, 10).bind(length)])
        assert result.item() == (values[:length] * 2 + 1).sum()
    assert GlobalCounters.kernel_count - before == 2, "the upload, and one graph"


def late_view(x):
    rows = (x + 1).realize()[2:4].contiguous().realize()
    return rows + ((x * 2).realize() + 3).realize()[2:4]


def whole(values):
    return Tensor(values).realize()


def sharded(values):
    return Tensor(values).shard((ROOMY, TIGHT), 0).realize()


JITS_ON_VIEWS = {
    "a copy of a slice": (whole, lambda x: x[2:4].to(TIGHT) + 1, lambda x: x[2:4] + 1),
    "a slice of the input": (whole, lambda x: (x[2:4].contiguous() + 1).contiguous() * 2, lambda x: 2 * x[2:4] + 2),
    "a cast of the input": (whole, lambda x: (x.bitcast("int32").contiguous() + 0).contiguous().bitcast("float32") + 1, lambda x: x + 1),
    "a gathered input": (sharded, lambda x: x.to(ROOMY) + 1, lambda x: x + 1),
    "a sliced batch": (lambda values: whole(values)[2:4].contiguous(), lambda x: (x + 1).contiguous() * 2, lambda x: 2 * x[2:4] + 2),
    "a slice as the output": (whole, lambda x: ((x + 1).realize(), x[2:4].contiguous())[1], lambda x: x[2:4]),
    "a view of a temporary": (whole, late_view, lambda x: 3 * x[2:4] + 4),
}


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize(("prepare", "function", "expected"), JITS_ON_VIEWS.values(), ids=JITS_ON_VIEWS)
def test_a_jit_follows_its_inputs_through_views(prepare, function, expected, prune):
    run, inputs = TinyJit(function, prune=prune), []
    for values in np.arange(5 * 64, dtype=np.float32).reshape(5, 8, 8):
        inputs.append(prepare(values))
        assert_array_equal(run(inputs[-1]).numpy(), expected(values))


def chain(devices):
    """Its temporaries of 512 KiB are each needed twice, as those of a net are."""

    @TinyJit
    def run(x):
        layers = [x]
        for _ in range(6):
            layers.append((layers[-1] * 0.5 + 1).contiguous())
        for layer in reversed(layers[1:]):
            x = (x.flip(1) + layer).contiguous()
        return x.realize()

    random = np.random.default_rng(3)
    inputs = (Tensor(random.random((4, 32768), np.float32)) for _ in range(6))
    return run, [run((x.shard(devices, 0) if isinstance(devices, tuple) else x.to(devices)).realize()).numpy() for x in inputs]


@pytest.mark.parametrize("devices", [TIGHT, (TIGHT, OTHER_TIGHT)])
def test_a_jit_spills_with_the_same_bits_and_keeps_nothing_dead(devices):
    before = stats(TIGHT)
    _jit, results = chain(devices)
    assert_array_equal(results, chain(ROOMY)[1])
    after = stats(TIGHT)
    assert after.peak_reserved_bytes <= 2 * MIB and after.spilled_bytes > before.spilled_bytes
    arenas = [label for label in Device[TIGHT].vaddr.report()["labels"] if label["label"] == "JIT arena"]
    assert [arena["live_bytes"] for arena in arenas] == [0]


def test_sharded_training_copies_between_devices():
    def losses(devices):
        random = np.random.default_rng(4)
        weights, x, y = (Tensor(random.random(shape, np.float32)) for shape in ((8, 2), (16, 8), (16, 2)))
        if devices:
            weights, x, y = weights.shard(devices), x.shard(devices, 0), y.shard(devices, 0)
        optimizer = nn.optim.SGD([weights], 0.05)

        @TinyJit
        def learn():
            optimizer.zero_grad()
            return (x @ weights - y).square().mean().backward().realize(*optimizer.schedule_step())

        with Context(TRAINING=1):
            return [learn().item() for _ in range(5)]

    sharded = losses((ROOMY, TIGHT))
    assert_allclose(sharded, losses(None), rtol=1e-5)
    assert sharded == sorted(sharded, reverse=True)


def test_kernels_are_timed():
    x = Tensor(np.ones((128, 128), np.float32)).realize()
    with Context(DEBUG=2):
        before = GlobalCounters.time_sum_s
        (x @ x).realize()
    assert 0 < GlobalCounters.time_sum_s - before < 60


def test_weights_load_from_a_file(tmp_path):
    weights = np.arange(9, dtype=np.float32)
    nn.state.safe_save({"w": Tensor(weights)}, str(tmp_path / "w.safetensors"))
    assert_array_equal(nn.state.safe_load(tmp_path / "w.safetensors")["w"].to(TIGHT).numpy(), weights)


def test_a_missing_device_names_the_variable():
    with pytest.raises(vaddr.NoDeviceError, match="VADDR_DEVICES"):
        Device["VADDR:3"]


def test_an_unmodified_script_gets_the_device_its_arguments_and_the_search(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys\nfrom tinygrad import Tensor\nx = Tensor([1] * 8) + 1\nprint(x.tolist()[6:], x.device, sys.argv[1:])")
    trace, cache = tmp_path / "trace.json", tmp_path / "cache.db"
    run = python("-m", "vaddr.tinygrad", script, "-m", VADDR_OPTIONS=f"trace={trace}", BEAM="1", PARALLEL="0", CACHEDB=str(cache))
    assert run.stdout == "[2, 2] VADDR ['-m']\n", run.stderr
    assert trace.read_text().count('"name":"test"') > 3, "the search times several kernels"
    assert "no script" in python("-m", "vaddr.tinygrad", tmp_path / "missing.py").stderr


def test_another_version_is_refused_by_name(tmp_path):
    (tmp_path / "tinygrad-9.0.dist-info").mkdir()
    (tmp_path / "tinygrad-9.0.dist-info/METADATA").write_text("Name: tinygrad\nVersion: 9.0\n")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import vaddr.tinygrad"
    assert "tested with tinygrad 0.14.0, and this is tinygrad 9.0" in python("-c", program).stderr
    assert python("-c", program, VADDR_ANY_TINYGRAD="1").returncode == 0


def test_the_example_trains_in_less_memory_than_it_needs():
    def train(options):
        script = Path(__file__).parents[2] / "examples/tinygrad/train.py"
        return python("-m", "vaddr.tinygrad", script, 4, VADDR_DEVICES="opencl;opencl", VADDR_OPTIONS=options)

    roomy, tight, refused = train(""), train("budget=6MiB,spill=on"), train("budget=6MiB")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", tight.stdout)]
    assert len(losses) == 4 and losses[-1] < losses[0], tight.stderr
    assert tight.stdout.splitlines()[:4] == roomy.stdout.splitlines()[:4]
    assert "OutOfMemoryError" in refused.stderr
