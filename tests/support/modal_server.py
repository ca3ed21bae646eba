"""A stand-in for Modal's server, on loopback. It runs each call in the client's own container entry point.

As Modal's documentation has it: a preempted call starts again, one that fails or times out is retried as its function
asks, and a cancel is a SIGUSR1. A container has only its secrets, `image`'s variables, and the files that were mounted.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from itertools import count

from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError
from grpclib.server import Server
from modal_proto import api_pb2 as api

SUCCESS = api.GenericResult(status=api.GenericResult.GENERIC_STATUS_SUCCESS)
_METHODS = api.DESCRIPTOR.services_by_name["ModalClient"].methods


@dataclass
class Call:
    id: str
    function: object
    input: object
    container: subprocess.Popen | None = None
    is_taken: bool = False
    is_cancelled: bool = False
    answer: object = None
    """Of its present container."""
    output: object = None
    endings: list = field(default_factory=list)
    """Why each container went."""


class ModalServer:
    def __init__(self, folder, image):
        self.folder, self.image, self._numbers = folder, image, count(1)
        self.calls, self.apps, self.images, self.secrets, self._blobs, self._functions = [], [], [], {}, {}, {}
        self.named_secrets, self.registry_secrets = {}, []
        self.refusal = None
        """The gRPC status with which to answer every request for a call's result."""
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.environment = {
            "MODAL_SERVER_URL": self.url,
            "MODAL_TOKEN_ID": "ak-test",
            "MODAL_TOKEN_SECRET": "as-for-loopback",
        }
        self.environment |= {"MODAL_CONFIG_PATH": str(folder / "modal.toml"), "MODAL_IMAGE_BUILDER_VERSION": "2025.06"}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

        async def start():
            self._server = Server([self])
            await self._server.start(sock=listener)

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    def __mapping__(self):
        def handler(name, request_type, reply_type):
            async def handle(stream):
                fields = getattr(self, name, lambda _: {})(await stream.recv_message())
                await stream.send_message(reply_type(**(await fields if asyncio.iscoroutine(fields) else fields)))

            streams = name == "ImageJoinStreaming"
            return Handler(
                handle, Cardinality.UNARY_STREAM if streams else Cardinality.UNARY_UNARY, request_type, reply_type
            )

        return {
            f"/modal.client.ModalClient/{each.name}": handler(
                each.name, each.input_type._concrete_class, each.output_type._concrete_class
            )
            for each in _METHODS
        }

    def close(self):
        for call in self.calls:
            call.is_cancelled = True
            call.container.kill()
        self._loop.call_soon_threadsafe(self._server.close)

    def _id(self, prefix):
        return f"{prefix}-{next(self._numbers)}"

    def _call(self, id):
        return next(call for call in self.calls if id in (call.id, call.function[0]))

    def EnvironmentGetOrCreate(self, _):
        return {
            "environment_id": "en-1",
            "metadata": {"name": "main", "settings": {"image_builder_version": "2025.06"}},
        }

    def AppCreate(self, request):
        self.apps.append(request)
        return {"app_id": self._id("ap")}

    def ImageGetOrCreate(self, request):
        self.images += request.image.dockerfile_commands
        self.registry_secrets.append(request.image.image_registry_config.secret_id)
        return {"image_id": self._id("im"), "result": SUCCESS, "metadata": {"image_builder_version": "2025.06"}}

    def MountBatchedCheckExistence(self, request):
        return {"missing_sha256_hex_hashes": set(request.sha256_hex_hashes) - self._blobs.keys()}

    def MountPutFile(self, request):
        if request.WhichOneof("data_oneof"):
            self._blobs[request.sha256_hex] = request.data
        return {"exists": request.sha256_hex in self._blobs}

    def MountGetOrCreate(self, request):
        for file in request.files:
            (target := self.folder / file.filename.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(self._blobs[file.sha256_hex])
        return {"mount_id": self._id("mo"), "handle_metadata": {"content_checksum_sha256_hex": "0"}}

    def SecretGetOrCreate(self, request):
        if name := request.deployment_name:
            if name not in self.named_secrets:
                raise GRPCError(Status.NOT_FOUND, f"Secret '{name}' not found")
            keys = ["REGISTRY_USERNAME", "REGISTRY_PASSWORD"]
            return {"secret_id": self.named_secrets[name], "metadata": {"name": name, "keys": keys}}
        id = self._id("st")
        self.secrets[id] = dict(request.env_dict)
        return {"secret_id": id}

    def FunctionPrecreate(self, request):
        return {"function_id": self._id("fu"), "handle_metadata": {"function_name": request.function_name}}

    def FunctionCreate(self, request):
        id = request.existing_function_id
        self._functions[id] = id, request.app_id, request.function
        sizes = dict.fromkeys(("max_object_size_bytes", "max_async_object_size_bytes"), 1 << 20)
        formats = {"supported_input_formats": request.function.supported_input_formats}
        metadata = {"function_name": request.function.function_name, "function_type": request.function.function_type}
        data = {"ranked_functions": [{"function": request.function}]}
        return {"function_id": id, "function_data": data, "handle_metadata": metadata | sizes | formats}

    def FunctionMap(self, request):
        self.calls.append(
            call := Call(self._id("fc"), self._functions[request.function_id], request.pipelined_inputs[0].input)
        )
        threading.Thread(target=self._see_through, args=(call,), daemon=True).start()
        return {"function_call_id": call.id, "pipelined_inputs": [{"input_id": f"in-{call.id}"}]}

    def FunctionCallFromId(self, request):
        return {"function_call_id": request.function_call_id, "num_inputs": 1}

    def FunctionGetOutputs(self, request):
        if self.refusal:
            raise GRPCError(self.refusal, "planted")
        output = self._call(request.function_call_id).output
        return {"outputs": [output]} if output else {"num_unfinished_inputs": 1}

    def FunctionCallCancel(self, request):
        if not (call := self._call(request.function_call_id)).output:
            call.is_cancelled = True
            call.container.send_signal(signal.SIGUSR1)
        return {}

    def FunctionGetInputs(self, request):
        call = self._call(request.function_id)
        was_taken, call.is_taken = call.is_taken, True
        item = {"input_id": f"in-{call.id}", "input": call.input, "function_call_id": call.id}
        return {"inputs": [{"kill_switch": True} if was_taken else item]}

    def FunctionPutOutputs(self, request):
        self._call(request.outputs[0].input_id.removeprefix("in-")).answer = request.outputs[0]
        return {}

    async def ContainerHeartbeat(self, _):
        await asyncio.sleep(1)
        return {}

    def _see_through(self, call):
        id, app_id, function = call.function
        objects = [{"object_id": each.object_id} for each in function.object_dependencies]
        arguments = api.ContainerArguments(
            task_id="ta-1", function_id=id, app_id=app_id, function_def=function, app_layout={"objects": objects}
        )
        (file := self.folder / f"{call.id}.arguments").write_bytes(arguments.SerializeToString())
        environment = self.image | {
            name: value for each in function.secret_ids for name, value in self.secrets[each].items()
        }
        environment |= {
            "MODAL_SERVER_URL": self.url,
            "MODAL_IS_REMOTE": "1",
            "MODAL_CONTAINER_ARGUMENTS_PATH": str(file),
        }
        environment["PYTHONPATH"] = os.pathsep.join([str(self.folder / "root"), self.image["PYTHONPATH"]])
        while not call.output:
            call.is_taken, call.answer = False, None
            with (self.folder / "containers.log").open("a") as log:
                command = [sys.executable, "-m", "modal._container_entrypoint"]
                call.container = subprocess.Popen(command, env=environment, cwd=self.folder, stdout=log, stderr=log)
            try:
                call.container.wait(function.timeout_secs)
                ending = (
                    "preempted"
                    if not call.answer
                    else "returned"
                    if call.answer.result.status == SUCCESS.status
                    else "raised"
                )
            except subprocess.TimeoutExpired:
                call.container.kill()
                ending = "timed out"
            call.endings.append("cancelled" if call.is_cancelled else ending)
            failures = len(call.endings) - call.endings.count("preempted")
            if call.is_cancelled or ending == "returned" or failures > function.retry_policy.retries:
                result = call.answer.result if call.answer else {"status": api.GenericResult.GENERIC_STATUS_TERMINATED}
                call.output = {"result": result, "data_format": call.answer.data_format if call.answer else 0}
            time.sleep(0.1)
