"""What the kernel knows about a connection."""

import asyncio
import fcntl
import sys
import termios


def unacknowledged_bytes(transport: asyncio.Transport) -> int:
    """The bytes that were written and have not reached the peer, in the transport's buffer and in the kernel's."""
    try:
        queued = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    except (OSError, ValueError, AttributeError):
        queued = b""
    return transport.get_write_buffer_size() + int.from_bytes(queued, sys.byteorder)
