"""The `simulate` command and its tables."""

from dataclasses import replace
from pathlib import Path
lazy import json

import click

from ls_backend.cli.console import print_notice, print_result, show_progress
from ls_backend.cli.options import (
    EXISTING_FILE,
    EXISTING_PATH,
    POSITIVE_INTEGER,
    add_label_options,
    json_option,
    max_wrong_option,
    photos_argument,
    preset_option,
    read_required_labels,
)
from wsmial_core.errors import WsmialError
lazy from ls_backend.datasets.loader import LabelSource, extract_tongue_features, open_feature_store
lazy from ls_backend.export.writer import OutputWriter
lazy from ls_backend.settings import load_settings
lazy from wsmial_core.dataset import split_pool_and_test
lazy from wsmial_core.evaluation.learning_curve import (
    CurvePoint,
    CurveProtocol,
    average_curves,
    list_plot_formats,
    plot_learning_curves,
    simulate_learning_curve,
)
lazy from wsmial_core.evaluation.metrics import METRIC_NAMES
lazy from wsmial_core.evaluation.simulation import (
    DEFAULT_BATCH_SIZE,
    simulate_project,
    summarize_step,
)
lazy from wsmial_core.evaluation.stopping import DEFAULT_MAX_WRONG
lazy from wsmial_core.features.store import FeatureStore
lazy from wsmial_core.library import by_key, labels_by_key
lazy from wsmial_core.patients import expand_to_patients
lazy from wsmial_core.photos.folder import describe_unread_files, list_photos
lazy from wsmial_core.query.strategies import STRATEGIES
lazy from wsmial_core.settings import PRESETS, PresetName, Settings

type _LabelsByKey = dict[str, bool]
type _PatientsByKey = dict[str, str]


@click.command("simulate")
@photos_argument
@add_label_options
@click.option("--test-photos", type=EXISTING_PATH, help="Else a tenth of PHOTOS is held out.")
@click.option("--test-labels", type=EXISTING_FILE, help="Read with the same options as --labels.")
@click.option("--strategy", help="wsmial, hybrid, random, least-confidence, entropy or k-means.")
@click.option("--finish", is_flag=True, help="Follow the queue until the table is finished.")
@max_wrong_option
@click.option("--budget", type=POSITIVE_INTEGER, default=1000, help="Labels at the end.")
@click.option(
    "--batch",
    "batch_size",
    type=POSITIVE_INTEGER,
    help="Labels a round. [default: 100; 40 with --finish]",
)
@click.option(
    "--first",
    "first_batch_size",
    type=POSITIVE_INTEGER,
    help="Random labels to start from. [default: the batch]",
)
@click.option("--repeats", "repeat_count", type=POSITIVE_INTEGER, default=10)
@click.option("--seed", type=click.IntRange(0, 2**31), default=0)
@click.option("--iul/--no-iul", default=None, help="Instance uncertainty learning.")
@click.option("--irl/--no-irl", default=None, help="Instance representative learning.")
@click.option("--eal/--no-eal", default=None, help="Pseudo-labels.")
@click.option("--deep", is_flag=True, help="Follow each refit with deep training.")
@click.option("--epochs", type=POSITIVE_INTEGER, help="Shorten or lengthen the backbone's tuning.")
@click.option(
    "--plot", "plot_path", type=click.Path(dir_okay=False, path_type=Path), help="A PNG to write."
)
@preset_option
@json_option
def run_simulation(
    *,
    photos: Path,
    labels: LabelSource,
    test_photos: Path | None,
    test_labels: Path | None,
    strategy: str | None,
    finish: bool,
    max_wrong: float | None,
    budget: int,
    batch_size: int | None,
    first_batch_size: int | None,
    repeat_count: int,
    seed: int,
    deep: bool,
    epochs: int | None,
    plot_path: Path | None,
    preset: PresetName | None,
    as_json: bool,
    **method_flags: bool | None,
) -> None:
    """Replay active learning on photos whose labels are known."""
    settings = load_settings()
    method_settings = _build_method_settings(
        preset or settings.preset, strategy, epochs, method_flags
    )
    if finish and (test_photos or test_labels or first_batch_size or deep or plot_path):
        raise WsmialError(
            "--finish takes all photos as the pool, from no labels on. Leave out --test-photos, "
            "--test-labels, --first, --deep and --plot."
        )
    if max_wrong is not None and not finish:
        raise WsmialError("Give --max-wrong together with --finish.")
    test_source = replace(labels, labels=test_labels)
    if (test_photos and not test_source) or (test_labels and not test_photos):
        raise WsmialError("Give --test-photos and --test-labels together, or neither.")
    plot_path = _check_plot_path(plot_path) if plot_path else None
    store = open_feature_store(settings, method_settings)
    true_labels, patients = _load_dataset(store, photos, labels)
    seeds = range(seed, seed + repeat_count)

    if finish:
        runs = _simulate_projects(
            store,
            true_labels,
            patients,
            method_settings,
            seeds,
            max_wrong=DEFAULT_MAX_WRONG if max_wrong is None else max_wrong,
            batch_size=batch_size or DEFAULT_BATCH_SIZE,
            use_audit=settings.audit,
        )
        print_result(json.dumps({"runs": runs}) if as_json else _format_run_table(runs))
        return

    if test_photos:
        test_set, test_patients = _load_dataset(store, test_photos, test_source)
        pool = _exclude_test_patients(true_labels, test_set, patients | test_patients)
        splits = [(pool, test_set)] * repeat_count
    else:
        splits = [split_pool_and_test(true_labels, repeat_seed, patients) for repeat_seed in seeds]
    # Splitting by patient gives pools of unequal sizes, but the curves are averaged by round.
    budget = min(budget, *(len(pool) for pool, _ in splits))
    protocol = CurveProtocol(budget, batch_size or CurveProtocol.batch_size, first_batch_size, deep)
    round_count = len(protocol.compute_label_counts(len(splits[0][0])))
    curves = []
    for index, (pool, test_set) in enumerate(splits):
        points = simulate_learning_curve(
            store,
            pool,
            test_set,
            method_settings,
            protocol,
            seeds[index],
            patients=patients,
            checkpoint_directory=settings.ensure_home_directory() / "simulations",
        )
        description = f"Repeat {index + 1} of {repeat_count}"
        curves.append(list(show_progress(points, description, round_count)))
    curve = average_curves(curves)
    print_result(
        json.dumps({"strategy": method_settings.strategy, "repeats": repeat_count, "curve": curve})
        if as_json
        else _format_curve_table(curve)
    )
    if plot_path:
        plot = plot_learning_curves({method_settings.strategy: curve}, plot_path.suffix[1:].lower())
        OutputWriter(plot_path.parent, "simulate").write_files({plot_path.name: plot})


def _check_plot_path(plot_path: Path) -> Path:
    """Check that the plot can be written, and return its path, which by default ends in .png."""
    if not plot_path.suffix[1:]:
        plot_path = plot_path.with_suffix(".png")
    if plot_path.suffix[1:].lower() not in list_plot_formats():
        raise WsmialError(
            f"--plot cannot write a {plot_path.suffix} file. "
            f"Use one of these suffixes: {', '.join(list_plot_formats())}."
        )
    OutputWriter(plot_path.parent, "simulate").check_writable([plot_path.name])
    return plot_path


def _build_method_settings(
    preset: PresetName,
    strategy: str | None,
    epochs: int | None,
    method_flags: dict[str, bool | None],
) -> Settings:
    """Apply the command's overrides to a preset. A value of None keeps the preset's value."""
    settings = PRESETS[preset].with_method_flags(**method_flags)
    settings = settings.copy_with(strategy=strategy or settings.strategy)
    if epochs:
        settings = settings.copy_with(deep=settings.deep.copy_with(epochs=epochs))
    if settings.strategy not in STRATEGIES:
        raise WsmialError(
            f"There is no strategy {strategy!r}. Use one of: {', '.join(STRATEGIES)}."
        )
    return settings


def _load_dataset(
    store: FeatureStore, photos: Path, source: LabelSource
) -> tuple[_LabelsByKey, _PatientsByKey]:
    """Add the labeled photos to `store`, and return the labels and patients of the usable ones."""
    files = list_photos(photos)
    for note in describe_unread_files(photos):
        print_notice(note)
    label_set = read_required_labels(source, files)
    labeled_files = {name: files[name] for name in label_set.labels}
    keys = extract_tongue_features(
        store, labeled_files, warn=print_notice, progress_bar=show_progress
    )
    return labels_by_key(label_set.labels, keys), by_key(label_set.patients, keys)


def _exclude_test_patients(
    labels: _LabelsByKey, test_labels: _LabelsByKey, patients: _PatientsByKey
) -> _LabelsByKey:
    """Return the pool: `labels` without the test photos and other photos of their patients."""
    excluded_keys = expand_to_patients(test_labels, patients)
    pool = {key: marked for key, marked in labels.items() if key not in excluded_keys}
    if len(pool) < len(labels):
        print_notice(
            f"Left {len(labels) - len(pool)} photos out of the pool: they are also test photos, "
            "or of the same patients."
        )
    if len(set(test_labels.values())) < 2 or not pool:
        raise WsmialError(
            "The test photos need both classes, and must differ from the pool. --test-photos has "
            f"{_format_class_counts(test_labels)}, and the pool has {len(pool)} other photos."
        )
    return pool


def _simulate_projects(
    store: FeatureStore,
    true_labels: _LabelsByKey,
    patients: _PatientsByKey,
    method_settings: Settings,
    seeds: range,
    *,
    max_wrong: float,
    batch_size: int,
    use_audit: bool,
) -> list[dict[str, int]]:
    """Simulate one project per seed, and summarize the first step that meets the stopping rule."""
    if len(set(true_labels.values())) < 2:
        raise WsmialError(
            "A simulation needs photos of both classes, but the labels give "
            f"{_format_class_counts(true_labels)}."
        )
    runs = []
    for seed in show_progress(seeds, "Repeats", len(seeds)):
        steps = simulate_project(
            store,
            true_labels,
            method_settings,
            seed,
            max_wrong=max_wrong,
            batch_size=batch_size,
            patients=patients,
            use_audit=use_audit,
        )
        final_step = next(step for step in steps if step.assessment.finish.can_stop)
        runs.append(summarize_step(store, final_step, true_labels))
    return runs


def _format_class_counts(labels: _LabelsByKey) -> str:
    marked_count = sum(labels.values())
    return f"{marked_count} marked and {len(labels) - marked_count} unmarked photos"


def _format_run_table(runs: list[dict[str, int]]) -> str:
    header = "photos  answers  wrong rows  estimate (range)"
    row_template = "{photos:6}  {answers:7}  {wrong_rows:10}  {estimate} ({low} to {high})"
    return "\n".join([header, *map(row_template.format_map, runs)])


def _format_curve_table(curve: list[CurvePoint]) -> str:
    metric_headers = "".join(f"{name:>16}" for name in METRIC_NAMES)
    lines = [f"labels{metric_headers}  wrong rows  pseudo-labels (wrong)"]
    for point in curve:
        cells = []
        for name in METRIC_NAMES:
            interval = point["intervals"][name]
            margin = f" +-{point[name] - interval[0]:.3f}" if interval else ""
            cells.append(f"{point[name]:.3f}{margin}".rjust(16))
        cells.append(f"{point['wrong_rows']:12.1f}")
        error_rate = f" ({point['pseudo_label_error']:.1%})" if point["pseudo_labels"] else ""
        lines.append(
            f"{point['labels']:6}{''.join(cells)}  {point['pseudo_labels']:.0f}{error_rate}"
        )
    return "\n".join(lines)
