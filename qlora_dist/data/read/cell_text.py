"""A spreadsheet cell's value as its number format shows it, with English separators and names."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal, localcontext

from openpyxl.utils.escape import unescape

# Excel shows these two by the reader's own locale, which the file does not tell.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_DIGITS = r"[#0,]*[#0](?:\.[0#]+)?"
_TOKEN = re.compile(rf'"[^"]*"|\[[^\]]*\]|[\\_*].|general|am/pm|{_DIGITS}|y+|m+|d+|h+|s+|.', re.I)


def cell_text(value: object, number_format: str) -> str | None:
    """Returns what the cell shows, or None for a format that is not understood, such as a fraction."""
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    sections: list[list[str]] = [[]]  # for positive numbers, negative ones and zero
    # openpyxl's copy of the accounting format lacks its semicolons.
    for token in _TOKEN.findall(_LOCAL_DATES.get(number_format, number_format).replace(")_(", ");_(")):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if isinstance(value, int | float):
        index = 1 if value < 0 else 2 if value == 0 else 0
        index = index if index < len(sections) and "@" not in sections[index] else 0
        sign = "-" if value < 0 and not index else ""
        pieces = [sign, *_number(abs(value), sections[index])]
    else:
        pieces = _moment(value, sections[0])
    return None if None in pieces else "".join(filter(None, pieces)).strip()


def _literal(token: str) -> str | None:
    if token.startswith('"'):
        return token.strip('"')
    if token.startswith("[$"):  # a currency's sign, then a locale
        return token[2:-1].partition("-")[0]
    if token.startswith("["):  # a colour; else a condition
        return "" if token[1:2].isalpha() else None
    if len(token) == 2 and token[0] in "\\_*":  # an escaped character, or padding
        return token[1] if token[0] == "\\" else ""
    return None if token.isascii() and token.isalnum() else token.replace("?", "")


def _number(value: float, tokens: list[str]) -> list[str | None]:
    # Excel keeps 15 digits, so 0.1 + 0.2 shows as 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}").scaleb(2 * tokens.count("%"))
    slots = [it for it in tokens if re.fullmatch(f"general|@|{_DIGITS}", it, re.I)]
    if len(slots) > 1 or {"/", ",", "."}.intersection(tokens):
        return [None]
    return [_digits(number, token) if token in slots else _literal(token) for token in tokens]


def _digits(number: Decimal, pattern: str) -> str:
    if pattern.lower() in ("general", "@"):
        return f"{number:f}"
    whole, _, decimals = pattern.partition(".")
    with localcontext(rounding=ROUND_HALF_UP):
        left, _, right = f"{number:{',' if ',' in whole else ''}.{len(decimals)}f}".partition(".")
    right = right.rstrip("0").ljust(decimals.count("0"), "0")
    return left.lstrip("0").zfill(whole.count("0")) + (f".{right}" if decimals else "")


def _moment(value: object, tokens: list[str]) -> list[str | None]:
    """Of a date, a time of day or a duration."""
    start = datetime.datetime(1899, 12, 30)
    if isinstance(value, datetime.timedelta) and value.days >= 0:
        moment = start + value
    elif isinstance(value, datetime.date | datetime.time):
        moment = datetime.datetime.fromisoformat(
            f"{start.date()} {value}" if isinstance(value, datetime.time) else str(value)
        )
    else:
        return [None]
    codes = [token.lower() for token in tokens]
    hour = (moment.hour - 1) % 12 + 1 if "am/pm" in codes else moment.hour
    elapsed_hours = (moment - start) // datetime.timedelta(hours=1)
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second, "[h]": elapsed_hours}
    names = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    pieces: list[str | None] = []
    for index, code in enumerate(codes):
        before, after = "".join(codes[:index]), "".join(codes[index + 1 :])
        if code in ("m", "mm") and (re.search(r"h\W*$", before) or re.match(r"\W*s", after)):
            pieces.append(f"{moment.minute:0{len(code)}}")
        elif code in names:
            pieces.append(moment.strftime(names[code]))
        elif code in numbers or code in ("dd", "mm", "hh", "ss"):
            pieces.append(str(numbers[code]) if code in numbers else f"{numbers[code[0]]:02}")
        else:
            pieces.append(None if re.fullmatch(r"\[(hh|m+|s+)\]", code) else _literal(tokens[index]))
    return pieces if any(code in names or code[0] in "dmhs" for code in codes) else [str(value)]
