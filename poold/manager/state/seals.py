"""Proofs of revocations. With one, a joined host can repeat what a restore has undone, but revoke nothing else."""

import hmac

from poold.manager.state.records import AUTHORITY_KEY
from poold.manager.state.registry import Registry


def key_seal(registry: Registry, digest: str, created_at: float) -> str:
    return _seal(registry, f"key {digest} {created_at:f}")


def host_seal(registry: Registry, fingerprint: str) -> str:
    return _seal(registry, f"host {fingerprint}")


def is_genuine(given: str, seal: str) -> bool:
    return bool(seal) and hmac.compare_digest(given.encode(errors="replace"), seal.encode())


def _seal(registry: Registry, subject: str) -> str:
    """Empty in a pool without a CA. Every backup that has a joined host also has the CA's key."""
    if (key := registry.secrets.get(AUTHORITY_KEY)) is None:
        return ""
    return hmac.digest(key.value.encode(), subject.encode(errors="replace"), "sha256")[:16].hex()
