from poold.auth.keyring import Keyring

__all__ = ["Keyring"]
