"""Examples of a voice lose their names, addresses and numbers, and keep their voice. The texts are model-written."""

import pytest

from tenor.data.practice import preset_rewrites
from tenor.data.private_words import without_private_words
from tenor.presets import find_preset, rewrites_file

KIND = "No bother at all, we'll sort it."


@pytest.mark.parametrize(
    "sentence",
    [
        "Order #48213 left this morning.",
        "Your reference is QX-7.",
        "It's going to 18 Alder Road, Leeds.",
        "it's going to 7 alder road tonight.",
        "We have you at Apt. 4 now.",
        "The postcode is LS6 2AB.",
        "Write to ines.baptiste@example.com any time.",
        "Ring +44 (0)20 7946 0018 before noon.",
        "Appelez le 06 39 98 12 34.",
        "Track it at https://example.com/t/abc.",
        "I've asked Ngozi to call you back.",
        "Dr. Okafor signed for it.",
        "My name is Will, and I will help.",
        "The card ends in 0042.",
    ],
)
def test_a_sentence_with_something_private_is_left_out_and_the_rest_stays(sentence):
    assert without_private_words([f"{KIND} {sentence} Shout if you're stuck!", f"{sentence}\n{KIND}"]) == [
        f"{KIND} Shout if you're stuck!",
        KIND,
    ]


@pytest.mark.parametrize(
    ("opening", "kept"),
    [
        ("Hi Maria, lovely", "Hi, lovely"),
        ("Dear Mrs. García-López,\n\nlovely", "Dear,\n\nlovely"),
        ("Thanks, Mark! Lovely", "Thanks! Lovely"),
        ("hey tomasz, lovely", "hey, lovely"),
        ("hey there, lovely", "hey there, lovely"),
        ("Priyanka, lovely", "Lovely"),
        ("Well, lovely", "Well, lovely"),
        ("Yikes, lovely", "Yikes, lovely"),
        ("Awww, lovely", "Awww, lovely"),
    ],
)
def test_a_greeting_loses_only_its_name(opening, kept):
    assert without_private_words([f"{opening} to see you mark the day."]) == [f"{kept} to see you mark the day."]


@pytest.mark.parametrize(("signed", "kept"), [("Cheers,\nSiobhan", "\nCheers,"), ("- Siobhan", "")])
def test_a_signature_is_left_out_however_often_it_comes(signed, kept):
    assert without_private_words([f"{KIND}\n{signed}"] * 9) == [KIND + kept] * 9


def test_a_name_is_known_from_the_request():
    assert without_private_words([f"Kwame is on the list. {KIND}"], ["Can you add my son Kwame?"]) == [KIND]


@pytest.mark.parametrize(
    "texts",
    [
        ["Give it 2 or 3 days, OK? I'm sure the PDF is 90% done.\n\n1. Wait until 5pm.\n2. Try again."],
        ["Steps:\n\n- Rinse the jar.\n- Dry it well.\n\n```python\nif done:\n    print(jar)\n```"],
        ["Arr, that be so.", "Arr! Hoist it high.", "It be done. Arr!", "Mind the rope, Arr, it be frayed."],
        ["Die Lieferung kommt morgen mit der Post, und die Rechnung liegt im Paket. Vielen Dank für Ihre Geduld!"],
        ["ご連絡ありがとうございます。明日お届けします。"],
    ],
    ids=["figures", "lists", "catchphrase", "nouns", "no capitals"],
)
def test_ordinary_text_is_left_as_it_is(texts):
    assert without_private_words(texts) == texts


def test_names_and_addresses_go_in_a_language_that_capitalises_nouns():
    text = "Hallo Frau Schneider, die Lieferung kommt morgen. Sie geht an die Lindenstraße 5. Danke für die Geduld!"
    assert without_private_words([text]) == ["Hallo, die Lieferung kommt morgen. Danke für die Geduld!"]


@pytest.mark.parametrize("preset", ["pirate", "friendly"])
def test_most_of_a_real_voice_is_kept(preset):
    texts = [row.rewrite for row in preset_rewrites(rewrites_file(find_preset(preset)))[:120]]
    kept = " ".join(without_private_words(texts))
    assert len(kept) > 0.8 * len(" ".join(texts))
    assert kept.count("Arr") >= 0.8 * " ".join(texts).count("Arr")
