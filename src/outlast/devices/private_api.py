"""The private parts of torch that outlast uses, which any new release of torch may rename or remove.

A test holds the source to these lists, so that set-up can refuse such a release in words, and not crash in a step.
"""

from pkgutil import resolve_name

import torch

from outlast.errors import OutlastError

NEWEST_TESTED = "2.14"
NEEDED = (
    "torch._amp_update_scale_",
    "torch._foreach_norm",
    "torch._ops.OpOverload",
    "torch.ops.aten.add.Tensor.is_view",
    "torch.UntypedStorage._cdata",
    "torch.cpu._init_amx",
    "torch.cpu._is_avx512_bf16_supported",
    "torch.distributed.tensor._utils.compute_local_shape_and_global_offset",
    "torch.ops.aten.add.Tensor._schema.is_mutable",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._pytree.tree_leaves",
    "torch.utils._pytree.tree_map_only",
)
NEEDED_WITH_ONEDNN = ("torch.ops.mkldnn._linear_pointwise",)
TRIED_FIRST = (
    "torch._dynamo",
    "torch.fx.experimental._config",
    "torch.ops.aten._efficient_attention_backward",
    "torch.ops.aten._efficient_attention_forward",
    "torch.ops.aten._flash_attention_forward",
)
"""A run tries these before its first step, and goes on without the kernel or the compiler if that fails."""


def require_private_api() -> None:
    """Raise OutlastError if this release of torch lacks a private part that outlast cannot do without."""
    needed = NEEDED + (NEEDED_WITH_ONEDNN if torch.backends.mkldnn.is_available() else ())
    if missing := [name for name in needed if not torch_has(name)]:
        raise OutlastError(
            f"torch {torch.__version__} has no {', '.join(missing)}, which outlast needs. Upgrade outlast, or install "
            f"the newest torch that it was tested with: pip install 'torch=={NEWEST_TESTED}.*'"
        )


def torch_has(dotted_name: str) -> bool:
    """Return whether a module of torch, or an attribute at any depth below one, exists."""
    # `torch.ops` looks like a module, but makes its attributes on demand.
    try:
        resolve_name(dotted_name.replace("torch.ops.", "torch:ops."))
    except (ImportError, AttributeError):
        return False
    return True
