from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from hepunfold.neural.backend import tf
from hepunfold.neural.training import minimize_loss

TRUE_SLOPE = [1, -2, 0.5]


def compute_squared_error(parameters, batch):
    (slope, intercept), (x, y) = parameters, batch
    return tf.reduce_mean((tf.reduce_sum(x * slope, 1) + intercept - y) ** 2)


def draw_regression_data(example_count):
    rng = np.random.default_rng(example_count)
    x = rng.normal(size=(example_count, 3))
    return x, x @ TRUE_SLOPE + 3 + rng.normal(0, 0.3, example_count)


def fit_line(data, loss=compute_squared_error, validation_data=None):
    return minimize_loss(
        loss,
        [np.zeros(3, np.float32), np.zeros((), np.float32)],
        data,
        step_count=450,
        batch_size=64,
        learning_rate=0.1,
        seed=0,
        validation_data=validation_data,
    )


def test_minimize_loss_finds_least_squares_solution_with_one_trace():
    traced_batches = []

    def record_trace(parameters, batch):
        traced_batches.append(batch)
        return compute_squared_error(parameters, batch)

    trace_counts = []
    for x, y in draw_regression_data(1000), draw_regression_data(40):
        slope, intercept = fit_line((x, y), record_trace)
        expected = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)[0]
        assert_allclose([*slope, intercept], expected, atol=0.01)
        trace_counts.append(len(traced_batches))
    assert trace_counts[0] == trace_counts[1]


def test_minimize_loss_skips_batches_with_nan():
    x, y = draw_regression_data(1000)
    y[5] = np.nan
    slope, _ = fit_line((x, y))
    assert_allclose(slope, TRUE_SLOPE, atol=0.05)


def test_minimize_loss_returns_checkpoint_with_lowest_validation_loss():
    x, y = draw_regression_data(1000)
    slope, _ = fit_line((x, y), validation_data=(x, -y))
    assert not slope.any()  # every step increases this validation loss
    slope, _ = fit_line((x, y), validation_data=draw_regression_data(500))
    assert_allclose(slope, TRUE_SLOPE, atol=0.07)


def test_minimize_loss_is_independent_of_earlier_and_concurrent_calls():
    datasets = [draw_regression_data(example_count) for example_count in range(100, 108)]
    expected = [fit_line(data)[0] for data in reversed(datasets)][::-1]
    with ThreadPoolExecutor(2) as executor:
        slopes = [slope for slope, _ in executor.map(fit_line, datasets)]
    assert_array_equal(slopes, expected)
