import pytest
import torch
from safetensors.torch import load

from outlast.checkpoint.staging import Staging
from outlast.checkpoint.trees import Flattener

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize(
    ("device", "has_room"),
    [("cpu", None), *(pytest.param("cuda:0", has_room, marks=ON_GPU) for has_room in (True, False))],
)
def test_a_save_holds_the_values_of_its_step_however_soon_they_change(device, has_room):
    staging = Staging(0, torch.device(device))
    staging._has_room = has_room
    state = {"weight": torch.zeros(2**22, device=device), "flags": torch.zeros(3, dtype=torch.int8)}
    for step in range(3):
        flattener = Flattener(0)
        flattener.encode({"model": state})
        (file,) = staging.stage(flattener.files, writers=1)
        for value in state.values():
            value += 1
        staging.wait()
        assert {name: value.unique().tolist() for name, value in load(bytes(file.data)).items()} == {
            "model.weight": [step],
            "model.flags": [step],
        }
