"""Runs TVM's own server on loopback, prints its port, and ends it when standard input closes."""

import socket
import sys

from tvm import rpc

with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    port = probe.getsockname()[1]
server = rpc.Server(host="127.0.0.1", port=port, port_end=port + 100, key=sys.argv[1], silent=True)
print(server.port, flush=True)
sys.stdin.read()
server.terminate()
