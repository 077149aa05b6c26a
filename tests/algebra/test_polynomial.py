"""The laws of the polynomials, where they differ from school algebra."""

import pytest

from lnfuse_onnx.algebra import polynomial as poly

LAST = frozenset({-1})
X = poly.atom(poly.Input(LAST))
MEAN = poly.mean(X, LAST)
CENTRED = poly.add(X, poly.scaled(MEAN, -1))
VARIANCE = poly.variance(X, LAST)


def test_atoms_of_different_classes_differ():
    nothing = frozenset()
    assert poly.Input(nothing) != poly.Power(nothing)
    assert poly.Function("Log", nothing) != poly.Function("Erf", nothing)


def test_a_function_varies_as_its_argument_does():
    assert poly.mean(poly.function("Tanh", MEAN), LAST) == poly.function("Tanh", MEAN)
    assert poly.mean(poly.function("Tanh", X), LAST) != poly.function("Tanh", X)


@pytest.mark.parametrize("exponent", [2, 8, -2])
def test_an_even_root_gives_a_magnitude(exponent):
    def there_and_back(base):
        return poly.power(poly.power(base, exponent), 1 / exponent)

    assert not poly.equal(there_and_back(CENTRED), CENTRED)
    assert poly.is_non_negative(there_and_back(CENTRED))


def test_only_what_is_proved_is_non_negative():
    assert poly.is_non_negative(poly.power(CENTRED, 2))
    assert poly.is_non_negative(poly.add(poly.scaled(VARIANCE, 3), poly.number(1e-5)))
    assert not poly.is_non_negative(poly.add(VARIANCE, poly.number(-1e-5)))
    assert not poly.is_non_negative(poly.add(VARIANCE, poly.scaled(poly.power(MEAN, 2), -1)))
    assert not poly.is_non_negative(
        poly.add(poly.power(CENTRED, 2), poly.multiply(X, poly.scaled(MEAN, -1)))
    )
    assert not poly.is_non_negative(poly.power(CENTRED, 5))
    assert not poly.is_non_negative(poly.function("Log", VARIANCE))
