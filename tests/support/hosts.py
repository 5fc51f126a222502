"""Machines made of namespaces, on a bridge that leads nowhere else. Each has its own name, processes and disk."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support.cli import eventually

PATH = os.pathsep.join([f"{sys.prefix}/bin", f"{sys.prefix}/tools/bin", os.environ["PATH"], "/usr/sbin"])


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, env={"PATH": PATH})


class Network:
    """The tests' own process is a machine on it too, with `root / "client"` as its disk and no name server."""

    def __init__(self):
        assert set(psutil.net_if_addrs()) == {"lo"}, "this is not a network namespace of its own"
        self.root = Path(tempfile.mkdtemp(prefix="rk", dir="/tmp"))
        self.root.chmod(0o755)
        self.hosts, self.names = [], self.root / "hosts"
        self.names.write_text("127.0.0.1 localhost\n")
        (self.root / "resolv.conf").touch()
        subprocess.run(["mount", "--bind", self.root / "resolv.conf", "/etc/resolv.conf"], check=True)
        for words in ("link set lo up", "link add lan type bridge", "addr add 10.77.0.1/24 dev lan", "link set lan up"):
            ip(words)

    def close(self):
        for host in self.hosts:
            host.kill()
        subprocess.run(["umount", "/etc/resolv.conf"], check=True)
        if not os.environ.get("RAYKILN_TEST_KEEP"):
            shutil.rmtree(self.root, ignore_errors=True)


class Host:
    def __init__(self, network, name, *aliases, prepare=":"):
        """Inside, `network.root` shows only `self.disk`. `prepare` is a shell command that runs before that."""
        network.hosts.append(self)
        number = len(network.hosts) + 1
        self.name, self.ip, self.disk, self.inside = name, f"10.77.0.{number}", network.root / name, network.root
        self._processes = []
        (self.disk / "home").mkdir(parents=True)
        with network.names.open("a") as names:
            print(self.ip, name, *aliases, file=names)
        script = (
            f"set -e; hostname {name}; mount --bind {network.names} /etc/hosts; mount -t tmpfs none /run; {prepare};"
            f"mount --bind {self.disk} {self.inside}; touch {self.inside}/up; while :; do sleep 1000 & wait; done"
        )
        spaces = ["--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._holder = subprocess.Popen(["unshare", *spaces, "bash", "-c", script])
        eventually(lambda: (self.disk / "up").exists() or self._holder.poll() is not None)
        [self._init] = psutil.Process(self._holder.pid).children()
        ip(f"link add veth{number} type veth peer name eth0 netns {self._init.pid}")
        ip(f"link set veth{number} master lan up")
        # The route gives Ray an address to find. The bridge forwards nothing.
        self.run(
            "sh",
            "-ec",
            f"ip link set lo up; ip addr add {self.ip}/24 dev eth0; ip link set eth0 up; "
            "ip route add default via 10.77.0.1",
        )

    def _options(self, words, env):
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--mount", "--uts", "--pid"]
        own = {"PATH": PATH, "HOME": f"{self.inside}/home", "TMPDIR": str(self.inside), "LANG": "C.UTF-8"}
        own |= {"AWS_EC2_METADATA_DISABLED": "true"}
        inside = ["sh", "-c", f'cd {shlex.quote(str(self.inside))} && exec "$@"', "sh"]
        return {"args": [*enter, *inside, *map(str, words)], "env": own | (env or {}), "stdin": subprocess.DEVNULL}

    def run(self, *words, env=None, check=True):
        result = subprocess.run(**self._options(words, env), capture_output=True, text=True, timeout=280)
        assert not (check and result.returncode), f"{words}\n{result.stdout}\n{result.stderr}"
        return result

    def start(self, log, *words, env=None):
        with (self.disk / f"{log}.log").open("w") as file:
            self._processes.append(subprocess.Popen(**self._options(words, env), stdout=file, stderr=file))

    def kill(self):
        """As a power cut would. The kernel ends every process of a namespace with its first."""
        if self._holder.poll() is None:
            self._init.kill()
        for process in (*self._processes, self._holder):
            process.wait()
