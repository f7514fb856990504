"""The least that answers tritonclient: one connection at a time, one binary tensor in and out, and no checks."""

import json
import socket
import sys

import numpy as np
import onnxruntime

settings = onnxruntime.SessionOptions()
settings.add_session_config_entry("session.intra_op.allow_spinning", sys.argv[3])
session = onnxruntime.InferenceSession(sys.argv[1], settings)
listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
while True:
    with listener.accept()[0] as client, client.makefile("rb") as stream:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while stream.readline():
            headers = dict(line.lower().split(b":", 1) for line in iter(stream.readline, b"\r\n"))
            if b"inference-header-content-length" not in headers:
                client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
                continue
            (given,) = json.loads(stream.read(int(headers[b"inference-header-content-length"])))["inputs"]
            x = np.frombuffer(stream.read(given["parameters"]["binary_data_size"]), np.float32).reshape(given["shape"])
            y = session.run(None, {given["name"]: x})[0]
            output = {"name": "y", "datatype": "FP32", "shape": y.shape, "parameters": {"binary_data_size": y.nbytes}}
            text = json.dumps({"outputs": [output]}).encode()
            lengths = f"Content-Length: {len(text) + y.nbytes}\r\nInference-Header-Content-Length: {len(text)}"
            client.sendall(b"".join([f"HTTP/1.1 200 OK\r\n{lengths}\r\n\r\n".encode(), text, y.data]))
