import os

import pytest

import vaddr

# PoCL reads this when it is first loaded, and the tests of several devices need two.
os.environ["POCL_DEVICES"] = "pthread pthread"
os.environ.pop("VADDR_OPTIONS", None)

ADD = "kernel void add(global float *p, float x) { p[get_global_id(0)] += x; }"


@pytest.fixture
def device():
    return vaddr.Device("opencl")


@pytest.fixture
def stream(device):
    return device.stream()


@pytest.fixture
def add(device):
    return device.compile(ADD, "add")
