import pytest

from outlast.kernels.cpu.decoder import FusedDecoder


@pytest.fixture
def passes(monkeypatch):
    """The tokens in each of the decoder's."""
    seen, logits = [], FusedDecoder.logits

    def counted(self, spans, cache):
        seen.append(sum(len(span.tokens) for span in spans))
        return logits(self, spans, cache)

    monkeypatch.setattr(FusedDecoder, "logits", counted)
    return seen
