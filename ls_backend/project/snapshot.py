"""An immutable view of a project at one moment, and what follows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from ls_backend.annotations.types import (
    Annotation,
    DisplayedPrefill,
    Task,
    compute_consensus,
    select_box_annotation,
    select_votes,
)
from ls_backend.label_config.schema import LabelSchema
from ls_backend.project.import_record import ImportRecord
from ls_backend.project.options import ProjectOptions
from ls_backend.project.photo_index import EarlierContent
from wsmial_core.boxes import BoxCorrections
from wsmial_core.labels.tables import PATIENT_HEADERS
from wsmial_core.labels.vocabulary import normalize_text
from wsmial_core.labels.votes import Consensus
from wsmial_core.messages import msg
from wsmial_core.photos.label_table import normalize_patient_id
from wsmial_core.round import Evidence

_NO_PREFILL = DisplayedPrefill()
_MISSING_IMAGE_MESSAGE = msg("The task has no photo in the field that the labelling config shows.")


@dataclass(frozen=True)
class EarlierPhoto:
    """A photo that was overwritten in its storage after it was annotated.

    Attributes:
        key: Its content key.
        annotations: The task's annotations that were saved while it showed this photo.
        patient: The patient id.
    """

    key: str
    annotations: tuple[Annotation, ...]
    patient: str | None = None


@dataclass(frozen=True)
class PhotoRef:
    """The photo that one task shows.

    Attributes:
        key: The key in the feature store. It is None until the photo is read.
        original_key: The content key of the original file, if known. It differs from `key` if the
            file was converted for browsers.
        has_tongue: Whether the detector found a tongue.
        error: Why the photo could not be read.
        file_names: The current names of its imported files, or else the last name that it had.
        is_replaced: Whether other content has taken that last name.
        patient: The patient id from a label table, or else from the task's fields.
        earlier_photos: The annotated photos that the task's URL showed before.
    """

    key: str | None = None
    original_key: str | None = None
    has_tongue: bool = False
    error: str | None = None
    file_names: tuple[str, ...] = ()
    is_replaced: bool = False
    patient: str | None = None
    earlier_photos: tuple[EarlierPhoto, ...] = ()

    @classmethod
    def from_task(
        cls,
        task: Task,
        import_record: ImportRecord,
        *,
        key: str | None = None,
        download_key: str | None = None,
        has_tongue: bool = False,
        error: str | None = None,
        earlier_contents: Sequence[EarlierContent] = (),
    ) -> Self:
        """Combine the outcome of reading a task's photo with what was recorded at its import.

        Args:
            download_key: The key of the downloaded bytes, if it differs from `key`.
            earlier_contents: What the task's URL showed before, oldest first.
        """
        upload_key = import_record.get_upload_key(task)
        original_key = upload_key or download_key or key
        file_names, is_replaced = _find_file_names(task, original_key, import_record)

        def find_patient(photo_key: str | None) -> str | None:
            is_first_photo = not earlier_contents or earlier_contents[0].key == photo_key
            patient = import_record.get_patient(photo_key or "", file_names)
            if not patient and is_first_photo and not upload_key:
                patient = import_record.get_patient(task.url_hash, file_names)
                patient = patient or import_record.patients.get(task.file_name)
            return patient or _get_patient_field(task, import_record.patient_field)

        annotations_by_key = _group_annotations_by_content(task, earlier_contents)
        return cls(
            key=key,
            original_key=original_key,
            has_tongue=has_tongue,
            error=_MISSING_IMAGE_MESSAGE if task.image_url is None else error,
            file_names=file_names,
            is_replaced=is_replaced,
            patient=find_patient(original_key),
            earlier_photos=tuple(
                EarlierPhoto(earlier_key, tuple(annotations), find_patient(earlier_key))
                for earlier_key, annotations in annotations_by_key.items()
                if earlier_key != original_key
            ),
        )

    @property
    def tongue_key(self) -> str | None:
        """The key, if the photo shows a tongue."""
        return self.key if self.has_tongue else None


@dataclass(frozen=True)
class PhotoFile:
    """One name of one photo, which is one row of the export.

    Attributes:
        name: The file name.
        task: The first task that shows the photo under this name.
        key: The content key of the original file, if known.
        annotations: The annotations of the photo, from all its tasks.
        patient: The patient id.
        is_replaced: Whether other content has taken the name.
        is_overwritten: Whether `task` also shows that other content now.
    """

    name: str
    task: Task
    key: str | None
    annotations: Sequence[Annotation]
    patient: str | None
    is_replaced: bool
    is_overwritten: bool = False


def _find_file_names(
    task: Task, key: str | None, record: ImportRecord
) -> tuple[tuple[str, ...], bool]:
    """Return the values of `PhotoRef.file_names` and `PhotoRef.is_replaced`."""
    names = record.names_by_key.get(key or "", [])
    former_names = record.former_names_by_key.get(key or "", [])
    is_upload = record.get_upload_key(task) is not None
    if not (is_upload or key in record.adopted or task.file_name in (*names, *former_names)):
        return (task.file_name,), False
    if names:
        return tuple(names), False
    if former_names:
        return (former_names[-1],), True
    return (task.file_name,), is_upload and task.file_name in record.files


def _get_patient_field(task: Task, patient_field: str | None) -> str | None:
    headers = PATIENT_HEADERS if patient_field is None else [normalize_text(patient_field)]
    values = [value for name, value in task.fields.items() if normalize_text(name) in headers]
    return next(filter(None, map(normalize_patient_id, values)), None)


def _group_annotations_by_content(
    task: Task, earlier_contents: Sequence[EarlierContent]
) -> dict[str, list[Annotation]]:
    """Group the annotations that were saved for one of `earlier_contents` by its key."""
    annotations_by_key: dict[str, list[Annotation]] = {}
    for annotation in task.annotations:
        for content in earlier_contents:
            if annotation.updated_at <= content.last_saved_at:
                annotations_by_key.setdefault(content.key, []).append(annotation)
                break
    return annotations_by_key


@dataclass(frozen=True)
class Snapshot:
    """A project's tasks and photos. Nothing in it changes, so any thread may read it.

    Attributes:
        tasks: The tasks by id.
        photos: Each task's photo, by task id.
        audit_sample: The ids of the tasks that never get a prefill, in their random order.
        displayed_prefills: The prefill that each annotator saw, by annotation id.
    """

    schema: LabelSchema
    tasks: Mapping[int, Task]
    photos: Mapping[int, PhotoRef]
    audit_sample: Sequence[int] = ()
    displayed_prefills: Mapping[int, DisplayedPrefill] = field(default_factory=dict)
    import_record: ImportRecord = field(default_factory=ImportRecord)
    options: ProjectOptions = field(default_factory=ProjectOptions)

    def get_duplicates(self, task: Task) -> list[Task]:
        """Return the tasks that show the same photo as `task`, including itself."""
        return self._tasks_by_photo[self._get_photo_id(task)]

    def get_annotations(self, task: Task) -> list[Annotation]:
        """Return the annotations of `task` and of its duplicates."""
        duplicates = self.get_duplicates(task)
        return [annotation for duplicate in duplicates for annotation in duplicate.annotations]

    def get_consensus(self, task: Task) -> Consensus | None:
        """Aggregate the votes on the task's photo, or return None if no person has voted."""
        return self._consensus_by_photo.get(self._get_photo_id(task))

    def is_skipped(self, task: Task) -> bool:
        """Return whether anyone has skipped `task` or one of its duplicates."""
        return any(duplicate.skip_count for duplicate in self.get_duplicates(task))

    def get_displayed_prefill(self, annotation: Annotation) -> DisplayedPrefill:
        """Return the prefill that the annotator saw, which is empty if there was none."""
        return self.displayed_prefills.get(annotation.id, _NO_PREFILL)

    def list_files(self) -> list[PhotoFile]:
        """List each name of each photo once, however many tasks show it."""
        files: dict[tuple[str, str], PhotoFile] = {}
        for task in self.tasks.values():
            photo = self.photos[task.id]
            for earlier_photo in photo.earlier_photos:
                file_id = earlier_photo.key, task.file_name
                annotations = files[file_id].annotations if file_id in files else ()
                files[file_id] = PhotoFile(
                    task.file_name,
                    task,
                    earlier_photo.key,
                    [*annotations, *earlier_photo.annotations],
                    earlier_photo.patient,
                    is_replaced=True,
                    is_overwritten=True,
                )
            key = photo.original_key
            for name in photo.file_names:
                patient = self.import_record.get_patient(key or "", [name]) or photo.patient
                annotations = self.get_annotations(task)
                file = PhotoFile(name, task, key, annotations, patient, photo.is_replaced)
                file_id = key or (task.url_hash if task.image_url else str(task.id)), name
                first_file = files.setdefault(file_id, file)
                # Only one of a photo's tasks may have a patient field.
                if patient and not first_file.patient:
                    files[file_id] = replace(first_file, patient=patient)
        return list(files.values())

    @cached_property
    def consensus_by_task(self) -> dict[int, Consensus]:
        """The consensus for each task that has annotations of its own."""
        annotated_tasks = (task for task in self.tasks.values() if task.annotations)
        return {
            task.id: consensus
            for task in annotated_tasks
            if (consensus := self.get_consensus(task))
        }

    @cached_property
    def unread_task_ids(self) -> frozenset[int]:
        """The tasks whose photo has been neither read nor found unreadable."""
        return frozenset(
            task_id for task_id, photo in self.photos.items() if not (photo.key or photo.error)
        )

    @cached_property
    def has_unread_annotated_photos(self) -> bool:
        return any(self.tasks[task_id].annotations for task_id in self.unread_task_ids)

    @cached_property
    def annotator_ids(self) -> frozenset[int | str]:
        """The users who have annotated, apart from imported annotations."""
        return frozenset(
            annotation.annotator_id
            for task in self.tasks.values()
            for annotation in task.annotations
            if annotation.annotator_id is not None and not annotation.is_imported
        )

    @cached_property
    def no_prefill_task_ids(self) -> frozenset[int]:
        """The audit tasks, their duplicates, and the tasks that wait for another annotator."""
        return self.pending_second_annotation.union(
            duplicate.id
            for task_id in self.audit_sample
            for duplicate in self.get_duplicates(self.tasks[task_id])
        )

    @cached_property
    def pending_second_annotation(self) -> frozenset[int]:
        """With `second_reading`, the annotated tasks that wait for another annotator."""
        if not self.options.second_reading:
            return frozenset()
        return frozenset(
            task_id for task_id in self.consensus_by_task if not self.tasks[task_id].is_finished
        )

    @cached_property
    def audit_positions(self) -> dict[int, float]:
        """Each audit task's index in the audit sample, as a fraction of the sample's size."""
        size = len(self.audit_sample)
        return {task_id: index / size for index, task_id in enumerate(self.audit_sample)}

    @cached_property
    def audit_keys(self) -> set[str]:
        """The audit photos that are unannotated, or were annotated without a prefill."""
        return {
            key
            for task_id in self.audit_sample
            if (key := self.photos[task_id].tongue_key)
            and not any(
                annotation.is_imported or self.get_displayed_prefill(annotation).marked is not None
                for annotation in self.get_annotations(self.tasks[task_id])
            )
        }

    @cached_property
    def confirmed_keys(self) -> set[str]:
        """The photos whose label was reviewed: by a second annotator, or by saving it again."""
        return {
            self.photos[task_id].key or ""
            for task_id, consensus in self.consensus_by_task.items()
            if len(consensus.annotator_ids) > 1
            or any(annotation.is_updated for annotation in self.tasks[task_id].annotations)
        }

    @cached_property
    def binary_votes(self) -> dict[str, list[bool]]:
        """For each annotated photo, every annotator's last binary label, in order of arrival."""
        votes_by_key = {}
        for task_id in self.consensus_by_task:
            if key := self.photos[task_id].key:
                annotations = select_votes(self.get_annotations(self.tasks[task_id]))
                labels_by_annotator = {
                    annotation.annotator_id: annotation.marked
                    for annotation in sorted(annotations, key=lambda annotation: annotation.id)
                    if annotation.marked is not None
                }
                votes_by_key[key] = list(labels_by_annotator.values())
        return votes_by_key

    @cached_property
    def redundant_task_ids(self) -> frozenset[int]:
        """All duplicates of each photo but one: an annotated, else an audit, else the oldest."""

        def get_priority(task: Task) -> tuple[bool, bool, int]:
            return not task.annotations, task.id not in self.audit_positions, task.id

        return frozenset(
            task.id
            for duplicates in self._tasks_by_photo.values()
            if len(duplicates) > 1
            for task in sorted(duplicates, key=get_priority)[1:]
        )

    @cached_property
    def no_tongue_task_ids(self) -> list[int]:
        """One task for each photo in which the detector found no tongue."""
        return [
            task_id
            for task_id, photo in self.photos.items()
            if photo.key and not photo.has_tongue and task_id not in self.redundant_task_ids
        ]

    @cached_property
    def pending_no_tongue_task_ids(self) -> list[int]:
        """Those of `no_tongue_task_ids` whose photo nobody has annotated or skipped."""
        tasks = (self.tasks[task_id] for task_id in self.no_tongue_task_ids)
        return [
            task.id for task in tasks if not (self.get_consensus(task) or self.is_skipped(task))
        ]

    @cached_property
    def table_evidence(self) -> Evidence:
        """The rows of the table: `evidence`, and the labeled photos without a detected tongue."""
        labels, patients = {}, {}
        for task_id in self.no_tongue_task_ids:
            photo, consensus = self.photos[task_id], self.get_consensus(self.tasks[task_id])
            if photo.key and consensus and consensus.marked is not None:
                labels[photo.key] = consensus.marked
                if photo.patient:
                    patients[photo.key] = photo.patient
        evidence = self.evidence
        return replace(
            evidence,
            photos=[*evidence.photos, *labels],
            labels={**evidence.labels, **labels},
            patients={**evidence.patients, **patients},
        )

    @cached_property
    def evidence(self) -> Evidence:
        """The input of a round: the detected tongues that are not unusable, tied or skipped."""
        keys, labels, corrections, grades, patients = set(), {}, {}, {}, {}
        original_keys = {}
        for task in self.tasks.values():
            photo, consensus = self.photos[task.id], self.get_consensus(task)
            is_excluded = consensus.marked is None if consensus else self.is_skipped(task)
            if is_excluded or not (key := photo.tongue_key):
                continue
            keys.add(key)
            if photo.original_key and photo.original_key != key:
                original_keys[key] = photo.original_key
            if photo.patient:
                patients[key] = photo.patient
            if consensus:
                labels[key] = bool(consensus.marked)
                box_edits = self._compute_corrections(task, consensus)
                if consensus.marked and (box_edits.drawn or box_edits.deleted):
                    corrections[key] = box_edits
                if consensus.grade in self.schema.grades:
                    grades[key] = consensus.grade
        return Evidence(
            sorted(keys),
            labels,
            corrections,
            grades,
            self.schema.grades,
            patients,
            original_keys=original_keys,
        )

    def _get_photo_id(self, task: Task) -> str | int:
        """Return the key, or for an unread photo a value that only tasks with its URL share."""
        photo = self.photos[task.id]
        return photo.key or (task.url_hash if task.image_url else task.id)

    def _compute_corrections(self, task: Task, consensus: Consensus) -> BoxCorrections:
        annotation = select_box_annotation(self.get_annotations(task), consensus)
        return annotation.compute_corrections(self.get_displayed_prefill(annotation).boxes)

    @cached_property
    def _consensus_by_photo(self) -> dict[str | int, Consensus | None]:
        annotated_tasks = (task for task in self.tasks.values() if task.annotations)
        return {
            self._get_photo_id(task): compute_consensus(self.get_annotations(task))
            for task in annotated_tasks
        }

    @cached_property
    def _tasks_by_photo(self) -> dict[str | int, list[Task]]:
        tasks_by_photo: dict[str | int, list[Task]] = {}
        for task in self.tasks.values():
            tasks_by_photo.setdefault(self._get_photo_id(task), []).append(task)
        return tasks_by_photo
