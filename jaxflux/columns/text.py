"""What a piece of text in a table means: a name, a unit, a number, a truth or a date."""

import math
import re
import unicodedata
from collections.abc import Sequence


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands} \u00a0\u202f'’]\d{{3}})+"
    return re.compile(rf"[-+−]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:(?:[eE][-+]?|D[-+])\d+)?")


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_WITHOUT_THOUSANDS = {
    ".": str.maketrans("−D", "-e", ", \u00a0\u202f'’"),
    ",": str.maketrans("−,D", "-.e", ". \u00a0\u202f'’"),
}
_QUANTITY = re.compile(r"\W{0,3}(\d(?:[\d., ]*\d)?)[^\d.]{0,8}")  # Such as "12 kg", "$1,200" or "5%".
MISSING = re.compile(r"na|#?n/a|nan|null|\?|#[a-z/0]+[!?]", re.IGNORECASE)
# What R, NumPy, MATLAB, spreadsheets and databases write for a number that is missing.
NOT_AVAILABLE = "na", "n/a", "#n/a", "nan", "null"
TRUTH = {"false": 0.0, "true": 1.0}
DATE = r"\d{4}-\d\d-\d\d"
_UNIT = re.compile(r"(.*\S)( ?)(?:\[([^\[\]]+)\]|\(([^\s()]{1,12})\))")
_SYMBOLS = "m|g|s|A|K|mol|cd|Hz|N|Pa|J|W|Wh|V|VA|Ah|F|Ω|[Oo]hm|S|T|H|[lL]|bar|rad|Nm|eV|dB|lx|cal"
_WORDS = "[°º]?[CF]|°|deg[CF]?|%|‰|min|h|hr|d|sec|t|rpm|RPM|psi|atm|pp[mb]|in|ft|lbf?|mph|gpm|hp|cP|cSt|RH|1"
_FACTOR = rf"(?:[pnuµμmcdhkMG]?(?:{_SYMBOLS})|{_WORDS})(?:\^?-?\d|[²³])?"
_KNOWN_UNIT = re.compile(rf"{_FACTOR}(?:[ ./*·-]\(?{_FACTOR}\)?){{0,3}}")


def composed(text: object) -> str:
    """With each accent joined to its letter, which macOS stores apart."""
    return unicodedata.normalize("NFC", str(text))


def key(name: str) -> str:
    """What is left of a name without its letter case, spacing and final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def without_unit(name: str) -> tuple[str, str | None]:
    """`flow (m3/h)` and `flow [m3/h]` give `flow` and `m3/h`."""
    match = _UNIT.fullmatch(name := " ".join(name.split()))
    unit = (match[3] or match[4]).strip() if match else ""
    # In `der(x)` and `y[1]` there is none.
    if not match or not unit or unit.isdecimal() or not (match[2] or is_unit(unit)):
        return name, None
    return match[1], unit


def loose_key(name: str) -> str:
    """`key`, and without a comment mark before the name or a unit after it."""
    return key(without_unit(name.lstrip("#% ") or name)[0])


def decimal_marks(cell: str) -> str:
    """The decimal marks under which `cell` is a number: "1.5" gives ".", "1.234" ".," and "abc" ""."""
    return "".join(mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell.strip()))


def as_number(cell: str, decimal: str) -> float:
    if _NUMBER[decimal].fullmatch(cell):
        return float(cell.translate(_WITHOUT_THOUSANDS[decimal]))
    return TRUTH.get(cell.lower(), math.nan)


def _is_quantity(cell: str) -> bool:
    return bool((match := _QUANTITY.fullmatch(cell)) and decimal_marks(match[1]))


def is_unit(cell: str) -> bool:
    """Whether it is a usual symbol, or anything but a number in brackets. Any other word may be a name."""
    bare = cell.strip("[]()")
    return not decimal_marks(bare) and bool(cell[0] in "[(" or _KNOWN_UNIT.fullmatch(bare))


def is_mostly_numbers(distinct: Sequence[str], may_mix: bool = True) -> bool:
    """Whether these are numbers, of which some may be mistyped, missing or carry a unit, and not names.

    If they `may_mix`, as the numbers of tickets do, then a few names among numbers aren't mistakes.
    """
    sampled = distinct[:: 1 + len(distinct) // 10_000]
    names = [cell for cell in sampled if not (decimal_marks(cell) or _is_quantity(cell))]
    if not any(map(decimal_marks, sampled)):
        # Such as "<=50K" and ">50K", or "1st" and "2nd", are classes.
        return not names and not any(re.match(r"[<>≤≥]|\d+(st|nd|rd|th)$", cell) for cell in sampled)
    return not may_mix or sum(not MISSING.fullmatch(cell) for cell in names) < max(3, len(sampled) / 10)
