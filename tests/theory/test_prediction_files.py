import gzip
from itertools import pairwise

import hist
import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.linalg import compute_chi2
from hepunfold.result import Estimate
from hepunfold.result.result import convert_prediction

EDGES = np.array([0.0, 10, 30, 70])
WIDTHS = np.diff(EDGES)
CONTENTS, ERRORS = np.array([40.0, 30, 20]), np.array([2.0, 3, 1])


def build_result(binning, values):
    estimate = Estimate(np.ravel(values) * 1.05, {"data": np.diag(np.ravel(values) / 4)})
    return hu.Result(hu.Binning.of(binning), estimate, "invert")


RESULT = build_result(EDGES, CONTENTS)

YODA_OBJECTS = {
    "histogram of YODA 1": """BEGIN YODA_HISTO1D_V2 /ANA/pt
Path: /ANA/pt
ScaledBy: 2.5e-03
Title: ~
Type: Histo1D
---
# ID\t ID\t sumw\t sumw2\t sumwx\t sumwx2\t numEntries
Total   \tTotal   \t102\t20\t0\t0\t9
Underflow\tUnderflow\t5\t1\t0\t0\t1
Overflow\tOverflow\t7\t5\t0\t0\t1
# xlow\t xhigh\t sumw\t sumw2\t sumwx\t sumwx2\t numEntries
0\t10\t40\t4\t0\t0\t3
10\t30\t30\t9\t0\t0\t3
30\t70\t20\t1\t0\t0\t1
END YODA_HISTO1D_V2
""",
    "finer histogram of early YODA 1": """# BEGIN YODA_HISTO1D /ANA/pt
Path=/ANA/pt
Type=Histo1D
Total Total 90 14 0 0 9
0 5 25 3 0 0 2
5 10 15 1 0 0 1
10 30 30 9 0 0 3
30 70 20 1 0 0 1
70 90 3 1 0 0 1
# END YODA_HISTO1D
""",
    "histogram of YODA 2": """BEGIN YODA_HISTO1D_V3 /ANA/pt
Path: /ANA/pt
---
Edges(A1): [0.000000e+00, 1.000000e+01, 3.000000e+01, 7.000000e+01]
# sumW sumW2 sumW(A1) sumW2(A1) numEntries
5 1 0 0 1
40 4 0 0 3
30 9 0 0 3
20 1 0 0 1
7 5 0 0 1
END YODA_HISTO1D_V3
""",
    "estimate": """BEGIN YODA_ESTIMATE1D_V3 /ANA/pt
Path: /ANA/pt
---
Edges(A1): [0.000000e+00, 1.000000e+01, 3.000000e+01, 7.000000e+01]
ErrorLabels: ["stats"]
# value errDn(1) errUp(1)
nan --- ---
4.0e+00 -2.0e-01 2.0e-01
1.5e+00 -1.5e-01 1.5e-01
5.0e-01 -2.5e-02 2.5e-02
nan --- ---
END YODA_ESTIMATE1D_V3
""",
    "scatter": """BEGIN YODA_SCATTER2D_V2 /REF/ANA/pt
Variations: [""]
Path: /REF/ANA/pt
---
# xval xerr- xerr+ yval yerr- yerr+
3.333333 3.333333 6.666667 4 0.2 0.2
20 10 10 1.5 0.15 0.15
50 20 20 0.5 0.025 0.025
END YODA_SCATTER2D_V2
""",
}


def write_text(path, text):
    path.write_text(text, "utf-8")
    return str(path)


def format_yoda_histogram(key, contents, edges=EDGES):
    rows = "".join(f"{value} 0 0 0 1\n" for value in [0, *contents, 0])
    header = f"BEGIN YODA_HISTO1D_V3 {key}\n---\nEdges(A1): {list(map(float, edges))}\n"
    return f"{header}{rows}END YODA_HISTO1D_V3\n\n"


def write_hepdata_table(path, columns, variables=None):
    bins = [{"low": float(low), "high": float(high)} for low, high in pairwise(EDGES)]
    table = {
        "independent_variables": [
            {"header": {"name": "x"}, "values": values} for values in variables or [bins]
        ],
        "dependent_variables": [
            {
                "header": {"name": "y"},
                "qualifiers": [{"name": "order", "value": name}],
                "values": rows,
            }
            for name, rows in columns.items()
        ],
    }
    return write_text(path, yaml.safe_dump(table))


def compute_covariance(result, prediction):
    return convert_prediction(result, prediction).cov.toarray()


@pytest.mark.parametrize("kind", YODA_OBJECTS)
def test_yoda_object_gives_same_chi2_in_all_units(kind, tmp_path):
    path = write_text(tmp_path / "rivet.yoda", YODA_OBJECTS[kind])
    expected, _ = compute_chi2(0.05 * CONTENTS, np.diag(CONTENTS / 4 + ERRORS**2))
    for result in RESULT, RESULT.density(), RESULT.cross_section(1).density():
        assert result.chi2(f"{path}:pt") == pytest.approx(expected)
    normalized = RESULT.normalized().density().chi2(path)
    assert (normalized, normalized.ndf) == (pytest.approx(0, abs=1e-9), 2)


def test_yoda_file_may_be_compressed_and_have_windows_line_ends(tmp_path):
    path = tmp_path / "rivet.yoda.gz"
    path.write_bytes(gzip.compress(YODA_OBJECTS["estimate"].replace("\n", "\r\n").encode()))
    assert_allclose(convert_prediction(RESULT, f"{path}:/ANA/pt").errors, [ERRORS, ERRORS])


@pytest.mark.parametrize("kind", ["histogram of YODA 1", "histogram of YODA 2"])
def test_yoda_histogram_has_flow_bins(kind, tmp_path):
    result = build_result(hu.Binning.of(EDGES, flow=True), [5, *CONTENTS, 7])
    path = write_text(tmp_path / "rivet.yoda", YODA_OBJECTS[kind])
    assert_allclose(convert_prediction(result, path).values, [5, *CONTENTS, 7])


def test_yoda_grid_has_first_axis_fastest_and_discrete_axes(tmp_path):
    contents = np.arange(1.0, 7).reshape(3, 2)
    rows = "".join(f"{value} 1\n" for value in np.pad(contents, [(1, 1), (1, 0)]).ravel("F"))
    text = (
        "BEGIN YODA_BINNEDHISTO<D,S>_V3 /ANA:MODE=A/h\n---\nEdges(A1): [0, 10, 30, 70]\n"
        f'Edges(A2): ["ee", "mu mu"]\n{rows}END YODA_BINNEDHISTO<D,S>_V3\n'
    )
    path = write_text(tmp_path / "rivet.yoda", text) + ":/ANA:MODE=A/h"
    result = build_result([EDGES, hist.axis.StrCategory(["mu mu", "ee"])], contents)
    assert_allclose(convert_prediction(result, path).values, contents[:, ::-1].ravel())


def test_yoda_weight_variations_are_combined_as_selected(tmp_path):
    replicas = CONTENTS * np.random.default_rng(0).normal(1, 0.1, (12, 3))
    contents_by_key = {"/RAW/ANA/pt": 1000 * CONTENTS, "/ANA/pt": CONTENTS}
    contents_by_key |= {"/ANA/pt[MUR2:a]": 0.9 * CONTENTS, "/ANA/pt[MUR0.5]": 1.2 * CONTENTS}
    contents_by_key |= {f"/ANA/pt[PDF{index}]": replicas[index] for index in range(12)[::-1]}
    text = "".join(format_yoda_histogram(*item) for item in contents_by_key.items())
    path = write_text(tmp_path / "rivet.yoda", text)

    envelope = hu.read_prediction(path, envelope="MUR*")
    assert_allclose(convert_prediction(RESULT, envelope).errors, np.outer([0.1, 0.2], CONTENTS))
    assert_allclose(compute_covariance(RESULT, envelope), 0.04 * np.outer(CONTENTS, CONTENTS))
    assert_allclose(compute_covariance(RESULT.normalized(), envelope), 0, atol=1e-20)
    deviations, differences = replicas - CONTENTS, (replicas[::2] - replicas[1::2]) / 2
    for combination, expected in {
        "replicas": np.cov(replicas.T),
        "hessian": deviations.T @ deviations,
        "hessian_pairs": differences.T @ differences,
    }.items():
        prediction = hu.read_prediction(path, **{combination: "PDF*"})
        assert_allclose(compute_covariance(RESULT, prediction), expected)
    assert RESULT.normalized().chi2(hu.read_prediction(path, envelope="PDF*")).ndf == 2
    with pytest.warns(hu.UnfoldingWarning, match="14 weight variations"):
        RESULT.chi2(path)
    with pytest.raises(hu.InputError, match="Unknown weight variation"):
        hu.read_prediction(path, envelope="MUF*")


def test_list_of_tables_gives_slices(tmp_path):
    text = format_yoda_histogram("/A/d01", CONTENTS) + format_yoda_histogram(
        "/A/d02", [8, 4], [0, 5, 50]
    )
    path = write_text(tmp_path / "rivet.yoda", text)
    result = build_result(hu.Binning.sliced([0, 0.5, 2], [EDGES, [0, 5, 50]]), [*CONTENTS, 8, 4])
    converted = convert_prediction(result.density(), [f"{path}:d01", f"{path}:d02"])
    assert_allclose(1.05 * converted.values, result.density().values)


def test_hepdata_errors_are_correlated_by_label(tmp_path):
    rows = [
        {
            "value": f"{value:e}",
            "errors": [
                {"label": "stat", "symerror": "5%"},
                {
                    "label": "sys,scale",
                    "asymerror": {"plus": sign * value / 10, "minus": -sign * value / 10},
                },
            ],
        }
        for value, sign in zip((CONTENTS / WIDTHS).tolist(), [1, 1, -1], strict=True)
    ]
    path = write_hepdata_table(tmp_path / "theory.yaml", {"LO": [{"value": 1}] * 3, "NLO": rows})
    shift, variances = CONTENTS * [0.1, 0.1, -0.1], (0.05 * CONTENTS) ** 2
    for key in "2", "NLO":
        cov = compute_covariance(RESULT, f"{path}:{key}")
        assert_allclose(cov, np.diag(variances) + np.outer(shift, shift))
    independent = hu.read_prediction(f"{path}:2", uncorrelated="*")
    assert_allclose(compute_covariance(RESULT, independent), np.diag(variances + shift**2))
    with pytest.raises(hu.InputError, match="1: y, LO; 2: y, NLO"):
        RESULT.chi2(path)


def test_hepdata_bins_may_be_labels_in_any_order(tmp_path):
    bins = [{"value": label} for label in ("$\\geq 2$", 0, 1)]
    rows = [{"value": value} for value in (20, 40, 30)]
    path = write_hepdata_table(tmp_path / "theory.yaml", {"NLO": rows}, [bins])
    result = build_result([0, 1, 2, np.inf], CONTENTS)
    assert_allclose(convert_prediction(result, path).values, CONTENTS)


@pytest.mark.parametrize(
    "binning",
    [hu.Binning.of([0, 5, 15, 40, 100]), hu.Binning.sliced([0, 4, 9], [EDGES, [5, np.inf]])],
)
def test_written_hepdata_is_read_back(binning, tmp_path):
    values = np.array([40.0, 30, 20, 10])
    estimate = Estimate(values, {"data": np.diag(values) + 2}, {"jes": values[None] / 10})
    result = hu.Result(binning, estimate, "invert").density()
    hu.write_hepdata(result, tmp_path)
    prediction = hu.read_prediction(tmp_path / "values_1.yaml", cov=tmp_path / "covariance_1.yaml")
    converted = convert_prediction(result, prediction)
    assert_allclose(converted.values, result.values)
    assert_allclose(converted.cov, result.cov)
    assert_allclose(convert_prediction(result, tmp_path / "values_1.yaml").errors[0], result.errors)


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("a.yoda", "", "no YODA text file"),
        ("a.yoda", YODA_OBJECTS["estimate"][:-30], "truncated"),
        ("a.yoda", YODA_OBJECTS["estimate"].replace("nan --- ---\n", "", 1), "4 rows for 5 bins"),
        ("a.yoda", YODA_OBJECTS["estimate"].replace("1.5e+00", "nan"), r"NaN .* \[10, 30\)"),
        ("a.yoda", YODA_OBJECTS["scatter"] + YODA_OBJECTS["estimate"], "has 2 objects"),
        ("a.yoda", YODA_OBJECTS["scatter"].replace("20 10 10", "20 10 5"), r"fill .* \[10, 30\)"),
        ("a.yoda", YODA_OBJECTS["estimate"].replace("ESTIMATE", "PROFILE"), "PROFILE1D"),
        ("a.yoda", YODA_OBJECTS["estimate"].replace("e+00 -", "e+03 -"), "not in the units"),
        ("a.yaml", "comment: a submission", "not submission.yaml"),
        ("a.yaml", "dependent_variables: [", "not a valid HEPData table"),
        ("a.yaml", "dependent_variables: [{values: [{value: 1}]}]", "independent_variables"),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_file_names_its_fault(file_name, text, message, tmp_path):
    with pytest.raises(hu.InputError, match=message):
        RESULT.chi2(write_text(tmp_path / file_name, text))
