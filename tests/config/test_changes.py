"""Which keys a reload changes."""

import attrs

from poold.config import changes
from poold.config.schema import Config, TlsConfig


def test_every_key_listed_as_live_exists():
    config = Config()

    assert all(hasattr(config, table) for table in changes._WHOLE_TABLES)
    for table, keys in changes._KEYS.items():
        assert keys <= attrs.fields_dict(type(getattr(config, table))).keys()


def test_a_certificate_can_be_replaced_but_https_cannot_be_turned_on_or_off():
    plain, first, second = Config(), *(Config(tls=TlsConfig(cert=name, key="key")) for name in ("first", "second"))

    assert changes.changes_between(first, second).config == second
    for running, new in ((plain, first), (first, plain)):
        outcome = changes.changes_between(running, new)
        assert (outcome.config, outcome.needs_restart) == (running, ("tls.cert", "tls.key"))
