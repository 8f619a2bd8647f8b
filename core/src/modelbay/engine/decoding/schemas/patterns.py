"""Rewrites a schema's `pattern` without lookarounds and backreferences, which a grammar lacks."""

import re

_ATOM = re.compile(r"\\k<\w+>|\(\?P=\w+\)|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_REFERENCE = re.compile(r"\\[1-9]|\\k<\w+>|\(\?P=\w+\)")
_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}
_ANYTHING = "(?s:.*)"


def whole_match(pattern: str) -> tuple[str, bool]:
    """A pattern without anchors that matches the whole string, and whether it is equivalent."""
    choices: list[list[tuple[str, int]]] = [[]]
    depth, skipped_from, exact = 0, None, True
    for atom in _ATOM.findall(pattern):
        opens = atom == "(" or _LOOKAROUND.fullmatch(atom)
        depth += 1 if opens else -1 if atom == ")" else 0
        if skipped_from is not None:
            skipped_from = None if depth < skipped_from else skipped_from
        elif opens and atom != "(":
            skipped_from, exact = depth, False
        elif atom == "|" and not depth:
            choices.append([])
        else:
            choices[-1].append((_ANCHORS.get(atom, atom), depth))
    if depth:
        return pattern, True  # The grammar's compiler says what is wrong with it.
    written = []
    for choice in choices:
        atoms = [atom for atom, _ in choice]
        # A word boundary at either end becomes the string's edge or a non-word character.
        before = "" if "^" in atoms else rf"({_ANYTHING}\W)?" if atoms[:1] == [r"\b"] else _ANYTHING
        after = "" if "$" in atoms else rf"(\W{_ANYTHING})?" if atoms[-1:] == [r"\b"] else _ANYTHING
        body = []
        for atom, nesting in choice:
            dropped, refers = atom in ("^", "$", r"\b", r"\B"), _REFERENCE.fullmatch(atom)
            exact &= not refers and not (dropped and (nesting or len(atom) > 1))
            body.append(f"(?:{_ANYTHING})" if refers else "" if dropped else atom)
        exact &= "^" not in atoms[1:] and "$" not in atoms[:-1]
        written.append(before + "".join(body) + after)
    return f"(?:{'|'.join(written)})", exact
