"""One Kafka connection that sends exactly what it is told to, and never retries."""

import select
import socket
import struct
from collections import deque
from typing import Any, Self

from .codec import Decoder, Encoder, Message, schema


def frame(payload: bytes) -> bytes:
    return struct.pack(">i", len(payload)) + payload


def header(api: str, version: int, correlation_id: int = 0) -> bytes:
    request = schema(f"{api}Request", version)
    fixed = struct.pack(">hhih", request.api_key, version, correlation_id, 3) + b"raw"
    return fixed + b"\0" * request.flexible


def encode(api: str, version: int, body: Message) -> Encoder:
    return Encoder(schema(f"{api}Request", version), body)


class Connection:
    def __init__(self, address: str, timeout: float = 30) -> None:
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), timeout)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sent = 0
        self._awaited: deque[tuple[str, int, int]] = deque()

    def call(self, api: str, version: int, /, **body: Any) -> Message:
        self.send(api, version, **body)
        return self.receive()

    def send(self, api: str, version: int, /, **body: Any) -> None:
        """Sends without waiting. `receive` returns the replies in order."""
        self._sent += 1
        if body.get("acks") != 0:
            self._awaited.append((api, version, self._sent))
        payload = header(api, version, self._sent) + encode(api, version, body).data
        self.socket.sendall(frame(payload))

    def receive(self) -> Message:
        api, version, correlation_id = self._awaited.popleft()
        response = schema(f"{api}Response", version)
        decoder = Decoder(self.read_frame(), response.flexible)
        if (answered := decoder.fixed(">i")) != correlation_id:
            raise AssertionError(f"request {correlation_id} got the reply to {answered}")
        if api != "ApiVersions":
            decoder.struct(())  # The header's tagged fields.
        body = decoder.struct(response.fields)
        decoder.finish()
        return body

    def read_frame(self) -> bytes:
        return self._read(int.from_bytes(self._read(4)))

    def has_reply(self, seconds: float = 0) -> bool:
        """Whether the server sends anything, or hangs up, within that time."""
        return bool(select.select([self.socket], [], [], seconds)[0])

    def is_closed_by_server(self) -> bool:
        """Waits for the next byte, and says whether the connection ended instead."""
        try:
            return self.socket.recv(1, socket.MSG_PEEK) == b""
        except ConnectionError:
            return True

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (chunk := self.socket.recv(min(count - len(data), 1 << 20))):
                raise ConnectionResetError("the server closed the connection")
            data += chunk
        return bytes(data)

    def close(self) -> None:
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
