"""Generating tokens and text from a model, for evals, `predict`, `chat`, rollouts and the checks of exports.

Begin with `sampler.py`, which defines `Sampler`: token ids in; tokens, log-probabilities and a stop reason out.
`local.make_sampler` makes the sampler for a loaded model, and `responses.TextSampler` turns its tokens into text.
Behind a local sampler, and behind `outlast host`, stands an `Engine` (`engine.py`), which `engines.py` chooses.
"""
