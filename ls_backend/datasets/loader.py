"""Loads a local data set: labels from any source, and the features of its photos."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ls_backend.datasets.directory_labels import add_directory_labels, suggest_directory_labels
from ls_backend.datasets.exported_labels import add_coco_labels, add_studio_labels
from ls_backend.datasets.files import read_json, wrap_export_errors
from ls_backend.datasets.studio_export import normalize_csv_export, normalize_json_export
from ls_backend.progress import ProgressBar, hide_progress
from ls_backend.settings import BackendSettings
from wsmial_core.errors import PhotoError
from wsmial_core.labels.spreadsheets.reader import read_sheets
from wsmial_core.labels.tables import ColumnNames
from wsmial_core.labels.vocabulary import LabelVocabulary
from wsmial_core.labels.votes import LabelSet, VoteCollector
from wsmial_core.messages import msg
from wsmial_core.photos.label_table import add_table, require_labels
from wsmial_core.settings import Settings
lazy from wsmial_core.features.reader import Reader
lazy from wsmial_core.features.store import FeatureStore
lazy from wsmial_core.library import add_files


@dataclass(frozen=True)
class LabelSource:
    """The location of existing labels. It is falsy if it names no source.

    Attributes:
        labels: A CSV file, a workbook, a Label Studio export or a COCO file.
        from_directories: Whether the names of the photos' directories are labels.
        file_column: The column or export field with the file name, if not a default one.
        label_column: The column or export field with the label, if not a default one.
        patient_column: The column or export field with the patient id, if not a default one.
            An empty string disables patient ids.
        encoding: The text encoding of a CSV file.
        box_classes: The classes of boxes that are tooth marks, if not the default ones.
    """

    labels: Path | None = None
    from_directories: bool = False
    file_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    encoding: str = "utf-8"
    box_classes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.labels) or self.from_directories

    def read_labels(
        self,
        photos: Collection[str],
        vocabulary: LabelVocabulary | None = None,
        *,
        labels_required: bool = False,
    ) -> LabelSet:
        """Read the labels, grades and patient ids of `photos`.

        Args:
            photos: The photos' names. A mapping from name to file path (or None) also allows
                uploads to be matched by content.
            vocabulary: The project's choices, which take precedence over the default terms.
            labels_required: If False, a file that gives only patient ids is accepted.

        Returns:
            The aggregated labels. Without a source, the set is empty except for a note if the
            photos appear to be sorted into class directories.
        """
        collector = VoteCollector(photos, vocabulary)
        if self.labels:
            is_only_source = labels_required and not self.from_directories
            self._add_file_labels(collector, self.labels, labels_required=is_only_source)
        if self.from_directories:
            add_directory_labels(collector, photos)
        elif not self.labels and (hint := suggest_directory_labels(photos, collector.vocabulary)):
            collector.add_note(hint)
        label_set = collector.build_label_set()
        if self.labels and (labels_required or not label_set.patients):
            require_labels(label_set, self.labels)
        return label_set

    def _add_file_labels(self, collector: VoteCollector, path: Path, labels_required: bool) -> None:
        columns = ColumnNames(self.file_column, self.label_column, self.patient_column)
        if path.suffix.lower() == ".json":
            document = read_json(path)
            with wrap_export_errors(path):
                if isinstance(document, dict):
                    add_coco_labels(collector, path, document, self.box_classes)
                else:
                    json_tasks = normalize_json_export(path, document)
                    add_studio_labels(collector, path, json_tasks, columns, self.box_classes)
            return
        sheets = read_sheets(path, self.encoding)
        if tasks := normalize_csv_export(sheets):
            with wrap_export_errors(path):
                add_studio_labels(collector, path, tasks, columns, self.box_classes)
        else:
            add_table(collector, sheets, columns, labels_required)


def open_feature_store(settings: BackendSettings, method_settings: Settings) -> FeatureStore:
    """Open the home directory's feature cache for the recipe of `method_settings`."""
    cache_directory = settings.ensure_home_directory() / "cache"
    return FeatureStore(cache_directory, Reader(method_settings.recipe, settings.weights))


def extract_tongue_features(
    store: FeatureStore,
    files: Mapping[str, Path],
    *,
    warn: Callable[[str], None],
    progress_bar: ProgressBar = hide_progress,
) -> dict[str, str]:
    """Add the features of `files` to `store`.

    Args:
        store: The feature cache.
        files: The path of each photo, by name.
        warn: Receives a message for each photo that is unreadable or shows no tongue.
        progress_bar: Reports one step per photo.

    Returns:
        The content key of each photo that shows a tongue, by name.
    """
    keys_by_name = {}
    for name, key in progress_bar(add_files(store, files), msg("Reading photos"), len(files)):
        if isinstance(key, PhotoError):
            warn(f"Left out {name}: {key}")
        elif not store.load(key).has_tongue:
            warn(f"Left out {name}: no tongue was found.")
        else:
            keys_by_name[name] = key
    return keys_by_name
