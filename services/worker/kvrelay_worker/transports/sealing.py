"""Encrypts and checks the KV of one `tcp` read, as one AES-256-GCM message under a key of its own.

TLS carries that key. It does not carry the KV, since Python takes a call for each of its 16 KiB
records. The tag covers every byte, so it also finds damage where there is no TLS.
"""

import secrets

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from kvrelay.v1.tcp_pb2 import ReadRequest
from kvrelay_worker.kv.cache import Bytes
from kvrelay_worker.transports.base import ChecksumMismatch
from kvrelay_worker.transports.connection import Connection, FrameError

# GCM's limit for one message is just under 64 GiB.
MAX_MESSAGE_BYTES = 32 << 30

_KEY_BYTES = 32
_TAG_BYTES = 16
# No key is used twice, so the nonce may be.
_NONCE = bytes(12)


class _Scratch:
    """A buffer for ciphertext, as large as the largest part so far."""

    _buffer = np.empty(0, np.uint8)

    def sized(self, size_bytes: int) -> Bytes:
        if size_bytes > len(self._buffer):
            self._buffer = np.empty(size_bytes, np.uint8)
        return self._buffer[:size_bytes]


class Sealer:
    """Encrypts and sends a read's bytes, at the source. The reader needs `key` first."""

    def __init__(self, connection: Connection, request: ReadRequest) -> None:
        self.key = secrets.token_bytes(_KEY_BYTES)
        self._connection = connection
        self._scratch = _Scratch()
        self._cipher = Cipher(algorithms.AES(self.key), modes.GCM(_NONCE)).encryptor()
        self._cipher.authenticate_additional_data(request.SerializeToString(deterministic=True))

    def send(self, part: Bytes) -> None:
        sealed = self._scratch.sized(len(part))
        self._cipher.update_into(part.data, sealed.data)
        self._connection.send_raw(sealed)

    def finish(self) -> None:
        self._cipher.finalize()
        self._connection.send_raw(self._cipher.tag)


class Opener:
    """Receives and decrypts them, at the reader. None may be used before `finish` returns."""

    def __init__(self, connection: Connection, request: ReadRequest, key: bytes) -> None:
        if len(key) != _KEY_BYTES:
            raise FrameError("the response has no key")
        self._connection = connection
        self._scratch = _Scratch()
        self._cipher = Cipher(algorithms.AES(key), modes.GCM(_NONCE)).decryptor()
        self._cipher.authenticate_additional_data(request.SerializeToString(deterministic=True))

    def receive(self, part: Bytes) -> None:
        sealed = self._scratch.sized(len(part))
        self._connection.receive_raw(sealed)
        self._cipher.update_into(sealed.data, part.data)

    def finish(self) -> None:
        tag = bytearray(_TAG_BYTES)
        self._connection.receive_raw(tag)
        try:
            self._cipher.finalize_with_tag(bytes(tag))
        except InvalidTag:
            raise ChecksumMismatch("the bytes changed on their way") from None
