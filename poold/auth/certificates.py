"""Keys and certificates, all in PEM. Import this only where it is used, since the library takes memory."""

import hashlib
from datetime import UTC, datetime, timedelta
from typing import Self

from attrs import field, frozen
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from poold.domain.errors import invalid
from poold.net.identity import HOST_NAME, TRUSTED_NAME

_AUTHORITY_LASTS = timedelta(days=36_500)
_HOST_LASTS = timedelta(days=90)
# The clock of a new host may be wrong.
_BACKDATED = timedelta(days=1)


def new_private_key() -> str:
    return _pem_of(ec.generate_private_key(ec.SECP256R1()))


def private_key_in(pem: str) -> str:
    return _pem_of(_private(pem))


def public_key_of(private_key: str) -> str:
    return _private(private_key).public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


@frozen
class Authority:
    key: str = field(repr=False)
    certificate: str

    @classmethod
    def new(cls) -> Self:
        key, name = _private(new_private_key()), _name("poold")
        draft = _draft(name, name, key.public_key(), _AUTHORITY_LASTS)
        return cls(_pem_of(key), _signed(draft.add_extension(x509.BasicConstraints(True, 0), critical=True), key))

    @staticmethod
    def fingerprint(public_key: str) -> str:
        der = _public(public_key).public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        return hashlib.sha256(der).hexdigest()

    def chain_for(self, public_key: str, *, is_trusted: bool) -> str:
        """A certificate names no address, so it holds wherever its host moves. Its subject is the key's fingerprint."""
        names = (HOST_NAME, TRUSTED_NAME) if is_trusted else (HOST_NAME,)
        uses = ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH
        draft = (
            _draft(_name(self.fingerprint(public_key)), _name("poold"), _public(public_key), _HOST_LASTS)
            .add_extension(x509.BasicConstraints(False, None), critical=True)
            .add_extension(x509.SubjectAlternativeName(list(map(x509.DNSName, names))), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        return _signed(draft, _private(self.key)) + self.certificate


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, lasts: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), now - _BACKDATED, now + lasts)


def _signed(draft: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> str:
    return draft.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _pem_of(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption()).decode()


def _private(pem: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def _public(pem: str) -> ec.EllipticCurvePublicKey:
    try:
        if isinstance(key := serialization.load_pem_public_key(pem.encode()), ec.EllipticCurvePublicKey):
            return key
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise invalid("public_key must be an elliptic-curve key in PEM.", "public_key")
