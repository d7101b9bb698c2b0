"""TVM's own client against `vaddr serve`. The argument is the path of the `vaddr` binary."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest

import numpy as np
import tvm
import tvm_ffi
from numpy.testing import assert_array_equal
from tvm import rpc, te

VADDR = sys.argv.pop(1)
SCALE = "kernel void scale(global float *p, float by, char add) { p[get_global_id(0)] = p[get_global_id(0)] * by + add; }"


@contextlib.contextmanager
def serving(*flags):
    """Ends the server with SIGTERM while its clients are still connected."""
    with tempfile.TemporaryDirectory() as folder:
        command = [VADDR, "serve", "--port", "0", *flags]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
            try:
                host, port = server.stdout.readline().split()[-1].split(":")
                assert host == "127.0.0.1"
                yield lambda **options: rpc.connect(host, int(port), **options)
            finally:
                server.send_signal(signal.SIGTERM)
                log = server.communicate(timeout=60)[1]
        assert server.returncode == 0 and "no encryption" in log and "panicked" not in log, log
        assert not os.listdir(folder)


def generated_kernel(length, group):
    a, b = te.placeholder((length,), name="a"), te.placeholder((length,), name="b")
    c = te.compute((length,), lambda i: a[i] * 2 + b[i], name="c")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([a, b, c]).with_attr("global_symbol", "axpy"))
    outer, inner = schedule.split(schedule.get_loops(schedule.get_sblock("c"))[0], [None, group])
    schedule.bind(outer, "blockIdx.x")
    schedule.bind(inner, "threadIdx.x")
    return tvm.compile(schedule.mod, target="opencl").mod.imports[0].inspect_source()


class StockClient(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        server = serving("--device", "cpu", "opencl", "--device", "opencl", "--allow-kernels", "--max-packet", "100001")
        cls.connect = staticmethod(server.__enter__())
        cls.addClassCleanup(server.__exit__, None, None, None)

    def setUp(self):
        self.remote = self.connect()
        self.devices = [self.remote.cpu(), self.remote.cl(), self.remote.cl(1)]

    def call(self, name, *args):
        return self.remote.get_function("vaddr." + name)(*args)

    def refused(self, naming):
        return self.assertRaisesRegex(RuntimeError, naming)

    def test_tensors_of_any_type_and_shape_come_back(self):
        random = np.random.default_rng(1)
        for device in self.devices:
            for dtype in ["bool", "int8", "uint16", "float16", "float32", "int64", "float64"]:
                for shape in [(), (0, 3), (7,), (3, 5, 2), (301, 211)]:
                    values = random.integers(0, 100, shape).astype(dtype)
                    assert_array_equal(tvm.runtime.tensor(values, device).numpy(), values)
            assert_array_equal(tvm.runtime.empty((999,), "int32", device, "global").numpy(), 0)
            with self.refused("global.texture"):
                tvm.runtime.empty((4, 4, 4), "float32", device, "global.texture")

    def test_device_attributes_and_streams(self):
        for device in self.devices:
            self.assertTrue(device.exist and device.device_name and device.driver_version)
            self.assertEqual(device.total_global_memory, 2 << 30)
            self.assertIsNone(device.max_clock_rate)
            stream = device.create_raw_stream()
            device.set_raw_stream(stream)
            assert_array_equal(tvm.runtime.tensor(np.arange(3), device).numpy(), [0, 1, 2])
            device.sync(stream)
            device.free_raw_stream(stream)
        opencl = self.remote.cl()
        self.assertGreaterEqual(opencl.max_threads_per_block, opencl.max_thread_dimensions[2])
        self.assertTrue(opencl.warp_size and opencl.multi_processor_count and opencl.max_shared_memory_per_block)
        self.assertFalse(self.remote.cl(2).exist or self.remote.cuda().exist)
        with self.refused("no cuda:0"):
            tvm.runtime.empty((1,), "int8", self.remote.cuda())

    def test_every_type_of_value_is_echoed(self):
        for value in [None, True, -(2**63), 1.5, "", "short", "ünïcödé" * 9, b"", b"\0\xff", b"long" * 9, tvm_ffi.dtype("int8x4")]:
            self.assertEqual(self.call("echo", value), value)
        self.assertEqual(self.call("echo", self.remote.cl(1)), tvm.opencl(1))
        assert_array_equal(self.call("echo", tvm.runtime.tensor(np.arange(3), self.remote.cl())).numpy(), [0, 1, 2])
        with self.assertRaises(AttributeError):
            self.remote.get_function("no.such.function")

    def test_a_slice_is_a_true_view(self):
        for device in self.devices:
            expected = np.arange(30, dtype="float32").reshape(10, 3)
            whole = tvm.runtime.tensor(expected, device)
            view = self.call("slice", self.call("slice", whole, 2), 1, -4)
            assert_array_equal(view.numpy(), expected[3:6])
            expected[3:6] *= -1
            view.copyfrom(expected[3:6])
            whole._create_view((2, 3), relative_byte_offset=48).copyto(whole._create_view((2, 3), relative_byte_offset=96))
            expected[8:] = expected[4:6]
            assert_array_equal(whole.numpy(), expected)
            with self.refused("rows 4 to 11 are outside an axis of 10"):
                self.call("slice", whole, 4, 11)
            del whole
            assert_array_equal(view.numpy(), expected[3:6])
            self.assertEqual(json.loads(self.call("stats", device))["client_bytes"], 120)
            del view
            self.assertEqual(json.loads(self.call("stats", device))["client_bytes"], 0)

    def test_a_fill_repeats_its_pattern(self):
        x = tvm.runtime.empty((5,), "int32", self.remote.cl())
        self.call("fill", self.call("slice", x, 1, 4), np.int32(7).tobytes())
        assert_array_equal(x.numpy(), [0, 7, 7, 7, 0])
        with self.refused("1, 2, 4"):
            self.call("fill", x, b"fives")

    def test_copies_between_two_devices(self):
        first = tvm.runtime.tensor(np.arange(5), self.remote.cl())
        assert_array_equal(first.copyto(self.remote.cl(1)).numpy(), np.arange(5))

    def test_a_kernel_that_tvm_generated_runs_on_slices(self):
        source = generated_kernel(64, 16)
        self.remote.upload(bytearray(source.encode()), "axpy.cl")
        module = self.call("echo", self.remote.load_module("axpy.cl"))
        for kernel in [module["axpy_kernel"], self.call("compile", source, "axpy_kernel")]:
            for device in self.devices[1:]:
                expected = np.arange(200, dtype="float32")
                whole = tvm.runtime.tensor(expected, device)
                kernel(*[self.call("slice", whole, start, start + 64) for start in (1, 66, 133)], 64, None, 16)
                expected[133:197] = expected[1:65] * 2 + expected[66:130]
                assert_array_equal(whole.numpy(), expected)
        with self.assertRaises(AttributeError):
            module["absent"]

    def test_kernel_arguments_are_converted_or_named(self):
        scale, x = self.call("compile", SCALE, "scale"), tvm.runtime.tensor(np.ones(4, "float32"), self.remote.cl())
        scale(x._create_view((2,), relative_byte_offset=4), 3, -1, 2)
        assert_array_equal(x.numpy(), [1, 2, 2, 1])
        for args, naming in [
            ((x, 1.0, 256, 4), "argument 2: expected an integer of 1 bytes, found 256"),
            ((x, 1.0, 0.5, 4), "found a float"),
            ((12345, 1.0, 0, 4), "expected a pointer, found an int"),
            ((x, 1.0, 0), "global sizes"),
            ((x, 1.0, 0, -4), "expected a size"),
            ((x, 1.0, 0, 4, None, 2, 2), "local size has 2"),
            ((tvm.runtime.empty((4,), "float32", self.remote.cpu()), 1.0, 0, 4), "does not compile"),
        ]:
            with self.refused(naming):
                scale(*args)
        with self.refused("nonsense"):
            self.call("compile", "kernel void k() { nonsense; }", "k")

    def test_uploads_are_text_or_refused_and_never_paths(self):
        for name in ["../escape.cl", "folder/a b.cl"]:
            self.remote.upload(bytearray(b"\xef\xbb\xbf// caf\xe9\r\n" + SCALE.encode() + b" // end"), name)
            self.assertIn(SCALE.encode(), self.remote.download(name))
            self.remote.load_module(name)["scale"]
            self.assertEqual(self.remote.listdir("."), name)
            self.remote.remove(name)
        with self.refused("uploaded no file"):
            self.remote.download(VADDR)
        self.remote.upload(bytearray(b"\x7fELF\0"), "native.so")
        with self.refused("native code is never loaded"):
            self.remote.load_module("native.so")
        with self.refused("exceeds the limit of 100001"):
            self.remote.upload(bytearray(200_000), "large")
        self.assertEqual(self.call("echo", 1), 1)

    def test_a_session_times_out(self):
        remote = self.connect(session_timeout=1)
        time.sleep(1.5)
        with self.assertRaisesRegex(Exception, "RPCSessionTimeoutError|time limit"):
            remote.get_function("vaddr.echo")

    def test_a_key_and_no_kernels(self):
        with serving("--device", "opencl", "--key", "lab") as connect:
            with self.refused("cannot find server"):
                connect(key="other")
            self.remote = connect(key="lab")
            with self.refused("--allow-kernels"):
                self.call("compile", SCALE, "scale")


unittest.main()
