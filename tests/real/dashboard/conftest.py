from tests.e2e.dashboard.conftest import visit  # noqa: F401
