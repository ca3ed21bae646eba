"""The programs that serve an export. Each says what a card shows for it, and does just that for `verify --runtime`."""

from outlast.exports.runtimes.base import Runtime
from outlast.exports.runtimes.llama_server import LlamaServer
from outlast.exports.runtimes.ollama import Ollama
from outlast.exports.runtimes.stock_transformers import StockTransformers
from outlast.exports.runtimes.vllm import Vllm

RUNTIMES: dict[str, Runtime] = {
    "transformers": StockTransformers(),
    "llama-server": LlamaServer(),
    "ollama": Ollama(),
    "vllm": Vllm(),
}
