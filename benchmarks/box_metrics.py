"""Metrics for predicted boxes: against true boxes, tongue outlines and reference statistics."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage, stats
from torchvision.ops import box_iou

from benchmarks.data import DATA_DIRECTORY, load_mask
from wsmial_core.boxes import Box

MAX_RIM_DISTANCE = 0.08
"""From a box's center to the outline, as a fraction of the tongue's width."""
MAX_ASPECT_RATIO_FACTOR = 4 / 3


def match_boxes(
    predicted_boxes: Sequence[Box], true_boxes: Sequence[Box], min_iou: float
) -> tuple[list[tuple[float, bool]], list[bool]]:
    """Match one photo's predicted boxes to its true boxes greedily, highest score first.

    Returns:
        The score of each predicted box and whether it matched, and whether each true box matched.
    """
    is_matched, detections = [False] * len(true_boxes), []
    for box in sorted(predicted_boxes, key=lambda box: -box.score):
        is_hit = False
        if true_boxes:
            true_corners = torch.tensor([true_box.corners for true_box in true_boxes])
            ious = box_iou(torch.tensor([box.corners]), true_corners)[0] * ~torch.tensor(is_matched)
            if is_hit := bool(ious.max() >= min_iou):
                is_matched[int(ious.argmax())] = True
        detections.append((box.score, is_hit))
    return detections, is_matched


def compute_average_precision(
    predicted_boxes: Sequence[Sequence[Box]], true_boxes: Sequence[Sequence[Box]], min_iou: float
) -> float:
    """Compute the all-point interpolated average precision from one sequence of boxes per photo."""
    detections = [
        detection
        for box_pair in zip(predicted_boxes, true_boxes, strict=True)
        for detection in match_boxes(*box_pair, min_iou)[0]
    ]
    detections.sort(key=lambda detection: -detection[0])
    hit_mask = np.array([is_hit for _, is_hit in detections], bool)
    precisions = hit_mask.cumsum() / np.arange(1, len(hit_mask) + 1)
    interpolated_precisions = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(interpolated_precisions[hit_mask].sum() / sum(map(len, true_boxes)))


def compute_rim_fraction(boxes_by_path: Mapping[Path, Sequence[Box]]) -> float:
    """Compute the fraction of boxes within `MAX_RIM_DISTANCE` of their tongue mask's outline."""
    is_on_rim = []
    for path, boxes in boxes_by_path.items():
        if not boxes:
            continue
        mask = np.asarray(load_mask(path)) > 127
        rows, columns = np.nonzero(mask & ~ndimage.binary_erosion(mask))
        for box in boxes:
            left, top, right, bottom = box.to_pixels((mask.shape[1], mask.shape[0]))
            distance = np.hypot(columns - (left + right) / 2, rows - (top + bottom) / 2).min()
            is_on_rim.append(distance <= MAX_RIM_DISTANCE * np.ptp(columns))
    return float(np.mean(is_on_rim))


def compare_with_reference(boxes_by_path: Mapping[Path, Sequence[Box]]) -> dict[str, float]:
    """Compare box counts, areas and aspect ratios with the model-labeled ones in `marks.csv`.

    A marked photo that is predicted as unmarked has a count of 0. A photo's aspect ratio is the
    mean width of its boxes divided by their mean height, in pixels.
    """
    with (DATA_DIRECTORY / "tongues/marks.csv").open() as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    count_pairs, aspect_ratio_pairs, areas, reference_areas = [], [], [], []
    for path, boxes in boxes_by_path.items():
        if not (row := rows.get(path.name)):
            continue
        sizes = np.reshape([(box.width, box.height) for box in boxes], (-1, 2))
        sizes = sizes * load_mask(path).size
        count_pairs.append((len(boxes), int(row["count"])))
        areas += sizes.prod(1).tolist()
        if int(row["count"]):
            width, height = float(row["mean_width"]), float(row["mean_height"])
            reference_areas.append(width * height)
            if boxes:
                aspect_ratio_pairs.append((np.divide(*sizes.mean(0)), width / height))
    counts, reference_counts = np.array(count_pairs).T
    aspect_ratios, reference_aspect_ratios = np.array(aspect_ratio_pairs).T
    log_errors = abs(np.log(aspect_ratios / reference_aspect_ratios))
    return {
        "count_spearman": stats.spearmanr(counts, reference_counts).statistic,
        "mean_count_ratio": counts.mean() / reference_counts.mean(),
        "median_area_ratio": float(np.median(areas) / np.median(reference_areas)),
        "shape_agrees": (log_errors <= np.log(MAX_ASPECT_RATIO_FACTOR)).mean(),
        "shape_spearman": stats.spearmanr(aspect_ratios, reference_aspect_ratios).statistic,
    }
