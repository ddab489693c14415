import pytest
from frozendict import frozendict

from adjudge.core.questions import ChoiceQuestion, NoulQuestion, ScoreQuestion
from adjudge.models.base import estimate_question_tokens, estimate_state_tokens, estimate_text_tokens, estimate_tokens


@pytest.mark.parametrize(
    ("sentence", "characters_per_token"),
    [
        ("I was charged twice for one order. ", 4.9),
        ("С меня дважды списали деньги за заказ. ", 1.8),
        ("تم خصم المبلغ مرتين من حسابي. ", 1.5),
        ("주문 하나에 요금이 두 번 청구되었습니다. ", 1.4),
        ("同一个订单被扣了两次款。", 1.0),
        ("同じ注文で二回請求されました。", 1.0),
    ],
)
def test_token_ratio_depends_on_script(sentence, characters_per_token):
    text = sentence * 50

    assert estimate_text_tokens(text) == pytest.approx(len(text) / characters_per_token, rel=0.1)


def test_mixed_script_estimate_is_additive():
    assert estimate_text_tokens("a" * 49 + "票" * 30 + "7" * 10) == 10 + 30 + 5


def test_state_counts_once_per_request():
    question = NoulQuestion("a" * 49)

    assert estimate_tokens("票" * 100, [question]) == 261 + 100 + 20
    assert estimate_tokens("票" * 100, [question] * 3) == 261 + 100 + 60


def test_question_tokens_include_options_and_levels():
    assert estimate_question_tokens(ChoiceQuestion("票", frozendict({"甲": "票票", "乙": None}))) == 10 + 16 + 6
    assert estimate_question_tokens(ScoreQuestion("票", ("低", "中", "高"))) == 10 + 24 + 5


def test_structured_state_is_not_ascii_escaped():
    assert estimate_state_tokens(frozendict(body=("票" * 900,))) == 903
