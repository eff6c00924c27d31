"""What one side of a TLS connection shows and trusts, for gRPC and for Python's `ssl`."""

import functools
import os
import ssl
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tls:
    """Certificates and a key, in PEM. A server needs `cert`, and a client `ca`."""

    cert: bytes = b""
    key: bytes = field(default=b"", repr=False)
    ca: bytes = b""
    # A client must show a certificate that `ca` signed.
    mutual: bool = False
    # The name in the servers' certificates. Empty: the host that is dialled.
    server_name: str = ""


@functools.cache
def ssl_context(tls: Tls, is_server: bool) -> ssl.SSLContext:
    """A TLS 1.3 context with these settings, for connections that are not gRPC's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=tls.ca.decode("ascii", "ignore"))
    if is_server:
        context.verify_mode = ssl.CERT_REQUIRED if tls.mutual else ssl.CERT_NONE
        context.num_tickets = 0  # Connections are kept, and so never resumed.
    if tls.cert:
        # Python takes a key only from a file. This one is in memory, and has no name.
        with os.fdopen(os.memfd_create("kvrelay-key"), "wb", buffering=0) as file:
            file.write(tls.key + b"\n" + tls.cert)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
