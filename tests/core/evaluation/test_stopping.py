import pytest

from tests.support.synthetic_scores import (
    assess_logits,
    make_photo_keys,
    make_project,
    make_worked_example,
)
from wsmial_core.evaluation.stopping import CountEstimate, evaluate_stopping_rule


def test_evaluate_stopping_rule__stops_when_upper_bound_is_within_target():
    finish = evaluate_stopping_rule(*make_worked_example(), max_wrong=3.5)
    # Mean 20 and variance 19: from 1.5 standard deviations of 4.4 below the mean to 1.8 above.
    assert finish.wrong_rows == CountEstimate(value=20, low=13, high=28)
    assert (finish.target, finish.can_stop) == (35, True)


def test_evaluate_stopping_rule__estimates_labels_needed():
    finish = evaluate_stopping_rule(*make_worked_example(), max_wrong=2)
    # The remaining 280 rows have mean 14 and variance 13.3, so their upper bound is 20.5.
    assert (finish.verdict, finish.answers_needed) == ("keep going", pytest.approx(120, abs=2))


@pytest.mark.parametrize("label_count", [450, 1000])
def test_evaluate_stopping_rule__is_out_of_reach_when_annotators_often_disagree(label_count):
    project = make_project(seed=1, label_count=label_count)
    labels = project.labels

    def evaluate_with_second_votes(pair_count, disagreement_count):
        votes_by_key = {
            key: (labels[key], labels[key] != (index < disagreement_count))
            for index, key in enumerate(make_photo_keys(pair_count))
        }
        return assess_logits(
            project.logits, labels, audit_keys=project.audit_keys, votes_by_key=votes_by_key
        ).finish

    assert evaluate_with_second_votes(pair_count=60, disagreement_count=0).can_stop
    assert evaluate_with_second_votes(pair_count=10, disagreement_count=5).wrong_answers is None
    finish = evaluate_with_second_votes(pair_count=60, disagreement_count=12)
    assert (finish.verdict, finish.answers_needed) == ("out of reach", None)
    # 12 disagreements in 60 imply an error rate of 11.3%. A tied row is wrong half of the time.
    expected = 0.1127 * (label_count - 60) + 12 / 2 + 48 * 0.0159
    assert finish.wrong_answers.value == round(expected)
