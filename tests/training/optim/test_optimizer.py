import copy

import pytest
import torch

from outlast.job.settings.training import Train
from outlast.training.optim.optimizer import Optimizer, layer_norms, squared_norms

SETTINGS = [
    Train(weight_decay=0.1),
    Train(clip_norm=0, betas=(0.8, 0.9), eps=1e-3),
    Train(optimizer="sgd", weight_decay=0.1),
    Train(optimizer="sgd", momentum=0.9, clip_norm=None),
]


def new_weights():
    torch.manual_seed(0)
    return {"layers.0.matrix": torch.nn.Parameter(torch.randn(7, 5)), "bias": torch.nn.Parameter(torch.randn(7))}


def take_step(optimizer, gradients, loss=1.0):
    norm = squared_norms(gradients).sum().sqrt()
    optimizer.step([gradient.clone() for gradient in gradients], norm, torch.tensor(loss), 0.1)


@pytest.mark.parametrize("train", SETTINGS)
def test_updates_equal_torchs_clipping_and_optimizer_with_no_decay_on_vectors(train):
    ours, theirs = new_weights(), new_weights()
    optimizer = Optimizer(ours, train, torch.device("cpu"))
    groups = [
        {"params": [theirs["layers.0.matrix"]], "weight_decay": train.weight_decay},
        {"params": [theirs["bias"]], "weight_decay": 0},
    ]
    if train.optimizer == "adamw":
        stock = torch.optim.AdamW(groups, lr=0.1, betas=train.betas, eps=train.eps)
    else:
        stock = torch.optim.SGD(groups, lr=0.1, momentum=train.momentum)
    for scale in (3, 0.01, 1, 0.1):
        for weight in theirs.values():
            weight.grad = torch.randn_like(weight) * scale
        take_step(optimizer, [weight.grad for weight in theirs.values()])
        if train.clip_norm:
            torch.nn.utils.clip_grad_norm_(theirs.values(), train.clip_norm)
        stock.step()
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("train", [*SETTINGS, Train(optimizer="muon")])
@pytest.mark.parametrize(("element", "loss"), [(float("nan"), 1.0), (float("inf"), 1.0), (1.0, float("nan"))])
def test_a_step_that_is_not_finite_changes_nothing_but_the_counts(train, element, loss):
    disturbed, calm = (Optimizer(new_weights(), train, torch.device("cpu")) for _ in range(2))
    good = [torch.randn(7, 5), torch.randn(7)]
    bad = copy.deepcopy(good)
    bad[1][3] = bad[0][1, 1] = element
    for expected in (2, 4):
        take_step(disturbed, bad, loss)
        take_step(disturbed, bad, loss)
        assert (disturbed.skipped, disturbed.skipped_in_a_row) == (expected, 2)
        take_step(disturbed, good)
        take_step(calm, good)
    assert disturbed.skipped_in_a_row == 0
    held = [(optimizer.weights, optimizer.buffers, optimizer.updates) for optimizer in (disturbed, calm)]
    torch.testing.assert_close(*held, rtol=0, atol=0)


def test_gradient_norms_are_grouped_by_layer():
    names = [
        "model.embed_tokens.weight",
        "model.layers.0.mlp.up_proj.weight",
        "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight",
        "transformer.h.11.ln_1.bias",
        "base_model.model.lm_head.lora_B.weight",
    ]
    norms = layer_norms(dict.fromkeys(names), torch.tensor([1.0, 9, 16, 4, 36]))
    assert norms == {"grad_norm/embed_tokens": 1, "grad_norm/layers.0": 5, "grad_norm/h.11": 2, "grad_norm/lm_head": 6}


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.01), ("fp32", 0.03)])
def test_muon_is_torchs_on_hidden_matrices_and_each_expert_and_adamw_on_the_rest(precision, tolerance):
    """torch's orthogonalizes in bf16, hence the tolerance."""
    torch.manual_seed(0)
    shapes = {"m.0.tall": (24, 8), "m.0.wide": (8, 40), "m.0.experts": (3, 16, 8)}
    shapes |= {"embed": (9, 8), "lm_head.weight": (9, 8), "m.0.conv1d.weight": (8, 1, 4), "m.0.experts_bias": (3, 8)}
    ours = {name: torch.randn(shape) for name, shape in shapes.items()}
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    tall, wide, experts, *rest = theirs.values()
    pieces = [tall, wide, *experts, *rest]
    stock = [
        torch.optim.Muon(pieces[:5], lr=0.1, weight_decay=0.2, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.1, weight_decay=0.2, betas=(0.9, 0.95)),
    ]
    optimizer = Optimizer(ours, Train(optimizer="muon", weight_decay=0.2), torch.device("cpu"), precision)
    assert list(optimizer.buffers["exp_avg_sq"]) == list(shapes)[3:]
    for scale in (3, 0.01, 1, 0.1):
        take_step(optimizer, gradients := [torch.randn(shape) * scale for shape in shapes.values()])
        for piece, gradient in zip(pieces, [*gradients[:2], *gradients[2], *gradients[3:]], strict=True):
            piece.grad = gradient
        torch.nn.utils.clip_grad_norm_(pieces, 1)
        for each in stock:
            each.step()
    for name in shapes:
        assert (ours[name] - theirs[name]).norm() < tolerance * (theirs[name] - start[name]).norm(), name
