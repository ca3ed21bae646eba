import torch
from support.models import tiny_model
from support.training import plan_of, small_job, write_rows

from outlast.data.sampling.batches import Batch
from outlast.training import reference_log_probs
from outlast.training.reference_log_probs import ReferenceLogProbs


def test_the_reference_is_computed_once_and_a_damaged_block_again(tmp_path, monkeypatch):
    plan = plan_of(small_job(tiny_model(tmp_path / "model"), write_rows(tmp_path / "pairs.jsonl", 6, pairs=True)))
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path))
    monkeypatch.setattr(reference_log_probs, "BLOCK_EXAMPLES", 2)

    def values_and_computed_blocks(conditions="these"):
        computed = []

        def compute(batch):
            computed.append(batch.indices)
            return torch.tensor([[-index, -2.0 * index] for index in batch.indices])

        reference = ReferenceLogProbs(plan.job.model_spec, plan.data.train)
        reference.fill([1, 2, 5], compute, conditions)
        batch = reference.attach(Batch.of(plan.data.train, range(6)))
        return [[sample.summed_log_prob for sample in pair] for pair in batch.examples], computed

    expected = [[0, 0], [-1, -2], [-2, -4], [0, 0], [0, 0], [-5, -10]]
    assert values_and_computed_blocks() == (expected, [[1, 2], [5]])
    assert values_and_computed_blocks() == (expected, [])
    longer = max((tmp_path / "reference").iterdir(), key=lambda path: path.stat().st_size)
    longer.write_bytes(longer.read_bytes().replace(b"[[-", b"[["))
    assert values_and_computed_blocks() == (expected, [[1, 2]])
    assert values_and_computed_blocks("others") == (expected, [[1, 2], [5]])
