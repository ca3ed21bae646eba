"""Our 4 bits against llama.cpp's own, by `llama-perplexity`. It needs `make tools`.

python benchmarks/quantizing.py TEXT [OTHER_TEXT]

Both sides calibrate on the first nine tenths of TEXT, and are measured on the rest, and on OTHER_TEXT.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, CHUNKS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
TOOLS = Path(__file__).parents[1] / ".tools/llama.cpp/bin"


def call(*argv: object) -> str:
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout + done.stderr


def perplexity(file: Path, text: Path) -> float:
    output = call(TOOLS / "llama-perplexity", "-m", file, "-f", text, "-c", 512, "--chunks", CHUNKS)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])


def measure(text: Path, other: Path | None, folder: Path) -> dict[str, dict[str, float]]:
    """For each contender its bytes, its perplexities, and for ours the seconds that writing took."""
    from outlast.exports.exporter import score_export, write_export
    from outlast.job.loader import read_job
    from outlast.training.planning.plan import plan_training
    from outlast.training.validation import evaluator_of
    from outlast.workers.run_inputs import export_source_of

    whole, seen, texts = text.read_text(), folder / "seen.txt", {"held out": folder / "held.txt"}
    seen.write_text(whole[: len(whole) * 9 // 10])
    texts["held out"].write_text(whole[len(whole) * 9 // 10 :])
    texts |= {"other": other} if other else {}
    exports = {"f16": {"format": "gguf", "quantization": "f16"}}
    exports["q4_0"] = {"format": "gguf", "quantization": "q4_0", "calibration": str(seen)}
    exports["int4"] = {"format": "int4", "calibration": str(seen)}
    evals = {
        name: {"type": "loss", "data": str(it), "limit": CHUNKS, "precision": "fp32"} for name, it in texts.items()
    }
    evals = {name.replace(" ", "_"): spec for name, spec in evals.items()}
    given = {"model": {"pretrained": MODEL}, "data": {"seq_len": 512}, "evals": evals, "exports": exports}
    job, found = plan_training(read_job(given)).job, {}
    for name, export in job.exports.items():
        (folder / name).mkdir()
        began = time.monotonic()
        write_export(export_source_of(job), export, name, folder / name)
        found[name] = {"seconds": round(time.monotonic() - began)}

    files = {name: folder / name / "model.gguf" for name in ("f16", "q4_0")}
    call(
        TOOLS / "llama-imatrix",
        "-m",
        files["f16"],
        "-f",
        seen,
        "-c",
        512,
        "--chunks",
        100,
        "-o",
        folder / "matrix.gguf",
    )
    for kind, has_matrix in (("Q4_0", False), ("Q4_0", True), ("IQ4_NL", True), ("Q4_K_M", True)):
        files[name := f"llama.cpp {kind}" + " with a matrix" * has_matrix] = folder / f"{kind}-{has_matrix}.gguf"
        call(
            TOOLS / "llama-quantize",
            *["--imatrix", folder / "matrix.gguf"] * has_matrix,
            files["f16"],
            files[name],
            kind,
        )
    for name, file in files.items():
        scores = {label: perplexity(file, each) for label, each in texts.items()}
        found[name] = found.get(name, {}) | {"bytes": file.stat().st_size} | scores

    # llama.cpp cannot read int4, so our own eval scores it and the model that it came from.
    evaluator = evaluator_of(job)
    for name, scored in (
        ("unquantized", evaluator.score_weights(evals, None, "cpu")),
        ("int4", score_export(evaluator, evals, job.exports["int4"], "int4", folder / "int4", "cpu")),
    ):
        found[name] = found.get(name, {}) | {it.replace("_", " "): scored[it].metrics["perplexity"] for it in evals}
    found["int4"]["bytes"] = (folder / "int4/model.safetensors").stat().st_size
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        other_text = Path(sys.argv[2]).resolve() if sys.argv[2:] else None
        for contender, figures in measure(Path(sys.argv[1]).resolve(), other_text, Path(scratch)).items():
            print(contender, json.dumps(figures))
