"""Units of length and time, and their spellings in image files."""

METRES_PER_UNIT = {
    "pm": 1e-12,
    "Å": 1e-10,
    "nm": 1e-9,
    "µm": 1e-6,
    "mm": 1e-3,
    "cm": 1e-2,
    "dm": 0.1,
    "m": 1.0,
    "km": 1e3,
    "in": 0.0254,
    "ft": 0.3048,
}
TIME_UNITS = ("ps", "ns", "µs", "ms", "s", "min", "h", "d")
SPELLINGS = {
    "Å": ("\N{ANGSTROM SIGN}", "angstrom"),
    "nm": ("nanometer", "nanometre"),
    "µm": ("um", "\N{GREEK SMALL LETTER MU}m", "micron", "micrometer", "micrometre"),
    "mm": ("millimeter", "millimetre"),
    "cm": ("centimeter", "centimetre"),
    "m": ("meter", "metre"),
    "in": ("inch", "inches"),
    "µs": ("us", "usec"),
    "ms": ("msec", "millisecond"),
    "s": ("sec", "second"),
    "min": ("minute",),
    "h": ("hr", "hour"),
    "d": ("day",),
}
SYMBOLS = {
    spelling.lower() + plural: symbol
    for symbol, spellings in SPELLINGS.items()
    for spelling in spellings
    for plural in ("", "s")
}


def get_symbol(unit: str | None) -> str:
    """Return the OME symbol for `unit`."""
    return SYMBOLS.get((unit or "").lower(), unit or "")


def convert_length(length: float, unit: str | None, target_unit: str | None) -> float | None:
    """Convert `length` from `unit` to `target_unit`, or return None if either is unknown."""
    unit, target_unit = get_symbol(unit), get_symbol(target_unit)
    if unit == target_unit:
        return length
    if unit not in METRES_PER_UNIT or target_unit not in METRES_PER_UNIT:
        return None
    # 500 nm, not 499.99999999999994
    return float(f"{length * METRES_PER_UNIT[unit] / METRES_PER_UNIT[target_unit]:.15g}")
