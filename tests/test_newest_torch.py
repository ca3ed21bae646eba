"""The newest torch that `pip install .` takes, and the oldest that it allows, on the tests that lean most on torch.

constraints.txt pins the torch of every other test, but a user's install knows no constraints.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from packaging.requirements import Requirement
from support.template import python_path_with

PROJECT = Path(__file__).parents[1]
pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]
TESTS = {
    "training": [
        "training/test_resume.py::test_kills_in_warmup_on_an_epochs_end_and_in_a_later_epoch_change_no_bit",
        "training/test_resume.py::test_muon_learns_alike_on_any_ranks_and_continues_bit_for_bit",
        "training/parallel/test_sharding.py::test_hsdp_from_scratch_has_ddps_losses_and_continues_bit_for_bit",
        "training/parallel/test_sharding.py::test_fp16_finds_its_loss_scale_saves_it_and_learns_as_fp32_does",
        "training/optim/test_optimizer.py",
        "workers/test_rank_scoring.py::test_where_no_worker_fits_one_attempt_gives_the_scores_and_the_bits_of_workers",
        "training/test_compiling.py::test_no_step_compiles_and_another_attempt_gets_the_same_kernels[sharding0]",
        "training/test_compiling.py::test_the_graphs_of_the_warm_up_serve_passes_of_other_sizes",
    ],
    "models": [
        "devices",
        "checkpoint",
        "models/loading/test_slices.py::test_only_a_weight_or_two_are_whole_at_a_time",
        "models/loading/test_slices.py::test_pretrained_weights_and_their_adapters_are_the_same",
        "kernels/test_forward.py::test_any_library_gives_stock_gradients",
        "kernels/test_forward.py::test_dora_and_chosen_targets_give_stock_gradients",
        "kernels/test_forward.py::test_adapted_experts_never_have_their_stack_copied_and_can_be_turned_off",
        "inference/test_local.py::test_greedy_answers_are_transformers",
        "inference/test_local.py::test_a_sample_depends_on_its_seed_and_not_on_its_company_or_the_decoder",
        "exports/formats/test_compressed.py::test_every_layer_is_quantized_and_read_back_near_its_value",
        "exports/formats/test_hf_and_adapter.py::test_a_streamed_export_has_the_checkpoints_logits",
        "api/check/test_report.py::test_a_model_too_large_for_this_machine_is_warned_of",
    ],
}


@pytest.fixture(scope="module", params=["newest", "oldest"])
def torch_folder(request):
    """A folder with that torch alone. With its CUDA libraries it takes 6 GB, so it is not left among pytest's."""
    dependencies = map(Requirement, tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"])
    torch = next(dependency for dependency in dependencies if dependency.name == "torch")
    floor = next(clause.version for clause in torch.specifier if clause.operator == ">=")
    wanted = str(torch) if request.param == "newest" else f"torch=={floor}"
    with TemporaryDirectory(prefix="torch-") as folder:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder, wanted]
        subprocess.run(install, check=True)
        yield folder


@pytest.mark.parametrize("group", TESTS)
def test_what_leans_on_torch_passes(torch_folder, group):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTHONPATH"] = python_path_with(torch_folder)

    def python(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=PROJECT, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
        return done.stdout

    assert python("-c", "import torch; print(torch.__file__)").startswith(torch_folder)
    tests = [f"tests/{test}" for test in TESTS[group]]
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not long and not gpu", *tests)
