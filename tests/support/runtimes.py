"""llama.cpp and Ollama, from `make tools`."""

import json
import os
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx2

from outlast.system.ports import free_ports
from support.namespaces import Network, why_not
from support.needs import lacking

TOOLS = Path(__file__).parents[2] / ".tools"


def program(name):
    if not (found := next(TOOLS.glob(f"*/bin/{name}"), None)):
        lacking(f"{name} is not installed: see `make tools`")
    return str(found)


@contextmanager
def llama_server(file, *options):
    """Yields a function that posts to it."""
    [port] = free_ports(1)
    argv = [program("llama-server"), "-m", file, "--host", "127.0.0.1", "--port", port, "-t", 1, "-np", 1, "--offline"]
    with (log := Path(file).parents[1] / "llama-server.log").open("w") as output:
        server = subprocess.Popen(list(map(str, [*argv, *options])), stdout=output, stderr=output)

    # It speaks plain HTTP, and loading certificates would take longer than most requests.
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False, verify=False)

    def post(route, **body):
        reply = client.post(f"/{route}", json=body, headers={"Connection": "close"})
        assert reply.is_success, reply.text
        return reply.json()

    try:
        while server.poll() is None:
            with suppress(httpx2.TransportError):
                if client.get("/health").is_success:
                    break
            time.sleep(0.01)
        assert server.poll() is None, log.read_text()[-2000:]
        yield post
    finally:
        client.close()
        server.kill()
        server.wait()


@contextmanager
def sealed_host(folder, **environment):
    """One with no route out."""
    if reason := why_not("curl"):
        lacking(reason)
    folder.mkdir()
    no_proxy = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    with closing(Network(folder, ["sealed"], no_proxy | {"HOME": str(folder)} | environment)) as network:
        yield network.head


@contextmanager
def ollama(export, folder):
    """Yields a function that chats with the export's model. Its `create` puts another export in that one's place."""
    with sealed_host(folder, OLLAMA_NO_CLOUD="1") as host:
        server = host.start(program("ollama"), "serve")
        while not host.run("curl", "-s", "127.0.0.1:11434", check=False):
            assert server.poll() is None, server.output.read_text()
            time.sleep(0.1)

        def create(export):
            # On a busy machine, several threads spend their time waiting for each other.
            settings = (export / "Modelfile").read_text().replace("FROM ./", f"FROM {export.absolute()}/", 1)
            (folder / "Modelfile").write_text(f"{settings}PARAMETER num_thread 1\n")
            host.run(program("ollama"), "create", "ours", "-f", folder / "Modelfile")

        def chat(messages, route="api/chat", may_fail=False, **more):
            body = json.dumps({"model": "ours", "messages": messages, "stream": False} | more)
            reply = json.loads(host.run("curl", "-s", f"127.0.0.1:11434/{route}", "-d", body))
            assert may_fail or "error" not in reply, (reply, server.output.read_text()[-3000:])
            return reply

        chat.create = create
        create(export)
        yield chat
