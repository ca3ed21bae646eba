"""What a user calls in their own process, as entry points, so that it can fork from the template with fake GPUs."""

import itertools

import outlast

_calls = itertools.count()


def init(ctx):
    ctx.record(job=outlast.init(ctx.params["rows"]))
    ctx.report(1, {})


def predict(ctx):
    run = outlast.open(ctx.params["run"])
    ctx.record(answers=run.predict(ctx.params["rows"], max_new_tokens=2))
    run.chat("Hello", max_new_tokens=2)
    ctx.report(1, {})


def alternating(prediction, row):
    """A reward that differs within each group, though a fake GPU's answers are all alike."""
    return next(_calls) % 2
