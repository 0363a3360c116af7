"""Lower bounds on real photos, well below the measured values, that catch a broken pipeline."""

import numpy as np
import pytest

from benchmarks.box_metrics import compute_rim_fraction
from wsmial_core.evaluation.learning_curve import evaluate_model
from wsmial_core.library import add_files
from wsmial_core.photos.folder import list_photos
from wsmial_core.round import Evidence, run_round
from wsmial_core.settings import PRESETS


@pytest.mark.slow
def test_run_round__150_labels_classify_and_locate_marks_in_crops_and_frames(
    real_photo_directory, real_dataset
):
    store, keys_by_name = real_dataset.store, dict(real_dataset.keys)
    train_names, test_names = np.split(
        np.random.default_rng(0).permutation(list(keys_by_name)), [150]
    )
    train_labels, test_labels = (
        {keys_by_name[name]: real_dataset.labels_by_name[name] for name in names}
        for names in (train_names, test_names)
    )
    model = run_round(store, Evidence(list(train_labels), train_labels), PRESETS["default"]).model
    metrics = evaluate_model(store, model, test_labels)
    assert metrics["accuracy"] >= 0.8
    assert metrics["auc"] >= 0.88

    frame_files = dict(list(list_photos(real_photo_directory / "frames/images").items())[:40])
    keys_by_name |= add_files(store, frame_files)
    for paths in ([real_dataset.files[name] for name in test_names], list(frame_files.values())):
        keys = [keys_by_name[path.name] for path in paths]
        # Very few frames are marked, so force boxes for the five with the highest logits.
        top_indices = model.compute_scores(store, keys).logit.topk(5).indices
        predictions = model.predict(store, keys, [keys[index] for index in top_indices])
        assert all(prediction.label for prediction in predictions)
        boxes = [prediction.boxes for prediction in predictions]
        assert any(boxes)
        assert compute_rim_fraction(dict(zip(paths, boxes, strict=True))) >= 0.9
