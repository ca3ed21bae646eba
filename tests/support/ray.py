"""A Ray cluster. Ray calls its usage server and cloud metadata addresses, so it only ever runs with no route out."""

import secrets
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from support.namespaces import Network
from support.runs import wait_for

ADDRESS = "10.77.0.1:6379"
GPU = "GPU-of-no-machine"
_SETTINGS = {
    "RAY_enable_worker_prestart": "0",
    # A silent node is given up after about 12 s, not 60.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "3",
    # As in Ray 2.50, an actor that asks for no GPU is shown none unless it says otherwise.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    "CUDA_VISIBLE_DEVICES": GPU,
}


def isolated_environment(home):
    """What keeps Ray from trying to call out, and its files in `home`."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    }


@contextmanager
def ray_cluster(folder, cpus):
    """The network, with a node started on each host: `cpus` gives their names, the head first, and their sizes."""
    # Ray's sockets need a short path.
    with TemporaryDirectory(prefix="ray") as home:
        reaching = {"RAY_ADDRESS": ADDRESS, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        environment = isolated_environment(Path(home)) | reaching | _SETTINGS
        with closing(Network(folder, list(cpus), environment)) as network:
            network.environment.pop("OMP_NUM_THREADS", None)  # Ray then sets its own.
            for host in network.hosts:
                start_node(host, cpus[host.name], is_head=host is network.head)
            yield network


def start_node(host, cpus, is_head=False):
    role = ["--head", "--include-dashboard=false", "--disable-usage-stats"] if is_head else [f"--address={ADDRESS}"]
    sizes = [f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=80000000"]
    ray = Path(sys.executable).with_name("ray")
    starting = host.start(ray, "start", *role, *sizes, f"--node-ip-address={host.address}")
    wait_for(lambda: starting.poll() is not None)
    assert starting.returncode == 0, starting.output.read_text()
