"""The one spelling under which a label is stored and looked up."""

import re
import unicodedata

# A comma before three digits may group thousands, so that is left as it is.
_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]+|,[0-9]{1,2})?(e[+-]?[0-9]{1,2})?")


def normal_label(value: object) -> str:
    """Lower case, with single spaces and no closing full stop. A spreadsheet's 1.0 is the label 1."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).replace("\u200b", "").lower().split())
    text = text.rstrip(". ") or text
    return f"{float(text.replace(',', '.')):.15g}" if _NUMBER.fullmatch(text) else text
