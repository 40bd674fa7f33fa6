"""Branches and seeded random expressions for the tests of the parser and the evaluator."""

import awkward as ak
import numpy as np

from hepunfold.events.fill_expressions import FillExpressions
from hepunfold.events.operands import Operand
from hepunfold.events.trees import Chunk

EVENT_COUNT = 12
UNARY_FUNCTIONS = (
    *("abs", "fabs", "sqrt", "exp", "log", "log10", "sin", "cos", "atan", "acos", "tanh", "sq"),
    *("int", "sign", "floor", "ceil", "round", "asinh", "TMath::Abs", "TMath::Sqrt", "TMath::Log"),
    *("TMath::Exp", "TMath::Cos", "TMath::ASin", "TMath::Nint", "TMath::Floor", "TMath::Erf"),
)
BINARY_FUNCTIONS = "min", "max", "pow", "TMath::Min", "TMath::Max", "TMath::Hypot", "TMath::Power"
COMPARISONS = "<", "<=", ">", ">=", "==", "!="


def generate_branches():
    """Return branches with zeros, negative values and empty lists. Floats are multiples of 1/8."""
    rng = np.random.default_rng(0)
    jet_counts = np.arange(EVENT_COUNT) % 4
    jet_count = jet_counts.sum()
    return {
        "pt": rng.integers(1, 400, EVENT_COUNT) / 8,
        "eta": np.float32(rng.integers(-24, 24, EVENT_COUNT) / 8),
        "charge": rng.integers(-3, 4, EVENT_COUNT, np.int32),
        "flags": rng.integers(0, 16, EVENT_COUNT, np.uint8),
        "run": rng.integers(1, 1000, EVENT_COUNT, np.uint64),
        "passed": rng.random(EVENT_COUNT) < 0.5,
        "Jet_pt": ak.unflatten(rng.integers(1, 400, jet_count) / 8, jet_counts),
        "Jet_id": ak.unflatten(rng.integers(-2, 8, jet_count, np.int32), jet_counts),
    }


def create_chunk(branches):
    operands = {name: Operand.from_branch(ak.Array(values)) for name, values in branches.items()}
    return Chunk(operands, 1.0)


def evaluate_values(source, chunk, cut=None):
    """Return the column that fill_from would fill, with NaN or None for a missing entry."""
    expressions = FillExpressions({"values": source, "cut": cut}, {"values": 1})
    return expressions.evaluate_columns("values", chunk)[0]


class ExpressionGenerator:
    """Generates expressions in ROOT's syntax. Random parentheses make them depend on precedence."""

    def __init__(self, rng):
        self.rng = rng

    def expand_template(self, templates, depth, per_object):
        """Fill a random template: N is a number, I an integer, C a condition, J a list."""
        generators = {
            "N": lambda: self.generate_number(depth - 1, per_object),
            "I": lambda: self.generate_integer(depth - 1, per_object),
            "C": lambda: self.generate_condition(depth - 1, per_object),
            "J": lambda: f"Jet_pt * {self.generate_number(depth - 1, True)}",
        }
        tokens = self.rng.choice(templates).split()
        source = "".join(generators[item]() if item in generators else item for item in tokens)
        return f"({source})" if self.rng.random() < 0.5 else source

    def generate_integer(self, depth, per_object=False):
        if depth <= 0:
            leaves = ["charge", "flags", "run", "2", "0x5", "Jet_id[0]", "Length$(Jet_pt)"]
            return self.rng.choice(leaves + ["Jet_id"] * 3 * per_object)
        templates = [
            "I + I",
            "I - I",
            "I * I",
            "I %3",
            "I & I",
            "flags| I",
            "I <<2",
            "I >>1",
            "I",
            "- I",
        ]
        return self.expand_template(templates, depth, per_object)

    def generate_number(self, depth, per_object=False):
        if depth <= 0:
            leaves = ["pt", "eta", "charge", "2.5", "1e1", "Jet_pt[0]", "Jet_pt[1]", "TMath::Pi()"]
            return self.rng.choice(leaves + ["Jet_pt"] * 3 * per_object)
        templates = [
            *("N + N", "N - N", "N * N", "N / N", "- N", "N ^2", "N **2", "I", "( C )* N"),
            "( C ? N : N )",
            f"{self.rng.choice(UNARY_FUNCTIONS)}( N )",
            f"{self.rng.choice(BINARY_FUNCTIONS)}( N , N )",
            f"{self.rng.choice(['Sum$', 'Min$', 'Max$', 'Length$'])}( J )",
            f"{self.rng.choice(['MinIf$', 'MaxIf$'])}( J ,Jet_id>2)",
            f"Alt$(Jet_pt[{self.rng.randrange(3)}]*pt,eta)",
        ]
        return self.expand_template(templates, depth, per_object)

    def generate_condition(self, depth, per_object=False):
        if depth <= 0:
            return self.rng.choice(["passed", "pt>20", "Jet_pt[1]!=10", "eta<0"])
        comparison = self.rng.choice(COMPARISONS)
        templates = [f"N {comparison} N", f"I {comparison} I", "C && C", "C || C", "! C", "! I"]
        return self.expand_template(templates, depth, per_object)
