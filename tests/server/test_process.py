"""A port that is taken gets a message, whenever that is found."""

import socket
import sys

import pytest

from bitlathe._server import process


def test_a_port_that_is_in_use():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(OSError, match=f"cannot listen on 127.0.0.1 port {port} .*--port"):
            process.bind("127.0.0.1", port)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the second bind fails")
def test_a_port_that_is_taken_while_the_model_loads():
    with process.bind("127.0.0.1", 0) as ours:
        port = ours.getsockname()[1]
        with (
            socket.create_server(("127.0.0.1", port)),
            pytest.raises(OSError, match=f"cannot listen on 127.0.0.1 port {port} .*--port"),
        ):
            process.run(lambda: None, None, ours, print)
