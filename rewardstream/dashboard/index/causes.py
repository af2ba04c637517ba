"""Telling the cause of a failure from its details, so that failures can be counted by cause."""

import re

_LONGEST_LINE = 300
_DETAIL = re.compile(
    r"""(?<!\w)(?:b?'(?:\\.|[^'\\])*(?:'|$)|b?"(?:\\.|[^"\\])*(?:"|$)|`[^`]*`)"""  # A quoted value, perhaps cut off.
    r"|(?<![\w.])(?:/[\w.@+-]+){2,}"  # A path.
    r"|(?<![\w.])-?(?=[\w-]*\d)(?:0x)?[0-9a-f]+(?:[.:-][0-9a-f]+)*(?!\w)"  # A number, an address or a UUID.
)
_LIST_OF_DETAILS = re.compile(r"…(?:[,:] ?…)+")
# An agent's name, an HTTP status and the place in the user's code say what has failed, so they are no details.
_KEPT = re.compile(r"(\bagent '[^']*'|\b(?:HTTP|status|answered) [1-5]\d\d\b|\([^()/]+\.py, line \d+\)$)")


def cause_of(error: str) -> str:
    """Return the error's first and last line, with an ellipsis in place of each quoted value, number and path.

    >>> cause_of("correct: KeyError: 'row 17'")
    'correct: KeyError: …'
    """
    first, *others = error.strip().splitlines() or [""]
    lines = []
    for line in (first, *others[-1:]):
        pieces = _KEPT.split(line.strip()[:_LONGEST_LINE])
        masked = "".join(piece if place % 2 else _DETAIL.sub("…", piece) for place, piece in enumerate(pieces))
        lines.append(_LIST_OF_DETAILS.sub("…", masked))
    return " ".join(lines)
