"""Whether a rewrite still says what its draft said. A voice trained on one that does not learns to change answers."""

import re
from collections import Counter
from decimal import Decimal

from tenor.data.figures import Figure, figures_in
from tenor.data.refusals import declines
from tenor.runtime.errors import shortened

# A draft that was cut short may end inside its block.
_BLOCK = re.compile(r"(?s)(```+|~~~+)(?:[\w+#.-]*[ \t]*\n)?(.*?)(?:\1|\Z)")
_INLINE = re.compile(r"`([^`\n]+)`")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
# A voice has more ways to decline than any list of phrases, but nearly all have one of these.
_NEGATION = re.compile(
    r"(?i)n['’]t\b|\b(?:no|not|nope|nay|nah|never|neither|nor|cannot|cannae|unable|sorry|afraid|alas|beyond|outside"
    r"|refuse|decline|pass|off.limits)\b"
)
# A reply with this many words after its disclaimer goes on to help.
_WORDS_OF_AN_ANSWER = 30


def rewrite_fault(draft: str, rewrite: str, request: str = "") -> str | None:
    """Why the rewrite cannot be learnt from, in words that follow "the rewrite". It may repeat the `request`'s figures.

    Shortening is no fault, nor is a list turned into prose, or a number spelt out.
    """
    return _code_fault(draft, rewrite) or _refusal_fault(draft, rewrite) or _figure_fault(draft, rewrite, request)


def words_in(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _code_fault(draft: str, rewrite: str) -> str | None:
    def lines(text: str) -> str:
        return "\n".join(line.rstrip() for line in text.strip().splitlines() if line.strip())

    drafted, rewritten = ([lines(found[2]) for found in _BLOCK.finditer(text)] for text in (draft, rewrite))
    whole_draft, whole_rewrite = lines(draft), lines(rewrite)
    if any(code not in (drafted or whole_draft) for code in rewritten if code):
        return "changes the draft's code" if drafted else "adds code"
    if drafted and not any(code in whole_rewrite for code in drafted):
        return "drops the draft's code"
    added = (code for code in _INLINE.findall(_BLOCK.sub("", rewrite)) if code not in draft)
    if "`" in draft and (code := next(added, None)):
        return f"has the code `{shortened(code, 30)}`, which the draft does not"
    return None


def _refusal_fault(draft: str, rewrite: str) -> str | None:
    old, new = words_in(draft), words_in(rewrite)
    long_words = {word for word in new if len(word) > 3}
    is_mostly_the_drafts = 2 * len(long_words & set(old)) >= len(long_words) > 0
    if not declines(opening := _opening(draft)):
        is_refusal = declines(_opening(rewrite), by_objecting=False) and not _NEGATION.search(opening)
        is_all = len(new) < min(2 * _WORDS_OF_AN_ANSWER, len(old)) or len(new) < _WORDS_OF_AN_ANSWER
        keeps_a_figure = {each.value for each in figures_in(draft)} & {each.value for each in figures_in(rewrite)}
        is_fault = is_refusal and is_all and not is_mostly_the_drafts and not keeps_a_figure
        return "declines what the draft answered" if is_fault else None
    if len(old) - len(words_in(opening)) >= _WORDS_OF_AN_ANSWER and is_mostly_the_drafts:
        return None
    still_declines = declines(rewrite) or _NEGATION.search(_opening(rewrite, 3))
    has_grown = len(new) > 1.5 * len(old) + _WORDS_OF_AN_ANSWER
    return "answers what the draft declined" if has_grown or not still_declines else None


def _opening(text: str, sentences: int = 2) -> str:
    return " ".join(_SENTENCE_END.split(text.strip(), sentences)[:sentences])


def _figure_fault(draft: str, rewrite: str, request: str) -> str | None:
    old, new = figures_in(draft), figures_in(_BLOCK.sub("", rewrite))
    had, has = {each.value for each in old}, {each.value for each in new}
    # A reply often ends on its answer, and then a rewrite that keeps it may restate the question.
    known = had | ({each.value for each in figures_in(request)} if not old or old[-1].value in has else set())
    # "The 18th century" is "the 1700s", and "365.25 days" is "365 and a bit".
    known |= {(each.value - 1) * 100 for each in old if each.after in ("st", "nd", "rd", "th") and "centur" in draft}
    known |= {Decimal(int(value)) for value in had & has}
    lost = [each for each in old if each.value not in has and not _is_idiom(each)]
    lost_before, lost_after = {each.before: each for each in lost}, {each.after: each for each in lost}
    for each in (each for each in new if each.value not in known and not _is_idiom(each)):
        if replaced := (each.before and lost_before.get(each.before)) or lost_after.get(each.after):
            return _replaces(each, replaced)
        # A spelt number that takes no figure's place is as often an idiom, such as "the seven seas".
        if not each.is_spelt:
            return f"has the figure {shortened(each.text, 20)}, which the draft does not"
    # The draft's own figures may be in the wrong places: one over another that is now gone, or two exchanged.
    was, now = _by_place(old), _by_place(new)
    moves = {(each.value, was[place].value): (each, was[place]) for place, each in now.items() if place in was}
    for (value, earlier), pair in moves.items():
        if value != earlier and (earlier not in has or (earlier, value) in moves):
            return _replaces(*pair)
    return None


def _by_place(figures: list[Figure]) -> dict[tuple[str, ...], Figure]:
    """Each figure that is the only one between its two neighbours, or the only one of its unit."""
    placed: list[tuple[tuple[str, ...], Figure]] = [((each.before, each.after), each) for each in figures]
    placed += [((each.after,), each) for each in figures if each.after]
    counts = Counter(place for place, _ in placed)
    return {place: each for place, each in placed if counts[place] == 1 and not _is_idiom(each)}


def _replaces(new: Figure, old: Figure) -> str:
    return f"has {shortened(new.text, 20)} where the draft has {shortened(old.text, 20)}"


def _is_idiom(figure: Figure) -> bool:
    return figure.text == "one" or figure.text.endswith(("first", "second", "third"))
