from tests.e2e.host.conftest import host

__all__ = ["host"]
