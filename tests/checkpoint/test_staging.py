import pytest
import torch
from safetensors.torch import load

from outlast.checkpoint.staging import Staging
from outlast.checkpoint.trees import TreeEncoder

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize(
    ("device", "has_room"),
    [("cpu", None), *(pytest.param("cuda:0", has_room, marks=ON_GPU) for has_room in (True, False))],
)
def test_a_save_holds_the_values_of_its_step_however_soon_they_change(device, has_room):
    staging = Staging(0, torch.device(device))
    if has_room is not None:
        staging._copy_stream._has_room_for_clones = has_room
    # On a GPU, the tensor must be large enough for its copy to be still under way when it is changed.
    size = 2**10 if device == "cpu" else 2**22
    state = {"weight": torch.zeros(size, device=device), "flags": torch.zeros(3, dtype=torch.int8)}
    for step in range(3):
        encoder = TreeEncoder(0)
        encoder.encode({"model": state})
        (file,) = staging.stage(encoder.files, writers=1)
        for value in state.values():
            value += 1
        staging.wait()
        assert {name: value.unique().tolist() for name, value in load(bytes(file.data)).items()} == {
            "model.weight": [step],
            "model.flags": [step],
        }
