"""A conditional variational autoencoder, which generates synthetic samples of a given class."""

from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import grad
from autograd.misc.optimizers import adam

from training.evaluation.metrics import Array

HIDDEN_SIZE = 32
LATENT_SIZE = 6
BATCH_SIZE = 64

type Layers = list[tuple[Array, Array]]


def generate_samples(
    matrix: Array, y: Array, sample_count: int, step_count: int, seed: int
) -> tuple[Array, Array]:
    """Return `sample_count` synthetic rows and their classes, in the class proportions of `y`.

    `matrix` must have no missing values.
    """
    rng = np.random.default_rng(seed)
    means = matrix.mean(axis=0)
    standard_deviations = matrix.std(axis=0) + 1e-9
    x = (matrix - means) / standard_deviations
    one_hot_classes = np.eye(y.max() + 1)[y]

    def compute_loss(weights: dict[str, Any], _step: int) -> Any:
        rows = rng.integers(len(x), size=BATCH_SIZE)
        encoder_output = _run_forward_pass(weights["encoder"], x[rows], one_hot_classes[rows])
        mean = encoder_output[:, :LATENT_SIZE]
        log_variance = encoder_output[:, LATENT_SIZE:]
        z = mean + anp.exp(log_variance / 2) * rng.normal(size=(BATCH_SIZE, LATENT_SIZE))
        reconstruction = _run_forward_pass(weights["decoder"], z, one_hot_classes[rows])
        error = (x[rows] - reconstruction) / anp.exp(weights["noise"])
        divergence = anp.sum(mean**2 + anp.exp(log_variance) - log_variance - 1) / 2
        return (anp.sum(error**2) / 2 + divergence) / BATCH_SIZE + anp.sum(weights["noise"])

    initial_weights = {
        "encoder": _initialize_layers(x.shape[1] + one_hot_classes.shape[1], 2 * LATENT_SIZE, rng),
        "decoder": _initialize_layers(LATENT_SIZE + one_hot_classes.shape[1], x.shape[1], rng),
        "noise": np.zeros(x.shape[1]),  # log SD; without it the synthetic rows have too little variance
    }
    weights = adam(grad(compute_loss), initial_weights, num_iters=step_count, step_size=0.01)
    template_indices = np.argsort(y, kind="stable")[np.linspace(0, len(y) - 1, sample_count).astype(int)]
    synthetic = _run_forward_pass(
        weights["decoder"], rng.normal(size=(sample_count, LATENT_SIZE)), one_hot_classes[template_indices]
    )
    synthetic += np.exp(weights["noise"]) * rng.normal(size=synthetic.shape)
    return means + standard_deviations * synthetic, y[template_indices]


def _initialize_layers(input_size: int, output_size: int, rng: np.random.Generator) -> Layers:
    shapes = (input_size, HIDDEN_SIZE), (HIDDEN_SIZE, output_size)
    return [
        (rng.normal(0, 0.5 / np.sqrt(fan_in), (fan_in, fan_out)), np.zeros(fan_out))
        for fan_in, fan_out in shapes
    ]


def _run_forward_pass(layers: Layers, x: Any, one_hot_classes: Array) -> Any:
    (first_weights, first_bias), (second_weights, second_bias) = layers
    hidden = anp.tanh(anp.dot(anp.concatenate([x, one_hot_classes], axis=1), first_weights) + first_bias)
    return anp.dot(hidden, second_weights) + second_bias
