"""Messages between the training process and a worker.

Each batch takes two, so this does in one system call what multiprocessing's Connection does in two or three.
"""

import select
import socket

_HEADER_BYTES, _READ_BYTES = 8, 2**16


class Line:
    def __init__(self, end: socket.socket) -> None:
        self._end, self._received = end, bytearray()
        end.setblocking(True)  # whatever the program's default timeout is
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)

    def send(self, message: bytes) -> None:
        self._end.sendall(len(message).to_bytes(_HEADER_BYTES) + message)

    def has_message(self, milliseconds: int = 0) -> bool:
        """Whether one has begun to arrive, or the other end is closed. It waits so long for that."""
        return bool(self._received or self._poll.poll(milliseconds))

    def receive(self) -> bytes:
        """EOFError if the other end is closed."""
        received = self._received
        while len(received) < (end := _HEADER_BYTES + int.from_bytes(received[:_HEADER_BYTES])):
            if not (more := self._end.recv(_READ_BYTES)):
                raise EOFError
            received += more
        message = bytes(received[_HEADER_BYTES:end])
        del received[:end]
        return message

    def close(self) -> None:
        self._end.close()
