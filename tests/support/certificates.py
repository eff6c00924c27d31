import trustme

from kvrelay.net.network import Network


class Authority:
    """Writes a certificate authority and one certificate that it has signed."""

    def __init__(self, folder, *names):
        folder.mkdir()
        self.ca, self.cert, self.key = (str(folder / f"{n}.pem") for n in ("ca", "cert", "key"))
        authority = trustme.CA()
        issued = authority.issue_cert(*names or ["127.0.0.1"])
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)

    def network(self, **fields):
        return Network(**{"cert": self.cert, "key": self.key, "ca": self.ca} | fields)
