"""A spreadsheet's number or date as its number format shows it, in English."""

import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

_TOKEN = re.compile(
    r'(?i)"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|y+|m+|d+|h+|s+(?:\.0+)?'
    r"|(?:[#0]+\\? )?[?#]+/[?#\d]+|[#0?.,]*[#0?][.,]*(?:e[+-]0+)?|."
)
_CONDITION = re.compile(r"\[([<>=]+)(-?\d+(?:\.\d+)?)\]")
# The built-in short dates follow the reader's own country, so they have no one spelling.
_BY_COUNTRY = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
_DATE_PARTS = {"yy": "%y", "yyy": "%Y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}


def shown(value: float, number_format: str, is_1904: bool = False) -> str:
    sections = _sections(number_format)
    tokens, signed = sections[0], True
    if _CONDITION.search(number_format):
        tokens = next((each for each in sections if _applies(each, value)), ("general",))
    elif value < 0 and len(sections) > 1 and "@" not in sections[1]:
        tokens, signed = sections[1], False
    elif value == 0 and len(sections) > 2:
        tokens = sections[2]
    if any(re.match(r"(?i)[ymdhs]|\[(h+|m+|s+)\]", token) for token in tokens):
        try:
            return _date(value, tokens, is_1904)
        except OverflowError:
            return "#NUM!"
    return "-" * (signed and value < 0) + _number(abs(value), tokens).strip()


@lru_cache(maxsize=1024)
def _sections(number_format: str) -> list[tuple[str, ...]]:
    """The tokens for positive numbers, and then any for negative ones and for zero."""
    sections: list[tuple[str, ...]] = [()]
    for token in _TOKEN.findall(_BY_COUNTRY.get(number_format, number_format or "general")[:255]):
        sections[-1:] = [sections[-1], ()] if token == ";" else [(*sections[-1], token)]
    return sections


def _applies(tokens: tuple[str, ...], value: float) -> bool:
    conditions = [(found[1], float(found[2])) for token in tokens if (found := _CONDITION.fullmatch(token))]
    return all(("<" if value < bound else ">" if value > bound else "=") in signs for signs, bound in conditions)


def _literal(token: str) -> str:
    if token[0] == "[":
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _number(value: float, tokens: tuple[str, ...]) -> str:
    places = [index for index, token in enumerate(tokens) if re.match(r"[.,]*[#0?]", token)]
    pieces = [f"{value:.15g}" if token.lower() in ("general", "@") else _literal(token) for token in tokens]
    digits = _digits(value * 100 ** tokens.count("%"), "".join(tokens[index] for index in places)) if places else ""
    # A telephone number's digits are dealt out from the right, between its dashes.
    for index in reversed(places):
        cut = max(0, len(digits) - len(tokens[index])) if index != places[0] else 0
        digits, pieces[index] = digits[:cut], digits[cut:]
    return "".join(pieces)


def _digits(value: float, pattern: str) -> str:
    if "/" in pattern:
        whole, rest = divmod(value, 1) if " " in pattern else (0, value)
        below = pattern.partition("/")[2]
        size = int(below) if below.isdigit() else Fraction(rest).limit_denominator(10 ** len(below) - 1).denominator
        above = round(rest * size)
        return " ".join([f"{whole:.0f}"] * bool(whole or not above) + [f"{above}/{size}"] * bool(above))
    pattern, _, exponent = pattern.lower().partition("e")
    value /= 1000 ** (len(pattern) - len(pattern := pattern.rstrip(",")))
    before, point, after = pattern.partition(".")
    if exponent:
        return f"{value:.{len(after)}E}"
    # Spreadsheets keep 15 digits and round halves up, where Python rounds them to even.
    rounded = Decimal(f"{value:.15g}").quantize(Decimal(10) ** -len(after), ROUND_HALF_UP, Context(prec=999))
    units, _, decimals = format(rounded, ",f" if "," in before else "f").partition(".")
    return units.lstrip("0").zfill(before.count("0")) + point + decimals.rstrip("0").ljust(after.count("0"), "0")


def _date(days: float, tokens: tuple[str, ...], is_1904: bool) -> str:
    span = timedelta(milliseconds=round(days * 86_400_000))
    # Excel counts a 29 February 1900.
    moment = (datetime(1904, 1, 1) if is_1904 else datetime(1899, 12, 31 if days < 60 else 30)) + span
    codes = [token.lower() for token in tokens]
    units = [(index, code.strip("[")[0]) for index, code in enumerate(codes) if re.match(r"[ymdhs]|\[[hms]+\]", code)]
    hour = (moment.hour - 1) % 12 + 1 if "am/pm" in codes else moment.hour
    pieces = [f"{moment:%p}" if token.lower() == "am/pm" else _literal(token) for token in tokens]
    for position, (index, unit) in enumerate(units):
        code, _, decimals = codes[index].partition(".")
        # An m is minutes after hours or before seconds, and otherwise the month.
        is_minute = (position and units[position - 1][1] == "h") or "s" in dict(units[position:][:2]).values()
        number = {"m": moment.minute if is_minute else moment.month, "d": moment.day, "h": hour, "s": moment.second}
        if code[0] == "[":
            number[unit] = int(span.total_seconds() // {"h": 3600, "m": 60, "s": 1}[unit])
        text = str(number.get(unit, moment.year)).zfill(min(2, len(code.strip("[]"))))
        pieces[index] = moment.strftime(_DATE_PARTS[code]) if code in _DATE_PARTS else text
        pieces[index] += f".{moment:%f}"[: len(decimals) + 1] if decimals else ""
    return "".join(pieces)
