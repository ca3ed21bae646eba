"""The programs that serve an export, such as llama-server and vLLM. `base.py` defines `Runtime`.

Each runtime says what a model card shows for it, and `verify --runtime` then does exactly what the card shows.
"""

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
