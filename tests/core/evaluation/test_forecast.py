"""The forecast's handling of label noise, sampling and prefill bias, observed through `assess`."""

import numpy as np
import pytest

from tests.support.synthetic_scores import assess_logits, make_project


def test_forecast__covers_label_noise_of_single_careless_annotator():
    is_covered = []
    for seed in range(30):
        project = make_project(seed, true_slope=3)
        logits, audit_keys = project.logits, project.audit_keys
        flip_mask = np.random.default_rng([seed, 1]).random(len(logits)) < 0.08
        noisy_labels = {
            key: bool(label != is_flipped)
            for (key, label), is_flipped in zip(project.true_labels.items(), flip_mask, strict=True)
        }
        queried_keys = [*audit_keys, *sorted(logits, key=lambda key: abs(logits[key]))[:500]]
        labels = {key: noisy_labels[key] for key in queried_keys}
        wrong_rows = assess_logits(logits, labels, audit_keys=audit_keys).finish.wrong_rows
        is_covered.append(project.count_errors(labels, noisy_labels) <= wrong_rows.high)
    assert np.mean(is_covered) >= 0.8


def test_forecast__extrapolates_sample_to_large_pool():
    project = make_project(seed=0, photo_count=11_000, label_count=3000)
    sample = [key for key in project.logits if key not in project.labels][:900]

    pool_estimate = assess_logits(project.logits, project.labels).finish.wrong_rows
    finish = assess_logits(project.logits, project.labels, sample=sample).finish

    assert finish.left == 8000
    assert finish.wrong_rows.value == pytest.approx(pool_estimate.value, rel=0.1)
    assert finish.wrong_rows.high - finish.wrong_rows.low > pool_estimate.high - pool_estimate.low


def test_forecast__uses_only_audit_labels_when_every_prefill_is_accepted():
    project = make_project(seed=2, true_slope=0.7)
    logits, audit_keys = project.logits, project.audit_keys
    biased_labels = {
        key: label if key in audit_keys else bool(logits[key] >= 0)
        for key, label in project.labels.items()
    }

    unaudited = assess_logits(logits, biased_labels).finish
    audited = assess_logits(logits, biased_labels, audit_keys=audit_keys).finish

    error_count = project.count_errors(project.labels)
    assert unaudited.wrong_rows.high < error_count <= audited.wrong_rows.high
    assert not audited.can_stop
