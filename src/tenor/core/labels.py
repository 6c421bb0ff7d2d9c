"""The one spelling under which a label is stored and looked up."""

import re
import unicodedata

_WHOLE_DECIMAL = re.compile(r"([+-]?\d+)[.,]0{1,2}")


def normal_label(value: object) -> str:
    """Lower case with single spaces. A spreadsheet's 1.0 is the label 1."""
    text = " ".join(unicodedata.normalize("NFC", str(value)).replace("\u200b", "").lower().split())
    whole = _WHOLE_DECIMAL.fullmatch(text)
    return whole[1] if whole else text
