"""The packed backend as it runs on a T4, but on a CPU and so with real values.

torch has its memory-efficient attention only for CUDA. The two operators here follow its `kernel_forward.h` and
`kernel_backward.h`: what they refuse, what `window_size` hides, and that the backward pass rebuilds the softmax from
the forward pass's `logsumexp`.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import torch

from outlast.kernels import packed

CAUSAL_FROM_TOP_LEFT = 1


@contextmanager
def as_on_a_t4(monkeypatch):
    """Yield a count of the calls of each of the two operators."""
    calls = Counter()

    def counted(operator):
        def call(*arguments, **options):
            calls[operator.__name__] += 1
            with torch.autocast("cpu", enabled=False):
                return operator(*arguments, **options)

        return call

    monkeypatch.setattr(packed, "is_gpu", lambda device: True)
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_efficient_attention_forward", counted(forward), "CPU")
        library.impl("_efficient_attention_backward", counted(backward), "CPU")
        yield calls


def samples(query, key, value, starts, longest, mask_type, scale, window):
    """Yield each sample's tokens as a slice, and its scores as [heads, queries, keys]."""
    assert query.dtype == key.dtype == value.dtype and query.shape == key.shape == value.shape
    assert len(query) == 1 and query.shape[3] % 8 == 0 and all(each.stride(3) == 1 for each in (query, key, value))
    assert starts.dtype == torch.int32 and starts[0] == 0 and starts[-1] == query.shape[1]
    assert mask_type == CAUSAL_FROM_TOP_LEFT and starts.diff().max() <= longest
    for start, end in pairwise(starts.tolist()):
        behind = torch.arange(end - start)[:, None] - torch.arange(end - start)
        scores = torch.einsum("qhw,khw->hqk", query[0, start:end].float(), key[0, start:end].float()) * scale
        yield slice(start, end), scores.masked_fill((behind < 0) | (behind >= (window or longest)), -torch.inf)


def forward(query, key, value, _bias, starts, _starts, longest, _longest, dropout, mask_type, *_, scale, window_size=0):
    assert not dropout
    output = torch.empty(query.shape, dtype=query.dtype)
    log_totals = torch.full((len(starts) - 1, query.shape[2], longest), torch.nan)
    for n, (tokens, scores) in enumerate(samples(query, key, value, starts, longest, mask_type, scale, window_size)):
        output[0, tokens] = torch.einsum("hqk,khw->qhw", scores.softmax(-1), value[0, tokens].float())
        log_totals[n, :, : scores.shape[1]] = scores.logsumexp(-1)
    return output, log_totals, torch.tensor(0), torch.tensor(0), longest, longest


def backward(d_output, query, key, value, _bias, output, starts, _starts, longest, *more, scale, window_size=0):
    _longest, log_totals, _dropout, _seed, _offset, mask_type, _ = more
    d_query, d_key, d_value = (torch.empty(query.shape, dtype=query.dtype) for _ in range(3))
    for n, (tokens, scores) in enumerate(samples(query, key, value, starts, longest, mask_type, scale, window_size)):
        q, k, v, out, d_out = (
            each[0, tokens].float().transpose(0, 1) for each in (query, key, value, output, d_output)
        )
        weights = (scores - log_totals[n, :, : scores.shape[1], None]).exp()
        d_scores = weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdim=True)) * scale
        d_query[0, tokens] = (d_scores @ k).transpose(0, 1)
        d_key[0, tokens] = (d_scores.mT @ q).transpose(0, 1)
        d_value[0, tokens] = (weights.mT @ d_out).transpose(0, 1)
    return d_query, d_key, d_value, None
