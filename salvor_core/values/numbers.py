"""How numbers are spelled in JSON. Recorded hashes depend on it, so it must never change.

JSON libraries disagree about exponents, and some have changed their minds in a patch release.
These rules are therefore ours:

- An integer is written in full, however long it is.
- A float has the fewest digits that read back as the same float, as in Python's `repr`.
- Zero, and a float from 1e-5 up to but not including 1e16, has a point and no exponent: `1.0`,
  `-0.0`, `0.00001`.
- Any other float has an exponent, with a sign and no leading zero: `1e+16`, `1.5e-7`.
- NaN and the infinities are `null`.
"""

from math import isfinite


def spell_float(number: float) -> str:
    if not isfinite(number):
        return "null"
    digits, _, exponent = repr(number).partition("e")
    if not exponent:
        return digits
    if exponent == "-05":  # `repr` turns to exponents one power of ten sooner than we do.
        return ("-" if number < 0 else "") + "0.0000" + digits.lstrip("-").replace(".", "")
    return f"{digits}e{int(exponent):+}"


def spell_int(number: int) -> str:
    """`str`, without the interpreter's cap on the number of digits or its quadratic cost."""
    import decimal

    def convert(part: int) -> decimal.Decimal:
        half = part.bit_length() // 2
        if half < 2048:
            return decimal.Decimal(part)
        return convert(part >> half) * decimal.Decimal(2) ** half + convert(part & ~(-1 << half))

    with decimal.localcontext(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX):
        return format(convert(number), "f")


def parse_int(digits: str) -> int:
    """`int`, without the interpreter's cap on the number of digits."""
    if len(digits) <= 600:
        return int(digits)
    if digits[0] == "-":
        return -parse_int(digits[1:])
    low = len(digits) // 2
    return int(parse_int(digits[:-low]) * 10**low + parse_int(digits[-low:]))
