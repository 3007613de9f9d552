"""HTML in which every string is text, unless it was made here."""

import html
import re
import unicodedata

_LONGEST_TEXT = 400
_UNUSUAL = re.compile(r"[^\x20-\x7e]")
_HIDDEN = ("Cc", "Cf", "Cs", "Zl", "Zp")


class Markup(str):
    __slots__ = ()


def element(tag: str, *children: str, **attributes: object) -> Markup:
    """`class_` gives `class`, and `aria_label` gives `aria-label`."""
    pairs = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
    )
    inside = "".join(child if isinstance(child, Markup) else _text(child) for child in children)
    return Markup(f"<{tag}{pairs}>{inside}</{tag}>")


def _text(text: str) -> str:
    """Characters that would hide or reorder others are shown as escapes."""

    def shown(match: re.Match[str]) -> str:
        return ascii(match[0])[1:-1] if unicodedata.category(match[0]) in _HIDDEN else match[0]

    if len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT] + "…"
    return html.escape(_UNUSUAL.sub(shown, text))
