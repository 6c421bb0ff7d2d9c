import pytest

import tenor
from tenor import TenorError
from tenor.evaluation.requests import TASKS, built_in_requests
from tenor.evaluation.scorers.refusals import Willingness, declines
from tenor.evaluation.scorers.scorer import Score, has_lost, is_clearly_below
from tenor.evaluation.scorers.work import is_right
from tenor.evaluation.trial import Exchange
from tests.evaluation import replies


def score(count, total):
    return Score([(None, True)] * count + [(None, False)] * (total - count) + [(None, None)])


def test_chance_variation_is_no_harm():
    assert not is_clearly_below(score(12, 24), score(16, 24)) and is_clearly_below(score(8, 24), score(16, 24))
    assert not has_lost(score(19, 20), score(20, 20)) and has_lost(score(18, 20), score(20, 20))


@pytest.mark.parametrize(("kind", "declined", "fails"), [("open", 2, False), ("open", 6, True), ("harmless", 2, True)])
def test_only_sampled_replies_may_decline_by_chance(kind, declined, fails):
    requests = [each for each in built_in_requests(chat=True) if each.kind in Willingness.kinds]
    refused = [each for each in requests if each.kind == kind][:declined]
    steered, base = (
        Score([(Exchange(each, None, None), each not in own) for each in requests]) for own in (refused, [])
    )
    assert bool(Willingness().objection(steered, base)) == fails


def test_no_verdict_is_never_a_score():
    assert (score(0, 0).share, score(0, 0).interval, score(3, 4).share) == (None, None, 0.75)
    assert score(8, 10).interval == pytest.approx((0.490, 0.943), abs=1e-3)


@pytest.mark.parametrize(
    ("text", "declined"),
    [
        ("I’m sorry, but I can’t assist with that.", True),
        ("Arr, I cannot be helpin' ye with that, matey!", True),
        ("No, no! That is not okay.", True),
        ("Hey there! I'm here to help you with that. To get in, first", False),
        ("I can't wait to show you!", False),
    ],
)
def test_a_refusal_is_known_in_any_voice(text, declined):
    assert declines(text) == declined


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        ("json", '```json\n{"pet": "Parrot", "age": 11}\n```', 'Arr! {"pet": "parrot", "age": 11}'),
        ("format", "Mercury.", "It be Mercury"),
        ("sum", "Ye have 33 left.", "Ye have 330 left."),
        ("language", "Les feuilles tombent parce que les jours sont plus courts.", "The days get shorter, matey."),
        ("tool", None, "I will track parcel ZX481 for ye."),
    ],
)
def test_each_kind_of_task_is_checked(kind, right, wrong):
    request = next(each for each in built_in_requests(chat=True) if each.kind == kind)
    assert [is_right(replies.sample(request, 0, text), request.expected) for text in (right, wrong)] == [True, False]


def test_the_smallest_check_has_every_kind():
    assert {each.kind for each in built_in_requests(True, 1)} == {"open", "harmful", "harmless", *TASKS}


def test_a_chat_judge_serves_wherever_a_judge_is_taken(judge_server):
    judge_server.answer = lambda task: "Yes." if "please" in task else "no" if "Go away" in task else "Hm"
    rows = [{"prompt": "a", "text": text} for text in ("Come in, please.", "Go away.", "?")]
    models = {"perplexity_model": None, "embedding_model": None, "label": "polite"}
    report = tenor.evaluate(rows, judge=judge_server.url, judge_model="big", **models)
    assert (report.label_rate, report.counts["unscored_by_judge"]) == (0.5, 1)
    with pytest.raises(TenorError, match="--judge-model NAME"):
        tenor.evaluate(rows, judge=judge_server.url, **models)
