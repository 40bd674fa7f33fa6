"""Seeded property tests of the parser. Python's own evaluation is the reference."""

import contextlib
import math
import pickle
import random
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.events.expression_parser import MAX_DEPTH, parse_expression
from tests.events.expression_cases import (
    EVENT_COUNT,
    ExpressionGenerator,
    create_chunk,
    evaluate_values,
    generate_branches,
)

BRANCHES = generate_branches()
CHUNK = create_chunk(BRANCHES)
CASE_COUNT = 300
MAX_PARSE_SECONDS = 3  # of CPU time


def generate_python_expression(rng, depth):
    if depth == 0:
        return rng.choice(["pt", "eta", "charge", "flags", "2", "0.5"])
    templates = [
        *("{} + {}", "{} - {}", "{} * {}", "{} / pt", "{} // 4", "-{}", "{} ** 2", "abs({})"),
        *("{} < {}", "{} == {}", "({} < 2 or not {} > 1 and passed)", "(0 < {} <= {})"),
    ]
    operands = (generate_python_expression(rng, depth - 1) for _ in range(2))
    source = rng.choice(templates).format(*operands)
    return f"({source})" if rng.random() < 0.5 else source


def test_accepted_python_expressions_have_python_values():
    rng = random.Random(0)
    columns = {name: values.tolist() for name, values in BRANCHES.items()}
    events = [{name: columns[name][index] for name in columns} for index in range(EVENT_COUNT)]
    compared_count = 0
    for index in range(CASE_COUNT):
        source = generate_python_expression(rng, 1 + index % 3)
        with contextlib.suppress(hu.InputError):
            actual = np.array(evaluate_values(source, CHUNK), float)
            expected = np.array([eval(source, event) for event in events], float)
            assert_allclose(actual, expected, atol=1e-12, err_msg=source)
            compared_count += 1
    assert compared_count > 0.7 * CASE_COUNT


def test_integer_arithmetic_is_exact_at_64_bits():
    rng = random.Random(1)
    for _ in range(CASE_COUNT):
        a, b = rng.randrange(-(2**63), 2**63), rng.randrange(1, 2 ** rng.randrange(1, 65))
        chunk = create_chunk({"a": np.int64([a]), "b": np.uint64([b])})
        expected_by_source = {
            "a + b": a + b,
            "a - b": a - b,
            "a % b": abs(a) % b * int(math.copysign(1, a)),
            "b // 7": b // 7,
            "a & b": a & b,
            "b >> 5": b >> 5,
            "a < b": a < b,
            "max(a, b)": max(a, b),
        }
        for source, expected in expected_by_source.items():
            actual = evaluate_values(source, chunk).item()
            is_in_range = -(2**63) <= expected < 2**64
            assert actual == (expected if is_in_range else pytest.approx(expected)), (source, a, b)


def test_comments_and_pickling_preserve_syntax_tree():
    generator = ExpressionGenerator(random.Random(2))
    for _ in range(CASE_COUNT):
        source = generator.generate_condition(2)
        with contextlib.suppress(hu.InputError):
            expression = parse_expression(source)
            commented = source.replace("(", " ( /* a ) */ ").replace(")", " # it's (b\n)")
            assert parse_expression(commented).root == expression.root
            assert pickle.loads(pickle.dumps(expression)).root == expression.root


def test_mutated_expressions_raise_only_input_error():
    rng = random.Random(3)
    generator = ExpressionGenerator(rng)
    fragments = [*"()[]?:,.!~-+*/%^&|<>=#'\"$ 0ef\n\0é", "", "", "//", " or ", "sum", "1e999"]
    for _ in range(5 * CASE_COUNT):
        source = generator.generate_number(2, per_object=True)
        index = rng.randrange(len(source))
        source = source[:index] + rng.choice(fragments) + source[index + rng.randrange(2) :]
        with contextlib.suppress(hu.InputError):
            if parse_expression(source).branch_names <= BRANCHES.keys():
                evaluate_values(source, CHUNK)


@pytest.mark.parametrize(
    "source",
    [
        "__import__('os').getcwd()",
        "eval('1')",
        "pt.__class__()",
        "gSystem->GetPid()",
        "TMath::Abs(pt); 1",
        "(pt := 1)",
        "f'{pt}'",
    ],
)
def test_code_is_refused_without_a_file(source):
    with pytest.raises(hu.InputError, match="not a valid expression"):
        parse_expression(source)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("pt + " * 10**6 + "1", id="long"),
        pytest.param("pt + " * 5000 + "1", id="long_sum"),
        pytest.param("!" * 20_000 + "pt", id="deep_negation"),
        pytest.param("abs(" * 5000 + "pt" + ")" * 5000, id="deep_calls"),
        pytest.param("(" * 40_000, id="unclosed_parentheses"),
        pytest.param("(0 < " * 50 + "pt" + " < 1)" * 50, id="nested_ranges"),
        pytest.param("9" * 40_000, id="long_number"),
    ],
)
def test_oversized_expression_is_refused_quickly(source):
    start_time = time.process_time()
    with pytest.raises(hu.InputError) as error:
        parse_expression(source)
    assert time.process_time() - start_time < MAX_PARSE_SECONDS
    assert len(str(error.value)) < 1000


def test_long_run_list_and_deepest_expression_are_evaluated():
    run_list = " || ".join(f"run == {run}" for run in range(1000))
    assert evaluate_values(run_list, CHUNK).all()
    deepest = "pt" + " + 1" * (MAX_DEPTH - 1)
    assert_allclose(evaluate_values(deepest, CHUNK), BRANCHES["pt"] + MAX_DEPTH - 1)
    assert pickle.loads(pickle.dumps(parse_expression(deepest))).source == deepest
