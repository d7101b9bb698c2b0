"""Waits let other threads run, and Ctrl-C end them. A user event of PyOpenCL's holds the queue for as long as a test likes."""

import os
import signal
import threading

import numpy as np
import pyopencl as cl
import pytest

import vaddr

WAITS = {
    "read": lambda stream, a: stream.read(a),
    "write": lambda stream, a: stream.write(a, [1]),
    "upload": lambda stream, a: stream.upload([1]),
    "sync": lambda stream, a: stream.sync(),
    "event": lambda stream, a: stream.record().wait(),
    "device": lambda stream, a: stream.device.sync(),
    "asum": lambda stream, a: stream.asum(1, a),
}


@pytest.fixture
def held():
    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    queue, gate = cl.CommandQueue(context), cl.UserEvent(context)
    stream = vaddr.Device.adopt_opencl(context).adopt_stream(queue)
    a = stream.upload([0], np.float32)
    cl.enqueue_barrier(queue, [gate])
    stream.fill(a, 1)
    return stream, a, lambda: gate.set_status(cl.command_execution_status.COMPLETE)


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_another_thread_runs_during_a_wait(held, wait):
    stream, a, release = held
    released = threading.Event()
    threading.Timer(0.05, lambda: (released.set(), release())).start()
    wait(stream, a)
    assert released.is_set()


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_ctrl_c_ends_a_wait_and_the_stream_goes_on(held, wait):
    stream, a, release = held
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        wait(stream, a)
    signal.signal(signal.SIGINT, previous)
    release()
    assert stream.read(a)[0] == 1


def test_another_thread_runs_while_a_device_closes():
    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    queue, gate = cl.CommandQueue(context), cl.UserEvent(context)
    stream = vaddr.Device.adopt_opencl(context).adopt_stream(queue)
    a = stream.upload([0])
    cl.enqueue_barrier(queue, [gate])
    stream.fill(a, 1)
    released = threading.Event()
    threading.Timer(0.05, lambda: (released.set(), gate.set_status(cl.command_execution_status.COMPLETE))).start()
    del stream, a
    assert released.is_set()


def test_threads_share_a_device(device, add):
    total = device.stream().upload([0], np.float32)

    def count():
        stream = device.stream()
        for _ in range(200):
            stream.launch(add, 1, total, 1)

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert device.stream().read(total)[0] == 800
