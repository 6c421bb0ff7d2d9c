"""Taking names, addresses and numbers out of examples of a voice, so that no model can learn to recite them.

A name that only addresses the reader is cut out of its sentence. Any other sentence that has a private word is left
out whole, since one with a gap in it would teach broken grammar.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import filterfalse

from tenor.data.practice import practice_drafts
from tenor.data.prose import language_of

# An e-mail address, a handle, a link, three digits or more, digits in a code, or a house's or a flat's number.
_IDENTIFIER = re.compile(
    r"@\w|://|www\.|\d(?:[ ()./-]{0,2}\d){2}|[^\W\d_]-?\d|#\d"
    r"|(?i:\b(?:flat|apt|apartment|suite|unit|box)\.? \d|(?:straße|strasse|str\.|weg|platz|gasse|allee) \d)"
    r"|(?i:\d[a-z]? (?:\w+ ){1,3}(?:street|st|road|rd|avenue|ave|lane|drive)\b)"
)
_WORD = re.compile(r"[^\W\d_]{2,}")
_TITLE = r"(?:Mr|Mrs|Ms|Miss|Dr|Prof|Herrn?|Frau|Mme|Sra?)\b\.?"
_GREETING = r"(?:hi|hello|hey|dear|thanks|thank you|sorry|welcome|hallo|liebe[r]?|danke|bonjour|merci|hola|gracias)"
_INTRODUCTION = r"(?:name is|name's|this is|ich heiße|name ist)"
_PERSON = r"([^\W\d_]{2,}(?:[ '’-][^\W\d_]{2,}){0,2}?)"
# Where even a common word, such as Rose or Mark, is a name if it has a capital.
_NAMED = re.compile(rf"\b(?:{_TITLE}|(?i:{_INTRODUCTION})) ([^\W\d_]{{2,}}(?: [^\W\d_]{{2,}})?)")
_GREETED = re.compile(rf"(?m)\b(?i:{_GREETING}),? {_PERSON}(?=[,.!]|$)")
_OPENS_WITH = re.compile(r"\s*([^\W\d_]{2,}), ")
# These stand where a name would, and are part of a voice.
_INTERJECTION = re.compile(
    r"(?i)a+[hw]+|o+[fh]+|wh?o+ps|oo+ps|hm+|um+|ugh|arr+|wow+|whoa|yikes|yay|yeah|yep|yup|nope|ouch|phew|gosh|hooray|"
    r"ahoy|aye|alas|alright|okay|awesome|brilliant|hello|hey|hi|howdy|bummer|congrats|cheers|absolutely|honestly"
)
# After a word, a comma or a dash, a capital is no sign of a new sentence.
_INSIDE_A_SENTENCE = re.compile(r"(?:[\w,;] +|(?<=\S) ?[-–—/(&] *|,\n+|\n[-–—~] ?(?=\w+\s*\Z))(?=([^\W\d_]{2,}))")
# The full stop of a title, of a list's number or of "Apt. 4" ends no sentence.
_SENTENCE = re.compile(
    rf"(?m)(?:\b{_TITLE}|^ *\d+\.|(?i:\b(?:apt|str|no)|\x00)\.(?= \d)|.)+?(?:[.!?]+(?=\s)|[。！？]|$) *"
)
_CAPITALISE_NOUNS = ("de", "lb")
# A word with a capital belongs to the voice if this many texts start a sentence with it, as they do with "Arr".
_MIN_TEXTS_OF_A_CATCHWORD = 3


def without_private_words(texts: Sequence[str], requests: Sequence[str] = ()) -> list[str]:
    """A text may be left empty. `requests` are what the texts reply to, and only show which words are names."""
    names = _names(texts, requests)
    return [_scrubbed(text, names) for text in texts]


def _names(texts: Sequence[str], requests: Sequence[str]) -> set[str]:
    """As they are written, which is mostly with a capital."""
    words = [_WORD.findall(" ".join(filterfalse(_IDENTIFIER.search, text.split()))) for text in texts]
    in_texts = Counter(word for own in words for word in set(own))
    names, inside, uses = set[str](), Counter[str](), Counter(word for own in words for word in own)

    def is_rare(word: str) -> bool:
        is_common = word.lower() in _common_words() or _INTERJECTION.fullmatch(word)
        return not is_common and in_texts[word] < _MIN_TEXTS_OF_A_CATCHWORD

    for index, text in enumerate([*texts, *requests]):
        names |= {word for found in _NAMED.findall(text) for word in found.split() if word.istitle()}
        for found in map(_WORD.findall, _GREETED.findall(text)):
            if all(word[0].isupper() or is_rare(word) for word in found):
                names.update(found)
        if index < len(texts) and (first := _OPENS_WITH.match(text)) and is_rare(first[1]):
            names.add(first[1])
        if language_of(text) not in _CAPITALISE_NOUNS:
            inside.update(word for word in _INSIDE_A_SENTENCE.findall(text) if word[0].isupper() and not word.isupper())
    for word, count in inside.items():
        is_catchword = in_texts[word] >= _MIN_TEXTS_OF_A_CATCHWORD and uses[word] > 2 * count
        if not is_catchword and word.lower() not in in_texts:
            names.add(word)
    return {name for name in names if not re.fullmatch(_TITLE, name)}


def _scrubbed(text: str, names: set[str]) -> str:
    # "Hi Maria, thanks" becomes "Hi, thanks", and "Maria, thanks" becomes "Thanks".
    marked = _WORD.sub(lambda word: "\0" if word[0] in names else word[0], text)
    person = rf"(?:{_TITLE} )?\0(?:[ '’-]\0)*"
    marked = re.sub(rf"(?m)(\b(?i:{_GREETING})),? {person}(?=[,.!?:]|$)", r"\1", marked)
    marked = re.sub(rf"\A{person}, (.)", lambda found: found[1].upper(), marked)
    kept = _SENTENCE.sub(lambda found: "" if "\0" in found[0] or _IDENTIFIER.search(found[0]) else found[0], marked)
    return text if kept == text else re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m) +$", "", kept)).strip()


@cache
def _common_words() -> set[str]:
    """English ones, from Tenor's drafts."""
    text = "\n".join(f"{row.messages[-1]['content']}\n{row.draft}" for row in practice_drafts())
    return {word for word in _WORD.findall(text) if word.islower()}
