import torch


def test_compute_scores__parallel_path_matches_sequential_path(synthetic_dataset, trained_model):
    refit, keys = trained_model.model.refit, list(synthetic_dataset.labels)
    sequential_logits = refit.compute_scores(synthetic_dataset.store, keys).logit
    parallel_logits = refit.compute_scores(synthetic_dataset.store, keys * 3).logit
    assert torch.allclose(sequential_logits.repeat(3), parallel_logits, atol=0.05)
