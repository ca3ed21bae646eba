"""Building and loading cuda_guard.cpp. Importing this does not import torch, which must come after it."""

import ctypes
import hashlib
import subprocess
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("cuda_guard.cpp")


def load():
    torch, cache = Path(find_spec("torch").origin).parent, SOURCE.parents[2] / ".kernels_cache"
    library = (
        cache / f"cuda_guard-{hashlib.sha256(SOURCE.read_bytes() + version('torch').encode()).hexdigest()[:16]}.so"
    )
    cache.mkdir(exist_ok=True)
    with FileLock(f"{library}.lock"):
        if not library.exists():
            paths = [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(
                ["g++", "-std=c++20", "-shared", "-fPIC", SOURCE, *paths, "-o", f"{library}.new"], check=True
            )
            Path(f"{library}.new").rename(library)
    ctypes.CDLL(str(library))
