"""Numbers as the verdict and the report write them."""

import math


def figure(value: float) -> str:
    """Four significant digits, and no exponent unless the zeros would be too many to count."""
    if value and not 1e-6 <= abs(value) < 1e15:
        return f"{value:.4g}"
    places = max(0, 3 - math.floor(math.log10(abs(value)))) if value else 0
    text = f"{value + 0.0:,.{places}f}"
    return text.rstrip("0").rstrip(".") if places else text


def percent(share: float | None) -> str:
    """Only all is 100%, and only none is 0%. A share of nothing is "none"."""
    if share is None:
        return "none"
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"
