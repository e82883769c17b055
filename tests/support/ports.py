"""Ports for servers that must be told theirs before they start."""

import atexit
import socket
import sys


def reserved_port():
    """A port that the system gives to nobody else while this process lives.

    On Linux, a server that sets SO_REUSEADDR can listen on a port that is held in this way. Other systems
    refuse that, so there the port is only known to be free now.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        atexit.register(holder.close)
    else:
        holder.close()
    return port
