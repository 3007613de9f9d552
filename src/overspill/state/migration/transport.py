"""This module makes authenticated connections: by user on a Unix socket, by a secret over TCP."""

import contextlib
import datetime
import errno
import functools
import hashlib
import math
import os
import re
import socket
import ssl
import stat
import threading
import time
from pathlib import Path
from typing import Any

from overspill._base.errors import ArgumentError, MigrationError, warn
from overspill._base.optional import require
from overspill.quota.client import LONGEST_PATH, peer_of

SECRET_VARIABLE = "OVERSPILL_SECRET"

_TCP = re.compile(r"(?:tcp://)?(?:\[([^/\s]+)\]|([^/:\s]*)):([0-9]{1,5})")
_MIN_SECRET_LENGTH, _MAX_TIMEOUT = 16, 86400
_HANDSHAKE_SECONDS, _RETRY_SECONDS = 5.0, 0.05
_SOCKET_BUFFER = 4 << 20
_PURPOSE = "Overspill migration 1"
_FORMS = 'Give a socket\'s path, such as "/tmp/job.sock", or "HOST:PORT".'


def seconds(name: str, given: Any, most: float = math.inf) -> float:
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 < given <= most:
        raise ArgumentError(f"{name}= takes a positive number of seconds, not {given!r:.80}.")
    return float(given)


class MigrationEndpoint:
    """This is a checked address, at which the destination listens and the source connects."""

    def __init__(self, address: Any, secret: Any, timeout: Any) -> None:
        self.timeout = seconds("timeout", timeout, _MAX_TIMEOUT)
        text = str(address).strip() if isinstance(address, str | os.PathLike) else ""
        self.name, self._tcp, self._path = text, None, ""
        if isinstance(address, str) and (match := _TCP.fullmatch(text)):
            self._tcp = (match[1] or match[2], int(match[3]))
            if not 0 < self._tcp[1] < 65536:
                raise ArgumentError(f"There is no port {self._tcp[1]}. {_FORMS}")
            if not _is_host(self._tcp[0]):
                raise ArgumentError(f"{self._tcp[0]!r:.80} is no host. {_FORMS}")
            self._secret = _secret(secret)
            require("cryptography", extra="tls")
            return
        self._path = os.path.expanduser(re.sub("^unix:(//)?", "", text))  # noqa: PTH111
        is_path = isinstance(address, os.PathLike) or "/" in self._path or text.endswith(".sock")
        if not (is_path and self._path) or "\0" in text or "://" in self._path:
            raise ArgumentError(f"{address!r:.80} is no address. {_FORMS}")
        if len(os.fsencode(self._path)) > LONGEST_PATH:
            raise ArgumentError(f"A socket's path has at most {LONGEST_PATH} bytes. Shorten it.")

    def connect(self, cancelled: threading.Event) -> socket.socket:
        """Connect, retrying until the timeout because the destination may still be starting."""
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                connection = self._dial(deadline)
                break
            except OSError as error:
                if cancelled.wait(_RETRY_SECONDS) or time.monotonic() >= deadline:
                    raise MigrationError(
                        f"Nobody answers at {self.name}: {error.strerror or error}. Start "
                        "overspill.receive there, or raise timeout."
                    ) from None
        try:
            return self._authenticated(connection, is_server=False)
        except OSError as error:
            remedy = "Give both the same secret" if self._tcp else "Run both as one user"
            raise MigrationError(
                f"{self.name} is not this source's destination: {_cause(error)}. {remedy}."
            ) from None

    def accept(self) -> socket.socket:
        """Wait for the source, and turn away anyone else who connects."""
        with contextlib.ExitStack() as stack:
            try:
                listener = stack.enter_context(self._listen())
            except OSError as error:
                raise ArgumentError(
                    f"Cannot listen at {self.name}: {error.strerror}. Choose another address."
                ) from None
            if self._path:
                stack.callback(Path(self._path).unlink, missing_ok=True)
            while True:
                connection, _ = listener.accept()
                try:
                    return self._authenticated(connection, is_server=True)
                except OSError as error:
                    warn(f"A connection to {self.name} was refused: {_cause(error)}.")

    def _dial(self, deadline: float) -> socket.socket:
        if self._tcp:
            patience = min(_HANDSHAKE_SECONDS, max(_RETRY_SECONDS, deadline - time.monotonic()))
            return socket.create_connection((self._tcp[0] or "localhost", self._tcp[1]), patience)
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(self.timeout)
            connection.connect(self._path)
        except OSError:
            connection.close()
            raise
        return connection

    def _authenticated(self, connection: socket.socket, *, is_server: bool) -> socket.socket:
        try:
            connection.settimeout(_HANDSHAKE_SECONDS if is_server else self.timeout)
            if self._tcp:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                context = _tls_context(self._secret, is_server=is_server)
                connection = context.wrap_socket(connection, server_side=is_server)
            elif (user := peer_of(connection)[1]) != os.geteuid():
                raise PermissionError(errno.EPERM, f"it is user {user}'s")
            else:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
                if is_server and not connection.recv(1, socket.MSG_PEEK):  # It was only a probe.
                    raise ConnectionError(errno.ECONNRESET, "it said nothing")
        except BaseException:
            connection.close()
            raise
        connection.settimeout(self.timeout)
        return connection

    def _listen(self) -> socket.socket:
        if self._tcp:
            family = socket.AF_INET6 if ":" in self._tcp[0] else socket.AF_INET
            return socket.create_server(self._tcp, family=family)
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            is_socket = stat.S_ISSOCK(os.lstat(self._path).st_mode)
            if is_socket and probe.connect_ex(self._path) == errno.ECONNREFUSED:
                Path(self._path).unlink()  # The process that made it was killed.
        return socket.create_server(self._path, family=socket.AF_UNIX)


def _is_host(name: str) -> bool:
    try:
        return b"\0" not in name.encode("idna")
    except UnicodeError:
        return False


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return "it did not show that it has the secret"
    return str(error.strerror or error)


def _secret(given: Any) -> bytes:
    """Return the secret without the white space around it, since it often comes from a file."""
    given = os.environ.get(SECRET_VARIABLE, "") if given is None else given
    if isinstance(given, str):
        given = given.encode(errors="surrogateescape")
    secret = given.removeprefix(b"\xef\xbb\xbf").strip() if isinstance(given, bytes) else b""
    if len(secret) < _MIN_SECRET_LENGTH:
        raise ArgumentError(
            f"TCP needs a secret of at least {_MIN_SECRET_LENGTH} characters. Give both sides the "
            f"same in secret= or {SECRET_VARIABLE}, such as what `openssl rand -hex 32` prints."
        )
    return secret


def _tls_context(secret: bytes, *, is_server: bool) -> ssl.SSLContext:
    """Set up mutual TLS, in which both sides derive one certificate from the secret."""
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
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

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
