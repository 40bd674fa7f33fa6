import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.systematics import pair_up
from tests.cases.sample import generate_sample

# The scale factor of the measured values, by dataset and by variation.
SCALES_BY_DATASET = {
    "ttbar": {"nominal": 1, "jesUp": 1.1, "jesDown": 0.9},
    "wjets": {"nominal": 1, "other": 1.2},
    "data": {"nominal": 1},
}
DATASETS = list(SCALES_BY_DATASET)
TTBAR_OPTIONS = {"select": {"dataset": "ttbar"}, "variations": "systematic"}


def generate_dataset(dataset, scale=1):
    sample = generate_sample((2, 2), weight_mean_std=(1, 0.5), seed=DATASETS.index(dataset))
    sample.measured = scale * sample.measured
    return sample


def add_category_axes(histogram, **label_by_axis):
    category_axes = [
        hist.axis.StrCategory([label], name=name, growth=True)
        for name, label in label_by_axis.items()
    ]
    labeled = hist.Hist(*category_axes, *histogram.axes, storage=hist.storage.Weight())
    labeled.view(flow=True)[(0,) * len(category_axes)] = histogram.view(flow=True)
    return labeled


def get_varied_response(response, variation):
    binnings = response.measured_binning, response.truth_binning
    return hu.Response.from_simulation(*binnings, response.variations[variation])


@pytest.fixture(scope="module")
def histograms():
    """The output of a coffea processor: histograms with growing category axes."""
    totals = {}
    for dataset, scale_by_variation in SCALES_BY_DATASET.items():
        for variation, scale in scale_by_variation.items():
            for name, histogram in generate_dataset(dataset, scale).fill_histograms().items():
                labeled = add_category_axes(histogram, dataset=dataset, systematic=variation)
                totals[name] = totals[name] + labeled if name in totals else labeled
    return totals


def test_response_reads_variations_from_category_axis(histograms):
    response = hu.Response(
        histograms["migration"],
        truth=histograms["truth"],
        fakes=histograms["fakes"],
        **TTBAR_OPTIONS,
    )
    assert set(response.variations) == {"jesUp", "jesDown"}
    assert response.simulation.is_close(generate_dataset("ttbar").fill_response().simulation)
    assert get_varied_response(response, "jesUp") == generate_dataset("ttbar", 1.1).fill_response()

    data = hu.select(histograms["measured"], dataset="data", systematic="nominal")
    result = hu.Unfolder(response, "ibu").unfold(data)
    assert [source for source in result.uncertainties if "jes" in source] == ["jes"]
    assert result.hist.axes.name == ("t0", "t1")


def test_dataset_without_variation_contributes_nominal_entries(histograms):
    response = hu.Response(
        histograms["migration"],
        truth=histograms["truth"],
        measured=histograms["measured"],
        select={"dataset": {"ttbar": 2, "wjets": 0.5}},
        variations="systematic",
    )
    varied_ttbar = generate_dataset("ttbar", 1.1).fill_response()
    nominal_wjets = generate_dataset("wjets").fill_response()
    assert get_varied_response(response, "jesUp") == 2 * varied_ttbar + 0.5 * nominal_wjets


def test_variation_without_totals_uses_nominal_truth_and_acceptance(histograms):
    totals = {name: histograms[name][{"systematic": "nominal"}] for name in ("truth", "measured")}
    response = hu.Response(histograms["migration"], **totals, **TTBAR_OPTIONS)
    varied = get_varied_response(response, "jesDown")
    assert_allclose(varied.matrix, generate_dataset("ttbar", 0.9).fill_response().matrix)
    assert_allclose(varied.acceptance, response.acceptance)


@pytest.mark.parametrize("choice", [sum, "*", DATASETS, dict.fromkeys(DATASETS, 1)])
def test_select_sums_labels(histograms, choice):
    expected = sum(generate_dataset(name).fill_histograms()["measured"] for name in DATASETS)
    total = hu.select(histograms["measured"], dataset=choice, systematic="nominal")
    assert_allclose(total.values(flow=True), expected.values(flow=True))
    assert_allclose(total.variances(flow=True), expected.variances(flow=True))


def test_select_variations_returns_variations_of_selected_dataset(histograms):
    variations = hu.select_variations(histograms["measured"], "systematic", dataset="ttbar")
    assert list(variations) == ["jesUp", "jesDown"]
    up, down = pair_up(variations)["jes"]
    for histogram, scale in ((up, 1.1), (down, 0.9)):
        expected = generate_dataset("ttbar", scale).fill_histograms()["measured"]
        assert_allclose(histogram.values(), expected.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "category axis 'dataset'"),
        ({"truth_axes": ["t0", "t1"]}, "category axis 'dataset'"),
        ({"select": {"dataset": "ttbar"}}, "category axis 'systematic'"),
        ({"variations": "systematic"}, "category axis 'dataset'"),
        ({"select": {"dataset": "tt_bar"}}, "Did you mean 'ttbar'"),
        ({"select": {"datasets": "ttbar"}}, "Did you mean 'dataset'"),
        ({"select": {"dataset": sum}, "truth_axes": [2, 3]}, "as names"),
        ({"select": {"x0": 1}}, "no category axis"),
        ({"select": {"dataset": []}}, "one or more"),
        ({"select": {"dataset": {"ttbar": "two"}}}, "finite factors"),
        (
            {"select": {"dataset": "ttbar", "systematic": sum}, "variations": "systematic"},
            "nominal",
        ),
    ],
)
def test_response_rejects_missing_or_invalid_category_choice(histograms, options, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Response(histograms["migration"], **options)


def test_data_background_and_totals_with_category_axes_are_rejected(histograms):
    response, unselected = generate_dataset("ttbar").fill_response(), histograms["measured"]
    migration = hu.select(histograms["migration"], dataset="ttbar", systematic="nominal")
    message = r"category axis 'dataset'.*hu\.select"
    with pytest.raises(hu.InputError, match=message):
        hu.Unfolder(response, "ibu").unfold(unselected)
    with pytest.raises(hu.InputError, match=message):
        hu.Unfolder(response, "ibu", background=unselected)
    with pytest.raises(hu.InputError, match=message):
        hu.Response(migration, measured=unselected)


def test_unfold_matches_category_bins_by_label():
    def create_axis(labels, name):
        return hist.axis.StrCategory(labels, name=name, growth=True)

    migration = hist.Hist(create_axis(["b", "c"], "tag"), create_axis(["b", "c"], "flavor"))
    migration[...] = np.array([[80, 10], [20, 90]])
    data = hist.Hist(create_axis(["c", "b"], "tag"))
    data[...] = np.array([130, 170])
    result = hu.Unfolder(hu.Response(migration), "invert").unfold(data)
    assert_allclose([result.hist["b"].value, result.hist["c"].value], [200, 100])
