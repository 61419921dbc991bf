"""Makes a throwaway authority, and a certificate for each party on this host. Needs `cryptography`."""

import datetime
import ipaddress
import sys
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def make_certificates(folder: Path, parties: Sequence[str] = ("active", "passive")) -> None:
    """Writes ca.pem, and for each party NAME.pem and NAME.key, which name NAME.example."""
    folder.mkdir(parents=True, exist_ok=True)
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", *parties)}
    names = {name: x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]) for name in keys}
    hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    for name, key in keys.items():
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(
            names["ca"], names[name], key.public_key(), serial, now - day, now + day
        )
        usage = [name != "ca", *[False] * 4, name == "ca", *[False] * 3]  # To sign messages, or certificates.
        for extension, critical in (
            (x509.BasicConstraints(name == "ca", None), True),
            (x509.KeyUsage(*usage), True),
            (x509.SubjectAlternativeName([x509.DNSName(f"{name}.example"), *hosts]), False),
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(keys["ca"].public_key()), False),
        ):
            builder = builder.add_extension(extension, critical)
        pem = serialization.Encoding.PEM
        (folder / f"{name}.pem").write_bytes(builder.sign(keys["ca"], hashes.SHA256()).public_bytes(pem))
        if name != "ca":
            (secret := folder / f"{name}.key").touch(0o600)
            secret.write_bytes(
                key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
            )


if __name__ == "__main__":
    make_certificates(Path(sys.argv[1]))
