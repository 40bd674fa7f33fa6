import awkward as ak
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.events.expression_cases import create_chunk, evaluate_values

BRANCHES = {
    "x": np.float32([0.1, 4, 9]),
    "n": np.uint8([1, 2, 6]),
    "ok": [True, False, True],
    "Jet.pt": [[5.0, 1.0], [], [2.0]],
    "name with spaces": [1, 2, 3],
    "a#b!": [1, 2, 3],
    "event": 2**62 + np.arange(3),
    "bits": np.uint64([1, 2**63, 2**64 - 1]),
    "nested": [[[1, 2], [3]], [], [[], [4, 5]]],
    "optional": [1, None, 3],
    "nan": [np.nan, 0, 1],
}


def evaluate_expression(source):
    return evaluate_values(source, create_chunk(BRANCHES))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("n - 2", [-1, 0, 4]),
        ("-n * 100", [-100, -200, -600]),
        ("n ** -1 + n / 2", [1.5, 1.5, 3 + 1 / 6]),
        ("x > 0.1", [1, 1, 1]),  # float32(0.1) is above 0.1
        ("1 < x <= 4", [0, 1, 0]),
        ("!ok || n == 6", [0, 1, 1]),
        ("not ok or n != 6 and x > 1", [0, 1, 0]),
        ("(n > 1) & ok", [0, 0, 1]),
        ("(n & 2) == 2", [0, 1, 1]),
        ("ok + ok", [2, 0, 2]),
        ("where(ok, n, -1)", [1, -1, 6]),
        ("sqrt(abs(-n * n))", [1, 2, 6]),
        ("Jet.pt[1]", [1, np.nan, np.nan]),
        ("Jet.pt[0] > 3 or n == 2", [1, 1, 0]),
        ("Jet.pt[0] > 3 || n == 2", [1, np.nan, 0]),
        ("not (n != 2 and Jet.pt[0] > 3)", [0, 1, 1]),
        ("not Jet.pt[0] > 3", [0, np.nan, 1]),
        ("n != 2 ? Jet.pt[0] : -1", [5, np.nan, 2]),
        ("where(n != 2, Jet.pt[0], -1)", [5, -1, 2]),
        ("where(Jet.pt[1] > 0, 2, 3)", [2, 3, 3]),
        ("ok ? 1 : n > 1 ? 2 : 3", [1, 2, 1]),
        ("Alt$(Jet.pt[1], Alt$(Jet.pt[0], -1))", [1, -1, 2]),
        ("Max$(-Jet.pt) + 10 * Min$(Jet.pt)", [9, 0, 18]),
        ("MinIf$(Jet.pt, Jet.pt > 3) + Length$(Jet.pt[1])", [6, 0, 0]),
        ("Sum$(Jet.pt * Jet.pt[1])", [6, 0, 0]),
        ("sum(Jet.pt * Jet.pt[1])", [6, 0, np.nan]),
        ("Sum$(nested) + 100 * Length$(nested)", [306, 0, 209]),
        ("nested[1][0]", [3, np.nan, 4]),
        ("max(sum(nested[nested != 2]))", [3, np.nan, 9]),
        ("optional != 3", [1, np.nan, 0]),
        ("-n ^ 2 * 2", [-2, -8, -72]),
        ("-n // 4 + n // 2", [-1, 0, 1]),
        ("-n % 4", [-1, -2, -2]),
        ("x == 0.1f", [1, 0, 0]),
        ("n + 0x1e + 0b11 + 1_000 + 2ULL + .5e1", [1041, 1042, 1046]),
        ("'a#b!' /* x */ + n # y", [2, 4, 9]),
        ("(event + 1) % 3", [2, 0, 1]),
        ("event % 1e3", [904, 905, 906]),
        ("event // 2 % 2", [0, 0, 1]),
        ("event == 4611686018427387905", [0, 1, 0]),
        ("event * 4 > 0", [1, 1, 1]),
        ("(bits - 1) % 10", [0, 7, 4]),
        ("(bits & (1 << 63)) != 0", [0, 1, 1]),
        ("(ok ? bits : 0) % 10", [1, 0, 5]),
        ("TMath::Sqrt(n - 2)", [np.nan, 0, 2]),
        ("where(n > 2, log2(n - 2) / (n - 2), 7)", [7, 7, 0.5]),
        ("sum(Jet.pt[Jet.pt > 1.5] * n)", [5, 0, 12]),
        ("count(Jet.pt) + sum(Jet.pt > 1.5)", [3, 0, 2]),
        ("min(Jet.pt)", [1, np.nan, 2]),
        ("any(Jet.pt > 3) + 2 * all(Jet.pt > 1.5)", [1, 2, 2]),
        ("'name with spaces' *\n 1e-3", [1e-3, 2e-3, 3e-3]),
    ],
)
def test_expression_evaluates_to_expected_values(source, expected):
    assert_allclose(ak.to_numpy(evaluate_expression(source)).astype(float), expected)


@pytest.mark.parametrize(
    "source",
    [
        "n & 2 == 2",
        "n % 4 * 2",
        "1 << n + 1",
        "n ^ 2 ^ 3",
        "n ** -2 ** 3",
        "1 < x > 2",
        "x % 2",
        "n % (n - 1)",
        "(event + 0.0) % 2",
        "sqrt(n - 2)",
        "log(n - 1)",
        "sign(n - 1)",
        "nan && ok",
        "-n | 1",
        "n << 64",
        "~n",
        "n + 010",
        "x > 20 // n",
        "x > n // ok",
        "x > 1 # trigger && ok",
        "Jet.pt[n]",
        "Jet.pt * nested",
        "Jet.pt * Alt$(Jet.pt[0], 1)",
        "Alt$(Jet.pt, 1)",
        "Sum$(Jet.pt[Jet.pt > 1])",
        "n + Entry$",
        "n > 1 & ok",
        "ok & n > 1",
        "x & 1",
        "x +",
        "Jet.pt[-1]",
        "x[0]",
        "max(x)",
        "max(x, n, n)",
        "sqrt(x, x)",
        "open('x')",
        "x.sum()",
        "[x for x in n]",
        "lambda: x",
        "x in n",
    ],
)
def test_ambiguous_or_unsupported_expression_raises_input_error(source):
    with pytest.raises(hu.InputError):
        evaluate_expression(source)
