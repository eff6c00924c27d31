"""A process's settings for its connections: tokens, TLS, and the timeout for a silent peer."""

import functools
import hmac
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from kvrelay.errors import SetupError
from kvrelay.net.addresses import Address, is_loopback
from kvrelay.net.tls import Tls
from kvrelay.net.up_token import find_token

TOKEN_VARIABLE = "KVRELAY_CLUSTER_TOKEN"
DEFAULT_PEER_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Network:
    """How one kind of connection is secured: within the fleet, or from a gateway's clients."""

    # API keys, or the passwords that stand for cluster tokens. The first is shown to peers, and
    # any is accepted, so that they can rotate under load.
    tokens: tuple[str, ...] = field(default=(), repr=False)
    # Paths of PEM files. Servers use TLS if `cert` is set, and clients if `ca` is.
    cert: str = ""
    key: str = ""
    ca: str = ""
    # A client must show a certificate that `ca` signed.
    mutual: bool = False
    # The name in the peers' certificates. Empty: the host that is dialled.
    server_name: str = ""
    peer_timeout_s: float = DEFAULT_PEER_TIMEOUT_S
    # Derived from the cluster tokens, in place of the files above. It proves the token by itself.
    token_tls: Tls | None = None

    @functools.cached_property
    def tls(self) -> Tls | None:
        """The certificates to use. None if connections are in the clear."""
        if not (self.cert or self.ca):
            return self.token_tls
        cert, key, ca = (Path(p).read_bytes() if p else b"" for p in (self.cert, self.key, self.ca))
        return Tls(cert, key, ca, self.mutual, self.server_name)

    @property
    def needs_bearer(self) -> bool:
        """Whether each gRPC call carries a token in its metadata."""
        return bool(self.tokens) and not self.token_tls

    def admits(self, authorization: bytes) -> bool:
        """Whether this `authorization` header holds an accepted token, or no token is required."""
        scheme, _, token = authorization.partition(b" ")
        return not self.tokens or (
            scheme.lower() == b"bearer"
            and any(hmac.compare_digest(token.strip(), own.encode()) for own in self.tokens)
        )

    def proof(self, subject: bytes) -> bytes:
        """An HMAC of `subject`, which proves that the token is known without revealing it."""
        return _proof(self.tokens[0], subject) if self.tokens else b""

    def accepts(self, proof: bytes, subject: bytes) -> bool:
        """Whether a peer made this `proof` with an accepted token, or no token is required."""
        proofs = (_proof(token, subject) for token in self.tokens)
        return not self.tokens or any(hmac.compare_digest(proof, own) for own in proofs)

    def check_host(self, host: str, insecure: bool) -> None:
        """Raises SetupError if a service of the fleet would be open to other machines."""
        if not (self.tokens or insecure or is_loopback(host)):
            raise SetupError(
                f"listening on {host} needs a cluster token: set {TOKEN_VARIABLE} to one secret on"
                " every service, or pass --insecure (KVRELAY_INSECURE=1) if you trust the network"
            )

    def check_public_host(self, host: str, insecure: bool) -> None:
        """Raises SetupError if a gateway would serve anyone on another machine."""
        if not (self.tokens or self.mutual or insecure or is_loopback(host)):
            raise SetupError(
                f"listening on {host} needs --api-key, or --insecure to let anyone in; their"
                " variables are KVRELAY_API_KEY and KVRELAY_INSECURE=1"
            )


def _proof(token: str, subject: bytes) -> bytes:
    return hmac.digest(token.encode(), subject, "sha256")


def cluster_network(
    cluster_token: str | None = None,
    cluster_tls_cert: str | None = None,
    cluster_tls_key: str | None = None,
    cluster_tls_ca: str | None = None,
    cluster_tls_name: str | None = None,
    cluster_mtls: bool = False,
    peer_timeout_seconds: float = DEFAULT_PEER_TIMEOUT_S,
) -> Network:
    """The settings between a fleet's services, from the flags of these names. Raises SetupError."""
    if (cluster_tls_cert or cluster_mtls or cluster_tls_name) and not cluster_tls_ca:
        raise SetupError("TLS within the fleet needs --cluster-tls-ca, to check its peers")
    tokens = read_tokens("--cluster-token", cluster_token)
    passwords, token_tls = _credentials(tokens, bool(cluster_tls_ca)) if tokens else ((), None)
    network = Network(
        passwords,
        cluster_tls_cert or "",
        cluster_tls_key or "",
        cluster_tls_ca or "",
        cluster_mtls,
        cluster_tls_name or "",
        peer_timeout_seconds,
        token_tls,
    )
    _check_files(network, "--cluster-tls")
    return network


def _credentials(tokens: tuple[str, ...], has_own_ca: bool) -> tuple[tuple[str, ...], Tls | None]:
    """The passwords and the certificates that cluster tokens stand for. Raises SetupError."""
    # `cryptography` is slow to import, and every command imports this module.
    from kvrelay.net.cluster_token import MIN_TOKEN_LENGTH, password_of, tls_of

    if any(len(token) < MIN_TOKEN_LENGTH for token in tokens):
        raise SetupError(
            f"--cluster-token is too short: it needs {MIN_TOKEN_LENGTH} characters or more, such"
            " as `openssl rand -hex 16` gives"
        )
    return tuple(map(password_of, tokens)), None if has_own_ca else tls_of(tokens)


def token_for(service: Address, given: str | None) -> str | None:
    """The cluster token for the fleet of that registry or gateway: the one given, or `up`'s."""
    return find_token(service) if given is None else given


def public_network(
    api_key: str | None, tls_cert: str | None, tls_key: str | None, tls_client_ca: str | None
) -> Network:
    """The settings for a gateway's clients, from the flags of these names. Raises SetupError."""
    tokens = read_tokens("--api-key", api_key)
    ca = tls_client_ca or ""
    network = Network(tokens, tls_cert or "", tls_key or "", ca, mutual=bool(ca))
    _check_files(network, "--tls")
    return network


def read_tokens(flag: str, text: str | None) -> tuple[str, ...]:
    """Splits a flag into tokens. Refuses an empty value, which may be an unset shell variable."""
    if text is not None and not text.strip():
        raise SetupError(f"{flag} is empty; give it a value, or unset it and its variable")
    tokens = () if text is None else tuple(token.strip() for token in text.split(","))
    if not all(re.fullmatch("[!-~]+", token) for token in tokens):
        raise SetupError(f"{flag} takes printable ASCII without spaces; commas separate several")
    return tokens


def _check_files(network: Network, prefix: str) -> None:
    """Raises SetupError for a bad TLS file. gRPC would only say that it cannot bind or connect."""
    if bool(network.cert) != bool(network.key) or (network.mutual and not network.cert):
        raise SetupError(f"give both {prefix}-cert and {prefix}-key")
    for path in filter(None, (network.cert, network.key, network.ca)):
        try:
            Path(path).read_bytes()
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if network.cert:
            context.load_cert_chain(network.cert, network.key, password="")
    except ssl.SSLError:
        pair = f"{network.cert} and {network.key}"
        raise SetupError(f"{pair} are not a PEM certificate and its unencrypted key") from None
    try:
        if network.ca:
            context.load_verify_locations(network.ca)
    except ssl.SSLError:
        raise SetupError(f"{network.ca} holds no PEM certificate") from None
