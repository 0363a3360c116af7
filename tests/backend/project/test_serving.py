from dataclasses import replace

from ls_backend.project.serving import RoundEstimates
from wsmial_core.evaluation.assessment import assess
from wsmial_core.model_files import load_model


def test_restore_round__restores_only_the_estimates_that_are_still_valid(trained_model):
    result, evidence = trained_model.round, trained_model.evidence
    stored_json = RoundEstimates.from_round(result, evidence).model_dump_json()
    estimates = RoundEstimates.model_validate_json(stored_json)
    model = load_model(trained_model.directory)

    expected = assess(result, evidence, audit_keys=evidence.photos)
    restored_round = estimates.restore_round(model, evidence)
    assert expected.finish.wrong_rows
    assert assess(restored_round, evidence, audit_keys=evidence.photos) == expected

    newer_evidence = replace(evidence, labels={**evidence.labels, evidence.unlabeled[0]: True})
    restored_round = estimates.restore_round(model, newer_evidence)
    assert restored_round.out_of_fold == result.out_of_fold
    assert assess(restored_round, newer_evidence).finish.wrong_rows is None
    assert estimates.restore_round(replace(model, trusted=False), evidence).out_of_fold == {}
