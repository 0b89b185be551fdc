"""Hosts in network namespaces, which can be cut off from each other while the test still reaches each.

A further namespace routes between them, so that nothing of this machine's forwarding or firewall changes.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

from tests.support.programs import missing, program

# Writes the IPv4 packets whose source and target are both among its arguments.
_CAPTURE = """
import os, socket, sys
hosts = set(map(socket.inet_aton, sys.argv[1:]))
tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x0800))
tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
os.close(2)
while packet := tap.recv(1 << 17):
    if {packet[12:16], packet[16:20]} <= hosts:
        os.write(1, packet)
"""


class Subnet:
    def __init__(self, hosts):
        self._ip = program("ip", "install the package iproute2")
        self._name = f"poold{secrets.token_hex(3)}"
        self._hub = f"{self._name}-hub"
        # 198.18.0.0/15 is set aside for tests.
        self._net = f"198.18.{secrets.randbelow(256)}"
        self.hosts = range(hosts)
        self.addresses = [f"{self._net}.{4 * host + 6}" for host in self.hosts]
        self.prefixes = [[self._ip, "netns", "exec", f"{self._name}-{host}"] for host in self.hosts]

    def __enter__(self):
        with ExitStack() as stack:
            if os.geteuid() or subprocess.run([self._ip, "netns", "add", self._hub], capture_output=True).returncode:
                missing("The right to make network namespaces", "run as root")
            stack.callback(self._run, f"netns del {self._hub}")
            self._run(f"netns exec {self._hub} tee /proc/sys/net/ipv4/ip_forward", stdin=b"1")
            self._connect(None, self._name, 0)
            stack.callback(self._run, f"link del {self._name}")
            self._run(f"route add {self._net}.0/24 via {self._net}.1")
            for host in self.hosts:
                self._run(f"netns add {(space := f'{self._name}-{host}')}")
                stack.callback(self._run, f"netns del {space}")
                self._connect(space, "eth0", 4 * host + 4)
                self._run(f"-n {space} link set lo up")
                self._run(f"-n {space} route add {self._net}.0/24 via {self._net}.{4 * host + 5}")
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    @contextmanager
    def capture(self):
        """Gives a buffer that afterwards holds the packets between the hosts, without those from or to the test."""
        command, packets = [self._ip, "netns", "exec", self._hub, sys.executable, "-c", _CAPTURE], bytearray()
        with tempfile.TemporaryFile() as file:
            with subprocess.Popen([*command, *self.addresses], stdout=file, stderr=subprocess.PIPE) as tap:
                try:
                    assert tap.stderr.read() == b""
                    yield packets
                finally:
                    tap.kill()
            file.seek(0)
            packets += file.read()

    def isolate(self, host):
        """Packets vanish with no refusal, as when a cable is pulled."""
        self._rules("add", host)

    def heal(self, host):
        self._rules("del", host)

    def _rules(self, verb, host):
        alone = self.addresses[host]
        for other in self.addresses:
            for source, target in ((alone, other), (other, alone)) if other != alone else ():
                self._run(f"-n {self._hub} rule {verb} from {source} to {target} blackhole")

    def _connect(self, space, device, base):
        there = f"-n {space} " if space else ""
        self._run(f"{there}link add {device} type veth peer name port{base} netns {self._hub}")
        for where, name, last in ((f"-n {self._hub} ", f"port{base}", base + 1), (there, device, base + 2)):
            self._run(f"{where}address add {self._net}.{last}/30 dev {name}")
            self._run(f"{where}link set {name} up")

    def _run(self, words, stdin=None):
        done = subprocess.run([self._ip, *words.split()], input=stdin, capture_output=True)
        assert done.returncode == 0, f"ip {words}: {done.stderr.decode()}"
