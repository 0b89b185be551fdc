"""Which roles this host runs, how peers reach it, and whether that is safe. These calls may block on DNS."""

import socket
from collections.abc import Collection
from contextlib import suppress
from itertools import combinations

import psutil
from yarl import URL

from poold.config.schema import LOCAL_HOST, Config, Role, Standing
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import StartupError
from poold.net.identity import HostIdentity
from poold.net.server.guard import is_loopback, is_wildcard
from poold.net.tls import client_tls, server_tls

# An address that is set aside for examples, and so has only the default route.
_BEYOND_THE_NETWORK = "http://203.0.113.1"


def check_startable(role: str, config: Config) -> frozenset[Role]:
    """Raise `StartupError` for all that a start would refuse in the config itself. Return the roles."""
    roles = choose_roles(role, config)
    check_closed(config, roles)
    check_ports_differ(config, roles)
    server_tls(config)
    HostIdentity.of(config)
    client_tls(config.tls, config.origin)
    return roles


def choose_roles(text: str, config: Config) -> frozenset[Role]:
    roles, managers = _roles_named(text, config), config.cluster.managers
    if config.has_joined and (Role.MANAGER in roles or not managers):
        raise StartupError(
            f"{config.origin}: this host has joined a pool by invitation, so it needs cluster.managers, and runs no "
            f"manager itself. To leave that pool, remove {config.identity_file(Standing.JOINED)}."
        )
    alone = len(managers) < 2 or all(is_this_manager(url, config) for url in managers)
    if Role.MANAGER in roles and not config.manager.etcd and not alone:
        raise StartupError(
            f"{config.origin}: cluster.managers lists {len(managers)} managers, and each would run a pool of its own. "
            "Set manager.etcd so that they share one, or list only one."
        )
    return roles


def _roles_named(text: str, config: Config) -> frozenset[Role]:
    words = [word.strip().lower() for word in text.split(",")]
    if words == ["all"]:
        manages = not config.cluster.managers or any(is_this_manager(url, config) for url in config.cluster.managers)
        return frozenset(Role) if manages and not config.has_joined else frozenset(Role) - {Role.MANAGER}
    for word in words:
        if word not in tuple(Role):
            known = "all, or a list of router, manager and worker"
            raise StartupError(f"--role takes {known}, not {shown(word)}.{did_you_mean(word, map(str, Role))}")
    return frozenset(map(Role, words))


def is_this_manager(url: str, config: Config) -> bool:
    address = URL(url)
    host, port = config.address_of(Role.MANAGER)
    if address.port != port:
        return False
    if address.host in (host, config.node.advertise_host):
        return True
    if is_wildcard(host) or is_loopback(host):
        own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    else:
        own = _resolved(host)
    listed = _resolved(address.host or "")
    return bool(listed & own) or (is_wildcard(host) and any(map(is_loopback, listed)))


def manager_urls(config: Config, roles: Collection[Role]) -> tuple[str, ...]:
    """Without a list or a manager of its own, a daemon looks for one in another process on this host."""
    if config.cluster.managers or Role.MANAGER in roles:
        return config.cluster.managers
    return (url_of(Role.MANAGER, config),)


def url_of(role: Role, config: Config) -> str:
    host, port = config.address_of(role)
    if config.node.advertise_host and not is_loopback(host):
        host = config.node.advertise_host
    elif is_wildcard(host):
        host = _address_facing(config.cluster.managers) or (config.standing and _first_address()) or socket.getfqdn()
    scheme = "https" if config.standing and role is Role.WORKER else config.tls.scheme
    return str(URL.build(scheme=scheme, host=host, port=port))


def check_closed(config: Config, roles: Collection[Role]) -> None:
    _check_sign_in(config, roles)
    needs: dict[Role, dict[str, object]] = {
        Role.ROUTER: {
            "router.api_keys": config.router.api_keys or config.keys or config.oidc.issuer,
            "router.admin_key (or POOLD_ADMIN_KEY)": config.router.admin_key,
        },
        Role.MANAGER: {"cluster.token (or POOLD_CLUSTER_TOKEN)": config.token},
        Role.WORKER: {"cluster.token (or POOLD_CLUSTER_TOKEN)": config.token},
    }
    for role in Role:
        # A joined host always asks for the pool's own keys and certificates.
        host = config.named_host(role)
        missing = [key for key, value in needs[role].items() if not (value or config.has_joined)]
        if role in roles and missing and not is_loopback(host) and not config.node.insecure:
            raise StartupError(
                f"{config.origin}: the {role} would listen on {host or 'all addresses'} with nothing to keep others "
                f"out. Set {' and '.join(missing)}, or node.insecure = true on a network that you trust."
            )


def _check_sign_in(config: Config, roles: Collection[Role]) -> None:
    if not config.oidc.issuer:
        return
    issuer, router = URL(config.oidc.issuer), config.router
    if issuer.scheme != "https" and not (is_loopback(issuer.host or "") or config.node.insecure):
        problem = "an issuer with https, since anyone on the way could otherwise sign in as anybody"
    elif Role.ROUTER in roles and not router.public_url:
        problem = "router.public_url, the address to which the provider sends browsers back"
    elif Role.ROUTER in roles and not router.admin_key:
        problem = "router.admin_key (or POOLD_ADMIN_KEY), since without one every local user is an admin"
    else:
        return
    raise StartupError(f"{config.origin}: [oidc] needs {problem}.")


def check_ports_differ(config: Config, roles: Collection[Role]) -> None:
    for first, second in combinations(sorted(roles), 2):
        (host, port), (other_host, other_port) = config.address_of(first), config.address_of(second)
        if port == other_port and (host == other_host or is_wildcard(host) or is_wildcard(other_host)):
            raise StartupError(f"{config.origin}: {first}.port and {second}.port are both {port}. Change one.")


def _resolved(host: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return set()


def _first_address() -> str:
    """That of the default route, or else of the first interface. Other hosts may not know this one's name."""
    listed = (each for addresses in psutil.net_if_addrs().values() for each in addresses)
    own = (each.address for each in listed if each.family == socket.AF_INET)
    return _address_facing([_BEYOND_THE_NETWORK]) or min(own, key=is_loopback, default=LOCAL_HOST)


def _address_facing(urls: Collection[str]) -> str | None:
    """The address from which this host would talk to a manager. Connecting a UDP socket sends nothing."""
    found = []
    for url in map(URL, urls):
        for address in _resolved(url.host or ""):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((address, url.port))
                found.append(str(probe.getsockname()[0]))
    return min(found, key=is_loopback, default=None)
