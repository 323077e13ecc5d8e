"""Hosts and networks in namespaces of the test's own. The machine's network is not touched.

One namespace is the switch, with a bridge for each network. Each host is another, with its own
name. A sleeping process holds each, so they all go with the test's processes.
"""

import functools
import os
import shutil
import subprocess

from harness.pool import Pool

_AS_ROOT = os.geteuid() == 0
_NEW_SWITCH = ["unshare", "--net", *([] if _AS_ROOT else ["--user", "--map-root-user"])]
_IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or "ip"


@functools.cache
def why_unavailable():
    trial = f"{_IP} link add net0 type bridge && {_IP} link add type veth"
    try:
        done = subprocess.run(
            [*_NEW_SWITCH, "--uts", "sh", "-c", f"command -v nsenter && {trial}"],
            capture_output=True,
            text=True,
        )
    except OSError as error:
        return f"cannot make network namespaces: {error}"
    return f"cannot make network namespaces: {done.stderr.strip()}" if done.returncode else None


class Host:
    """Starts processes as `Processes` does, but in its namespaces."""

    def __init__(self, processes, name, unshare):
        self.name, self.folder, self._processes = name, processes.folder, processes
        setup = f"hostname {name} && {_IP} link set lo up && echo ready && exec sleep infinity"
        holder = processes.start(name, [*unshare, "--uts", "sh", "-c", setup])
        holder.wait_for_output("ready")
        self.pid = holder.pid
        user = [] if _AS_ROOT else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", "--target", str(self.pid), "--net", "--uts", *user]

    def start(self, name, argv, env=None):
        return self._processes.start(name, [*self.enter, *argv], env)

    def run(self, name, argv, env=None, **options):
        return self._processes.run(name, [*self.enter, *argv], env, **options)

    def ip(self, command):
        subprocess.run([*self.enter, _IP, *command.split()], check=True, timeout=30)

    def pool(self, interface):
        """The pool as seen from this host. With no interface, the choice is left to it."""
        pool = Pool(self)
        pool.flags = ["--scheduler-file", pool.scheduler_file]
        pool.flags += ["--interface", interface] if interface else []
        return pool


class Network:
    def __init__(self, processes):
        self._processes = processes
        self._switch = Host(processes, "switch", _NEW_SWITCH)
        self._bridges = set()

    def host(self, name, **addresses):
        """Each keyword is an interface, plugged into the network of the same name."""
        host = Host(self._processes, name, [*self._switch.enter, "unshare", "--net"])
        for interface, address in addresses.items():
            if interface not in self._bridges:
                self._bridges.add(interface)
                self._switch.ip(f"link add {interface} up type bridge")
            port = f"{name}-{interface}"
            self._switch.ip(f"link add {port} up type veth peer name {interface} netns {host.pid}")
            host.ip(f"address add {address}/24 dev {interface}")
            host.ip(f"link set {interface} up")
            self.plug(host, interface)
        return host

    def plug(self, host, interface):
        self._switch.ip(f"link set {host.name}-{interface} master {interface}")

    def cut(self, host, interface):
        """Drop its packets in silence: the link stays up, and no connection is closed."""
        self._switch.ip(f"link set {host.name}-{interface} nomaster")
