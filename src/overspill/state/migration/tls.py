"""This module sets up mutual TLS: both sides derive one certificate from a shared secret."""

import datetime
import functools
import hashlib
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

_PURPOSE = "Overspill migration 1"


def context(secret: bytes, *, is_server: bool) -> ssl.SSLContext:
    certificate, key = _identity(secret)
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.check_hostname, made.verify_mode = False, ssl.CERT_REQUIRED
    made.load_verify_locations(cadata=certificate.decode())
    with os.fdopen(os.memfd_create("identity"), "wb", buffering=0) as file:  # It needs a path.
        file.write(certificate + key)
        made.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return made


@functools.lru_cache(1)
def _identity(secret: bytes) -> tuple[bytes, bytes]:
    """Return the certificate and key. Ed25519 is deterministic, so both sides get the same ones."""
    seed = hashlib.scrypt(secret, salt=_PURPOSE.encode(), n=1 << 14, r=8, p=1, dklen=32)
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _PURPOSE)])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, None)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return certificate.public_bytes(pem), key.private_bytes(pem, form, serialization.NoEncryption())
