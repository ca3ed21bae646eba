"""Several hosts on one machine, each with its own network, host name and mounts. None has a route out."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from support.runs import kill_together


def why_not(*programs):
    """What this machine lacks for hosts that run those programs, or None."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    if missing := [name for name in ("ip", "unshare", "nsenter", *programs) if not shutil.which(name)]:
        return f"{', '.join(missing)} not installed: see .ci/cluster.sh"
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
        return "namespaces cannot be made here"
    return None


class Host:
    def __init__(self, name, address, network):
        self.name, self.address, self._network = name, address, network
        argv = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo && exec cat"]
        self._holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.pid = self._holder.pid
        self._namespace = _namespace_of(self.pid)
        assert self._namespace not in (None, _namespace_of(os.getpid()))
        self._started = []

    def argv(self, *argv):
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", *map(str, argv)]

    def run(self, *argv, check=True):
        done = subprocess.run(self.argv(*argv), env=self._network.environment, capture_output=True, text=True)
        assert not (check and done.returncode), f"{argv}: {done.stdout}{done.stderr}"
        return done.stdout

    def start(self, *argv, cwd=None, **environment):
        """The process has its `.output` in a file."""
        output = self._network.folder / f"{self.name}-{len(self._started)}.txt"
        with output.open("w") as file:
            command = self.argv("env", f"--chdir={cwd or self._network.folder}", *argv)
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "start_new_session": True}
            self._started.append(subprocess.Popen(command, env=self._network.environment | environment, **options))
        self._started[-1].output = output
        return self._started[-1]

    def processes(self):
        """All that were started on this host and still run, however they have detached themselves."""
        return [p for p in psutil.process_iter() if p.pid != self.pid and _namespace_of(p.pid) == self._namespace]

    def crash(self):
        while processes := self.processes():
            kill_together(processes)
            time.sleep(0.05)
        for process in self._started:
            process.wait()

    def close(self):
        self.crash()
        self._holder.communicate()


class Network:
    """The first host has the bridge. `unshared` is a path at which each host has a folder of its own."""

    def __init__(self, folder, names, environment):
        self.folder, self.environment, self.unshared = folder, {**os.environ, **environment}, folder / "unshared"
        self.hosts = [Host(name, f"10.77.0.{number}", self) for number, name in enumerate(names, 1)]
        self.head = head = self.hosts[0]
        self.unshared.mkdir()
        head.run("ip", "link", "add", "eth0", "type", "bridge")
        for host in self.hosts[1:]:
            head.run("ip", "link", "add", f"to-{host.name}", "type", "veth", "peer", "eth0", "netns", host.pid)
            head.run("ip", "link", "set", f"to-{host.name}", "master", "eth0", "up")
        for host in self.hosts:
            host.run("hostname", host.name)
            # As on Debian and Ubuntu, a host's own name is on loopback.
            lines = [f"{'127.0.1.1' if other is host else other.address} {other.name}\n" for other in self.hosts]
            (folder / f"hosts-{host.name}").write_text("".join(["127.0.0.1 localhost\n", *lines]))
            host.run("mount", "--bind", folder / f"hosts-{host.name}", "/etc/hosts")
            host.run("mount", "-t", "tmpfs", "tmpfs", self.unshared)
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
            host.run("ip", "link", "set", "lo", "up")
            host.run("ip", "link", "set", "eth0", "up")
            assert len(host.run("ip", "route").splitlines()) == 1, "a host has a route out"

    def close(self):
        for host in self.hosts:
            host.close()


def _namespace_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/ns/net").readlink()
