"""Times TVM's own client on the port given: for each line of input, `write`, `read` or `call N`, it prints seconds."""

import sys
import time

import numpy as np
import tvm
from tvm import rpc

remote = rpc.connect("127.0.0.1", int(sys.argv[1]))
host = np.ones(64 << 20, "uint8")
tensor = tvm.runtime.empty(host.shape, "uint8", remote.cpu())
echo = remote.get_function(sys.argv[2])
for line in sys.stdin:
    action, _, count = line.strip().partition(" ")
    start = time.perf_counter()
    if action == "write":
        tensor.copyfrom(host)
    elif action == "read":
        tensor.numpy()
    else:
        for _ in range(int(count)):
            echo(1)
    print(time.perf_counter() - start, flush=True)
