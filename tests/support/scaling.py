"""Runs that follow a known scaling law."""

import numpy as np

from outlast.scaling.law import Law, Runs

TRUE = Law(1.8172, 482.01, 2085.43, 0.3478, 0.3658)  # Besiroglu et al. 2024


def synthetic(noise=0.0, seed=0):
    flops = np.repeat([1e17, 3e17, 1e18, 3e18, 1e19], 7)
    parameters = np.round((flops / 120) ** 0.5 * np.tile(2.0 ** np.arange(-3, 4), 5))
    loss = TRUE.loss(parameters, tokens := flops / 6 / parameters)
    return Runs(parameters, tokens, flops, loss * np.exp(np.random.default_rng(seed).normal(0, noise, len(loss))))
