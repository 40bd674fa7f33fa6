import pickle
from dataclasses import replace

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import hepunfold as hu
from hepunfold.result import get_estimate
from tests.cases.omnifold import (
    BACKGROUNDS,
    DATA,
    EDGES,
    EVENT_COUNT,
    OTHER_SIMULATION,
    SIMULATION,
    build_omnifold,
    draw_data,
    draw_events,
    list_systematics,
    unfold_with_systematics,
    vary_measured,
)

FINE_EDGES = np.r_[-9, np.linspace(-2.7, 2.7, 28), 9]


def get_shifts(features="x"):
    return get_estimate(unfold_with_systematics().result(EDGES, features)).shifts


def unfold_with_ibu(systematic=None, direction=0):
    """Return three iterations of finely binned IBU, for the inputs of one variation."""
    simulation, backgrounds, data = vars(SIMULATION), dict(BACKGROUNDS), DATA
    if systematic and systematic.response:
        varied = np.atleast_1d(systematic.response)[direction]
        simulation = simulation | {k: v for k, v in vars(varied).items() if v is not None}
    if systematic and systematic.data:
        data = systematic.data.measured
    if systematic and systematic.background:
        backgrounds["qcd"] = hu.EventSample(systematic.background["qcd"].measured, weight=0.5)
    if systematic and systematic.scale:
        weight = 0.25 * (1 + systematic.scale["top"][direction])
        backgrounds["top"] = hu.EventSample(backgrounds["top"].measured, weight=weight)
    measured, truth = (
        level["x"] if isinstance(level, dict) else level
        for level in (simulation["measured"], simulation["truth"])
    )
    response = hu.Response.empty(FINE_EDGES, FINE_EDGES).fill(measured, truth, simulation["weight"])
    background = sum(
        item.weight * np.histogram(item.measured, FINE_EDGES)[0] for item in backgrounds.values()
    )
    unfolder = hu.Unfolder(response, "ibu", iterations=3, background=background, errors=None)
    return unfolder.unfold(np.histogram(data, FINE_EDGES)).rebin(EDGES).values


@pytest.mark.parametrize("name", ["same weights", "same values", "same sample"])
def test_variation_equal_to_nominal_has_zero_shift(name):
    assert_array_equal(get_shifts()[name], np.zeros((1, 5)))


def test_shift_has_no_training_noise():
    shifts = get_shifts()
    assert np.abs(shifts["shuffled"]).max() < 0.01  # of about 3000 events in each bin
    linear_shift = 1e-4 * (shifts["offset"][0] - shifts["offset"][1]) / 0.15
    assert_allclose(shifts["tiny offset"][0], linear_shift, atol=0.03)


@pytest.mark.parametrize(
    "name",
    [
        "offset",
        "selection",
        "efficiency",
        "fakes",
        "generator",
        "top rate",
        "qcd shape",
        "data offset",
    ],
)
def test_shifts_match_finely_binned_ibu(name):
    [systematic] = [item for item in list_systematics() if item.name == name]
    for direction, shift in enumerate(get_shifts()[name]):
        expected = unfold_with_ibu(systematic, direction) - unfold_with_ibu()
        assert_allclose(shift, expected, atol=0.1 * np.abs(expected).max())


def test_signal_scale_divides_values_and_cancels_in_normalized_result():
    result = unfold_with_systematics().result(EDGES)
    assert_allclose(
        get_shifts()["luminosity"], np.outer([1 / 1.02 - 1, 1 / 0.98 - 1], result.values)
    )
    assert_allclose(result.normalized().uncertainties["luminosity"], 0, atol=1e-25)
    assert result.group_of == {"generator": "model"}


def test_families_combine_shifts_of_their_members():
    result = unfold_with_systematics().result(EDGES)
    largest_shifts = np.abs(get_shifts()["offset"]).max(0)
    envelope, replicas = (np.diag(result.uncertainties[name]) ** 0.5 for name in ("scales", "pdf"))
    assert_allclose(envelope, largest_shifts, rtol=0.01)
    outer_bins = [0, 1, 3, 4]  # the shift of the central bin is of second order
    expected = np.std([0.1, -0.05, 0.02], ddof=1) * np.ptp(get_shifts()["offset"], axis=0) / 0.15
    assert_allclose(replicas[outer_bins], expected[outer_bins], rtol=0.05)


@pytest.mark.slow
def test_converged_shift_inverts_poor_resolution():
    """Three plain iterations would recover two thirds of the offset."""
    rng = np.random.default_rng(2)
    truth = rng.normal(size=10_000)
    measured, data = rng.normal(truth, 1.5), rng.normal(0.5, np.hypot(1, 1.5), 10_000)
    systematics = [
        hu.Systematic("offset", response=hu.EventSample(measured + 0.2)),
        hu.Systematic("reversed", response=hu.EventSample(measured[::-1], truth[::-1])),
    ]
    unfolded = build_omnifold(hu.EventSample(measured, truth), systematics=systematics).unfold(data)
    shifts = get_estimate(unfolded.result(np.linspace(-5, 5, 101))).shifts
    assert np.abs(shifts["reversed"]).max() < 0.01  # nu of another sample has the Newton steps too
    assert shifts["offset"][0] @ np.linspace(-4.95, 4.95, 100) / len(data) == pytest.approx(
        -0.2, rel=0.1
    )


def test_observable_follows_features_and_depends_on_generator():
    result = unfold_with_systematics().result(hist.axis.Variable(EDGES, name="y"))
    expected = 0.9 * EVENT_COUNT * np.diff(stats.norm(0.15, np.hypot(1, 0.5)).cdf(EDGES))
    assert_allclose(result.values, expected, rtol=0.06)

    # In the other simulation, y - x has a mean of 0.3.
    means = {}
    for name in ("x", "y"):
        result = unfold_with_systematics().result(np.linspace(-6, 6, 121), name)
        varied_values = result.values + get_estimate(result).shifts["generator"][0]
        means[name] = np.average(
            np.linspace(-5.95, 5.95, 120), weights=np.nan_to_num(varied_values)
        )
    assert means["y"] - means["x"] == pytest.approx(0.3, abs=0.015)


def test_spectra_of_one_unfolding_are_correlated(tmp_path):
    unfolded, edges = unfold_with_systematics(), [-np.inf, 0, np.inf]
    hu.save(unfolded.result(edges, "x"), tmp_path / "x.root")
    difference = hu.load(tmp_path / "x.root") - unfolded.result(edges, "y")
    joint = unfolded.result([edges, edges], ["x", "y"])
    derivatives = np.array([[0, 1, -1, 0], [0, -1, 1, 0]])
    for name in joint.uncertainties.keys() - {"scales"}:  # an envelope is not linear
        expected = derivatives @ joint.uncertainties[name] @ derivatives.T
        assert_allclose(difference.uncertainties[name], expected, atol=1e-6, err_msg=name)


def test_with_observables_adds_columns_after_training():
    unfolded = unfold_with_systematics()
    unfolded = replace(
        unfolded, systematics=[item for item in unfolded.systematics if item.name == "offset"]
    )
    x = SIMULATION.truth["x"]
    extended = unfolded.with_observables({"z": np.where(x > EDGES[2], np.nan, x)})
    result, expected = extended.result(EDGES, "z"), unfolded.result(EDGES)
    assert_array_equal(result.values, [*expected.values[:2], 0, 0, 0])
    assert_allclose(result.cov[:2, :2], expected.cov[:2, :2], rtol=1e-5)
    with pytest.raises(hu.InputError, match=r"'generator'\] have other events"):
        unfold_with_systematics().with_observables({"z": x})


def test_save_load_and_pickle_preserve_systematics_and_observables(tmp_path):
    unfolded = unfold_with_systematics()
    model = build_omnifold(
        SIMULATION, classifier=None, background=BACKGROUNDS, systematics=list_systematics()
    )
    for name, item in {"unfolded": unfolded, "model": model}.items():
        hu.save(item, tmp_path / f"{name}.root")
        for restored in hu.load(tmp_path / f"{name}.root"), pickle.loads(pickle.dumps(item)):
            np.testing.assert_equal(restored.to_record(), item.to_record())
    loaded = hu.load(tmp_path / "unfolded.root").result(EDGES, "y")
    assert_array_equal(loaded.cov, unfolded.result(EDGES, "y").cov)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_networks_predict_weights_of_another_sample():
    """The data are far from the simulation, so nu includes Newton steps."""
    rng = np.random.default_rng(3)
    simulation = draw_events(rng, 3000, resolution=1)
    reversed_simulation = hu.EventSample(
        simulation.measured["x"][::-1],
        simulation.truth["x"][::-1],
        simulation.weight[::-1],
        {"y": simulation.observables["y"][::-1]},
    )
    systematic = hu.Systematic("reversed", response=reversed_simulation)
    data = draw_data(rng, 3000, mean=0.6, resolution=1)
    options = {"classifier": None, "steps": 100}
    result = (
        build_omnifold(simulation, systematics=systematic, **options).unfold(data).result(EDGES)
    )
    assert np.abs(get_estimate(result).shifts["reversed"] / result.values).max() < 1e-5
    assert_array_equal(
        result.values, build_omnifold(simulation, **options).unfold(data).result(EDGES).values
    )


MEASURED, TRUTH = OTHER_SIMULATION.measured, OTHER_SIMULATION.truth


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"response": np.ones(EVENT_COUNT)}, "'test'.*is an hu.EventSample"),
        ({"response": hu.EventSample(MEASURED)}, "lengths must be equal"),
        ({"response": hu.EventSample(MEASURED, TRUTH)}, "does not inherit its weights"),
        ({"response": hu.EventSample(MEASURED, TRUTH, 1)}, r"observables \['y'\]"),
        ({"response": [vary_measured(0)] * 3}, "up, down"),
        ({"response": [vary_measured(0)] * 2, "data": hu.EventSample(DATA)}, r"\[1, 2\] var"),
        ({"response": vary_measured(5)}, "where the varied simulation has no events"),
        ({"background": hu.EventSample(weight=1)}, "Specify the varied background"),
        ({"background": {"top": hu.EventSample(DATA)}}, "cannot inherit the weights"),
        ({"data": hu.EventSample(weight=[1, 2])}, "'test'.*weights of shape"),
        ({"scale": {"tpo": 0.1}}, "Did you mean 'top'"),
        ({"scale": 2}, "fraction"),
        ({"constrain": True}, "Nothing is varied"),
    ],
)
def test_invalid_systematic_is_rejected_before_training(arguments, message):
    with pytest.raises(hu.InputError, match=message):
        systematics = [hu.Systematic("test", **arguments)]
        build_omnifold(SIMULATION, background=BACKGROUNDS, systematics=systematics).unfold(DATA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"systematics": hu.Systematic("lumi", scale=0.1), "bootstraps": 0}, "bootstraps=0"),
        ({"systematics": hu.Systematic("ensemble", scale=0.1)}, "already a source"),
        ({"observables": DATA}, "named columns"),
        ({"observables": {"z": DATA}}, "one number for each"),
        ({"observables": SIMULATION.truth}, "exist already"),
    ],
)
def test_constructor_rejects_invalid_systematics_and_observables(options, message):
    with pytest.raises(hu.InputError, match=message):
        hu.OmniFold(SIMULATION.measured, SIMULATION.truth, **options)
