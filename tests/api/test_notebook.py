"""The example notebook, in a real Jupyter kernel."""

import os
import shutil
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from support.models import tiny_model
from support.template import python_path_with

import outlast

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_SECONDS = 900
# As `sitecustomize`, this holds the first attempt of a run under ./runs at its third step until it is told to stop,
# so that the interrupt comes during training however fast or slow the machine is. The pauses let the rank report its
# progress before that, and act on the stop after it.
HOLD_TRAINING = """
import sys, time

if any(word.startswith("outlast.workers") for word in sys.orig_argv):
    from outlast import Context

    def report(self, step, *arguments, real_report=Context.report, **options):
        if self.attempt == 1 and "/runs/run-" in self._stepper.store.url:
            time.sleep(1)
            while step == 3 and self._stepper.signalled_at is None:
                time.sleep(0.02)
        real_report(self, step, *arguments, **options)

    Context.report = report
"""


class Kernel:
    def __init__(self, folder, environment):
        self._manager, self._client = start_new_kernel(PATIENCE_SECONDS, cwd=folder, env=environment)

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def execute(self, source, interrupt_when=lambda message: False):
        """Run a cell, and return the kernel's reply and the messages that a notebook would show."""
        messages = []

        def receive(message):
            is_due = interrupt_when(message) and not any(map(interrupt_when, messages))
            messages.append(message)
            if is_due:
                self._manager.interrupt_kernel()

        # With `stop_on_error`, the kernel would drop a cell that is sent too soon after a failed one.
        reply = self._client.execute_interactive(
            source, output_hook=receive, stop_on_error=False, timeout=PATIENCE_SECONDS
        )
        return reply["content"], messages

    def run(self, source):
        reply, messages = self.execute(source)
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return messages


def shown(message, kind):
    return message["content"].get("data", {}).get(kind, "")


def shows_a_live_curve(message):
    return message["msg_type"] == "update_display_data" and "<img" in shown(message, "text/html")


def weights(run):
    return {name: value.tolist() for name, value in run.checkpoints()[-1].load()["model"].items()}


@pytest.fixture
def kernel(tmp_path):
    for name in ("notebook", "classify"):
        shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=shutil.ignore_patterns("runs"))
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(HOLD_TRAINING)
    variables = {"PYTHONPATH": python_path_with(tmp_path / "site"), "IPYTHONDIR": str(tmp_path / "ipython")}
    started = Kernel(tmp_path / "notebook", os.environ | variables)
    yield started
    started.close()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_example_is_interrupted_once_and_ends_with_the_weights_of_an_undisturbed_run(kernel, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    model = tiny_model(tmp_path / "tiny", "llama", num_hidden_layers=1, chat_template=template)
    notebook = nbformat.read(tmp_path / "notebook/tickets.ipynb", as_version=4)
    cells = [cell.source.replace(MODEL, str(model)) for cell in notebook.cells if cell.cell_type == "code"]
    training = cells.index("run = outlast.run(job)")
    for cell in cells[:training]:
        kernel.run(cell)

    reply, _ = kernel.execute(cells[training], interrupt_when=shows_a_live_curve)
    assert (reply["status"], reply["ename"]) == ("error", "CellInterrupted")
    (line,) = reply["traceback"]
    assert line.endswith("Run the cell again to continue.")
    (folder,) = (tmp_path / "notebook/runs").iterdir()
    run = outlast.open(folder)
    stopped = run.status()
    assert stopped["state"] == "stopped" and 0 < stopped["saved_step"] == stopped["reached_step"] < stopped["steps"]

    messages = kernel.run(cells[training])
    assert [message["msg_type"] for message in messages].count("display_data") == 1
    assert "completed" in [shown(message, "text/plain") for message in messages if shows_a_live_curve(message)][-1]
    assert [attempt["resumes"] for attempt in run.status()["attempts"]] == [0, stopped["saved_step"]]
    for cell in cells[training + 1 :]:
        kernel.run(cell)
    kernel.run("assert list(labelled) == ['id', 'text', 'prediction', 'confidence']")
    kernel.run("assert list(labelled.id) == list(new.id)")

    # A match from a cell changes no weight, so this run also shows that a kernel's own functions can be stored.
    kernel.run("import re")
    kernel.run("def words(prediction, row):\n    return {'words': len(re.findall(r'\\w+', row['text']))}")
    own_eval = "{'own': {'type': 'generate', 'match': words, 'max_new_tokens': 1, 'baseline': False}}"
    kernel.run(f"outlast.run(job | {{'evals': {own_eval}, 'exports': {{}}}}, dir='undisturbed')")
    undisturbed = outlast.open(tmp_path / "notebook/undisturbed")
    assert len(undisturbed.status()["attempts"]) == 1
    assert weights(run) == weights(undisturbed)
    assert any(score["metric"] == "words" and score["value"] > 3 for score in undisturbed.scores())
