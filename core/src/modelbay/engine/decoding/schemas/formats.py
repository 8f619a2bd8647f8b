"""Regexes for the `format` values of JSON Schema and Pydantic. Other formats are not enforced.

Each is strict enough for the usual parsers of its format. Runs of digits are bounded, so that a
model cannot extend one for ever.
"""

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_FOURTH}|{_FOURTH}00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_CLOCK})"


def _units(first: str, second: str, third: str) -> str:
    """A duration's units, of which RFC 3339 allows no gap between two that are present."""
    one, two, three = (f"[0-9]{{1,6}}{unit}" for unit in (first, second, third))
    return f"({one}({two}({three})?)?|{two}({three})?|{three})"


def _ipv6() -> str:
    def groups(least: int, most: int) -> str:
        return f"{_GROUP}(:{_GROUP}){{{least - 1},{most - 1}}}"

    forms = [groups(8, 8)]
    for before in range(8):
        after = f"({groups(1, 7 - before)})?" if before < 7 else ""
        forms.append(f"{groups(before, before) if before else ''}::{after}")
    return f"({'|'.join(forms)})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4, _IPV6 = rf"{_BYTE}(\.{_BYTE}){{3}}", _ipv6()
_IPV4_RANGE = f"{_IPV4}/(3[0-2]|[12]?[0-9])"
_IPV6_RANGE = f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAILBOX = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]{1,64}"
_IN_URI = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_HOST = rf"([a-zA-Z0-9._~:-]+@)?({_LABEL}(\.{_LABEL})*|\[{_IPV6}\])(:[0-9]{{1,5}})?"
_URI_PATH = f"(//{_HOST}([/?]{_IN_URI})?|(///|/?[a-zA-Z0-9+]){_IN_URI})"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_units(*'YMD')}(T{_units(*'HMS')})?|T{_units(*'HMS')}|[0-9]{{1,6}}W)",
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@({_LABEL}\.)+[a-zA-Z]{{2,24}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]{{0,31}}:{_URI_PATH}(#{_IN_URI})?",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{f"ipv4{kind}": _IPV4_RANGE for kind in ("interface", "network")},
    **{f"ipv6{kind}": _IPV6_RANGE for kind in ("interface", "network")},
    **{f"ipvany{kind}": f"{_IPV4_RANGE}|{_IPV6_RANGE}" for kind in ("interface", "network")},
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}
