import hashlib
from functools import partial

import numpy as np
import pytest

import ulr_array as ulr
from tests.library.testing.implementations import autodiff, plain
from tests.support.exact import exact_newton_step, exact_objective
from ulr_array.testing import check_implementation
from ulr_array.testing._catalogue import catalogue

EVERYTHING = ("sample_weight", "intercept", "classes", "previous", "prox", "logistic", "binary")
both_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


@both_dtypes
def test_our_backends_pass(eager, dtype):
    def ours(z, y, ridge, **options):
        return eager.solve(z, y, ridge=ridge, **options)

    # JAX compiles every case anew.
    few = {"supports": ["logistic"], "shapes": [(33, 9, 4)]}
    arguments = few if eager.name.startswith("jax") else {"supports": EVERYTHING, "strict": True}
    assert check_implementation(ours, dtype, **arguments).passed


@both_dtypes
@pytest.mark.parametrize("shapes", [None, [(1024, 16, 3), (1, 1, 2), (2, 40, 3)]])
def test_plain_and_autodiff_implementations_pass(dtype, shapes):
    for f in (plain, partial(plain, inverse=True)):
        assert check_implementation(f, dtype, ["sample_weight"], shapes).passed
    report = check_implementation(
        autodiff, dtype, ["sample_weight", "loss", "previous", "prox"], shapes
    )
    assert {"weighted", "logistic", "ill-conditioned"} <= {r.case.grade for r in report.results}


@both_dtypes
@pytest.mark.parametrize(
    ("bug", "named"),
    [
        ("uncentred", "no centring: "),
        ("raw targets", "no centring of the targets"),
        ("m-1", "m-1 is used for m, as"),
        ("no half", "a missing 1/2 in value"),
        ("whole penalty", "a missing 1/2 in the penalty term"),
        ("ridge doubled", "a missing 1/2 on the penalty"),
        ("no penalty", "the penalty is left out"),
        ("no 1/m", "a missing 1/m in grad"),
        ("ridge unscaled", "the ridge is not scaled by m"),
        ("ridge times m", "the ridge is scaled by m once too often"),
        ("penalised bias", "a penalised bias"),
        ("sign", "a flipped sign in grad"),
        ("mean for bias", "bias leaves out the features' mean"),
        ("column-major", "grad is laid out column by column"),
        ("tail", "rows beyond the last whole tile of 32"),
        ("half precision", "lost digits"),
        ("weights ignored", "sample_weight is ignored"),
        ("weights squared", "rows are scaled by sample_weight"),
        ("weights over m", "sample_weight is divided by m"),
        ("plain means", "the means leave out sample_weight"),
        ("diagonal", "only the diagonal"),
        ("unfrozen", "the gradient passes through"),
    ],
)
def test_each_mistake_is_caught_and_named(dtype, bug, named):
    f, supports = (
        (autodiff, "logistic") if bug in ("diagonal", "unfrozen") else (plain, "sample_weight")
    )
    with pytest.raises(AssertionError, match=f"Likely mistake: {named}") as caught:
        check_implementation(partial(f, bug=bug), dtype, [supports])
    assert caught.value.report.mistakes[0].startswith(named)


@pytest.mark.parametrize("output", ["value", "grad", "weight", "bias"])
def test_one_output_is_enough(output):
    def f(*arguments, bug=None):
        return {output: plain(*arguments, bug=bug)[output]}

    assert f"on {output}." in str(check_implementation(f))
    with pytest.raises(AssertionError, match=r"(?s)case: ordinary-3x1x1.*ridge is not scaled"):
        check_implementation(partial(f, bug="ridge unscaled"))


def test_the_strict_grade_fails_a_plain_solve():
    with pytest.raises(AssertionError, match="only ill-conditioned cases fail"):
        check_implementation(plain, "float32", strict=True)


def test_what_f_is_given():
    def spy(z, y, ridge, **options):
        seen.append((z.shape, z.dtype.name, y.dtype.name, z.flags.c_contiguous, *options))
        answer = plain(z, y, ridge, **options)
        z[:], y[:] = np.nan, np.nan
        return answer

    seen = []
    check_implementation(spy, np.float32, ["sample_weight"], [(10, 3, 2)])
    common = (10, 3), "float32", "float32", True
    assert set(seen) == {common, (*common, "sample_weight")}


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda *a: {}, "its keys are"),
        (lambda *a: 1.0, "must be a mapping"),
        (lambda *a: {"value": np.nan}, "value holds NaN"),
        (lambda *a: 1 / 0, "f raised ZeroDivisionError"),
        (partial(plain, bug="transposed"), "it is transposed"),
    ],
)
def test_answers_that_cannot_be_graded(f, match):
    with pytest.raises(AssertionError, match=match):
        check_implementation(f)


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"supports": ["weights"]}, "supports must be one of"),
        ({"supports": ["loss"]}, "must name 'previous' and 'prox'"),
        ({"shapes": (4, 3, 2)}, "shapes must list"),
        ({"shapes": [(4, 3, 1)], "supports": ["logistic"]}, "none on which to check"),
    ],
)
def test_bad_arguments(arguments, match):
    with pytest.raises(ValueError, match=match):
        check_implementation(ulr.reduced_objective, **arguments)


@both_dtypes
def test_the_oracle_against_100_digits(dtype):
    grades = set()
    for case in catalogue(dtype, EVERYTHING, None, True):
        (z, _, ridge, options), y = case.problem, case.problem.numeric_targets
        if (
            z.size > 2000
            or (case.grade == "tile-edge" and z.size > 600)
            or ("loss" in options and z.size > 100)
        ):
            continue
        options = {name: x for name, x in options.items() if name != "classes"}
        solve = exact_newton_step if "loss" in options else exact_objective
        exact = solve(z, y, ridge or 1e-40, **options)  # a vanishing ridge gives the least norm
        for name, x in zip(case.expected, (exact.value, exact.grad, *exact.head), strict=True):
            assert np.linalg.norm(case.expected[name] - x) <= case.tolerance[name] / 10, case.name
        grades.add(case.grade)
    assert len(grades) == 10


def test_the_inputs_are_the_same_on_every_machine():
    digest = hashlib.sha256()
    for case in catalogue("float64", EVERYTHING, None, True):
        for x in case.problem[:2]:
            digest.update(x.astype("<f8").tobytes())
    assert digest.hexdigest()[:16] == "dfadcaf679165df5"
