"""Derives a fleet's credentials from its cluster token, so that the token itself is never sent.

scrypt stretches the token into the key of a certificate authority, which is thus the same on every
machine. Each process makes a key of its own, and has that authority sign it. So mutual TLS between
two processes proves that both know the token.
"""

import datetime
import functools
import hashlib
import hmac

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvrelay.net.tls import Tls

# Anyone who dials a service gets its certificate, and can then test guesses at the token offline.
MIN_TOKEN_LENGTH = 16

_SERVICE_NAME = "kvrelay"
# gRPC does not take Ed25519.
_CURVE = ec.SECP256R1()
# The certificates last as long as the token, and no machine's clock has a say.
_VALID_FROM = datetime.datetime(1970, 1, 1)
_VALID_UNTIL = datetime.datetime(9999, 12, 31)
_PEM = serialization.Encoding.PEM


def password_of(token: str) -> str:
    """What a service shows in place of the token, where the certificates are the operator's own."""
    return _derive(token, b"password").hex()


@functools.cache
def tls_of(tokens: tuple[str, ...]) -> Tls:
    """TLS settings that show a certificate from the first token's authority, and trust them all."""
    authorities = [_Authority(token) for token in tokens]
    key = ec.generate_private_key(_CURVE)
    alternative_name = x509.SubjectAlternativeName([x509.DNSName(_SERVICE_NAME)])
    return Tls(
        cert=authorities[0].sign(_name(_SERVICE_NAME), key, alternative_name),
        key=key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
        ca=b"".join(authority.certificate() for authority in authorities),
        mutual=True,
        server_name=_SERVICE_NAME,
    )


class _Authority:
    """The certificate authority that a token stands for."""

    def __init__(self, token: str) -> None:
        number = int.from_bytes(_derive(token, b"authority")) % (_CURVE.group_order - 1) + 1
        self._key = ec.derive_private_key(number, _CURVE)
        # TLS finds an issuer by its name, so two tokens' authorities must not share one.
        self._name = _name(f"kvrelay fleet {_derive(token, b'name').hex()[:16]}")

    def certificate(self) -> bytes:
        return self.sign(self._name, self._key, x509.BasicConstraints(ca=True, path_length=0))

    def sign(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType
    ) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=_VALID_FROM,
            not_valid_after=_VALID_UNTIL,
        )
        builder = builder.add_extension(extension, critical=True)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _derive(token: str, purpose: bytes) -> bytes:
    return hmac.digest(_stretched(token), purpose, "sha512")


@functools.cache
def _stretched(token: str) -> bytes:
    return hashlib.scrypt(token.encode(), salt=b"kvrelay cluster token", n=1 << 14, r=8, p=1)
