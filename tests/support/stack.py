"""The Compose stack without Docker: each service's own command and variables, on hosts made of namespaces."""

import glob
import json
import shutil
import subprocess
from pathlib import Path

from raykiln.cluster.jobs_client import JobsClient, answers
from raykiln.offline import SWITCHES
from support.cli import eventually
from support.hosts import PATH, Host

ROOT = Path(__file__).parents[2]


def compose(folder, *words, **variables):
    program = shutil.which("docker-compose", path=PATH)
    command = [program] if program else ["docker", "compose"]
    return subprocess.run(
        [*command, *words], cwd=folder, env={"PATH": PATH, **variables}, capture_output=True, text=True
    )


def copy_of_compose(folder):
    """Without the secrets of a stack that the checkout may have."""
    shutil.copytree(ROOT / "cluster", folder / "cluster", ignore=shutil.ignore_patterns(".env", "token"))
    return folder / "cluster/compose"


class Stack:
    def __init__(self, network):
        self.network, self.folder = network, copy_of_compose(network.root / "client")
        subprocess.run([self.folder / "new-secrets"], check=True, capture_output=True)
        self.secrets = dict(line.split("=") for line in (self.folder / ".env").read_text().splitlines())
        self.server = Host(network, "server", "postgres", "s3", "mlflow", "prometheus")
        config = compose(self.folder, "config", "--format=json", PUBLIC_HOST=self.server.ip)
        self.services = self._with_configs(json.loads(config.stdout.replace("$$", "$")))
        self.head = self.start(Host(network, "head"), "head")
        self.workers = [self.add_worker(name) for name in ("node1", "node2")]
        self._start_postgres()
        self.start(self.server, "s3", change={"/data": "data"}, env={"MINIO_CI_CD": "on"})
        eventually(lambda: answers(f"{self.url(9000)}/minio/health/cluster"))
        self.run_to_its_end("bucket")
        self.start(self.server, "mlflow", change={"--workers=2": "--workers=1"})
        self._start_prometheus()
        eventually(lambda: answers(f"{self.url(5000)}/health"), seconds=300)
        self.run_to_its_end("mlflow-login")
        self.wait_for_nodes(3)

    def _with_configs(self, config):
        """The services. What Compose would mount in /etc/mlflow is on the server's disk."""
        for service in config["services"].values():
            for mount in service.get("configs", ()):
                source = config["configs"][mount["source"]]
                text = source.get("content") or Path(source["file"]).read_text()
                (self.server.disk / Path(mount["target"]).name).write_text(text)
        return json.loads(json.dumps(config["services"]).replace("/etc/mlflow", str(self.server.inside)))

    def run_to_its_end(self, name):
        self.server.run(*self.services[name]["command"], env=SWITCHES | self.services[name]["environment"])

    def url(self, port):
        return f"http://{(self.head if port == 8265 else self.server).ip}:{port}"

    def start(self, host, name, *more, change=None, env=None):
        words = [(change or {}).get(word, word) for word in self.services[name]["command"]]
        host.start(name, *words, *more, env=SWITCHES | self.services[name]["environment"] | (env or {}))
        return host

    def add_worker(self, name, prepare=":"):
        return self.start(Host(self.network, name, prepare=prepare), "worker", "--cpus", "1")

    def wait_for_nodes(self, count):
        self.head.run("raykiln", "node", "wait", count, "--timeout", 250, env=self.services["head"]["environment"])

    def wait_until_gone(self, host):
        jobs = JobsClient(self.url(8265), self.secrets["RAY_TOKEN"])
        eventually(lambda: host.ip not in {node.ip for node in jobs.nodes()})

    def _start_postgres(self):
        programs, settings = max(glob.glob("/usr/lib/postgresql/*/bin")), self.services["postgres"]["environment"]
        as_a_user, user = ["unshare", "--map-user=1", "--map-group=1"], settings["POSTGRES_USER"]
        (self.server.disk / "password").write_text(settings["POSTGRES_PASSWORD"])
        self.server.run(
            *as_a_user, f"{programs}/initdb", "pg", "-U", user, "--pwfile=password", "-A", "scram-sha-256", "-N"
        )
        with (self.server.disk / "pg/pg_hba.conf").open("a") as rules:
            print("host all all all scram-sha-256", file=rules)
        self.server.start("postgres", *as_a_user, f"{programs}/postgres", "-D", "pg", "-h", "*", "-k", "", "-F")
        self.create_database(user)

    def create_database(self, name):
        """The variables that lead to it."""
        env = {"PGHOST": "postgres", "PGUSER": "mlflow", "PGPASSWORD": self.secrets["POSTGRES_PASSWORD"]}
        eventually(lambda: self.server.run("createdb", name, env=env, check=False).returncode == 0)
        return env | {"PGDATABASE": name}

    def _start_prometheus(self):
        shutil.copytree(ROOT / "dashboards/prometheus", self.server.disk / "prometheus")
        self.server.run(
            "sh", "-c", 'mkdir /run/secrets && printf %s "$0" >/run/secrets/ray_token', self.secrets["RAY_TOKEN"]
        )
        self.server.start(
            "prometheus", "prometheus", "--config.file=prometheus/prometheus.yml", "--storage.tsdb.path=tsdb"
        )
