"""Grouping of photos by patient.

The photos of one patient are correlated, so no split may put them in both training and test sets.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from types import MappingProxyType

PatientMap = Mapping[str, str]
"""The patient id by photo name or key. A photo without an entry forms a separate group."""
NO_PATIENTS: PatientMap = MappingProxyType({})


def group_by_patient(photos: Iterable[str], patients: PatientMap) -> list[list[str]]:
    """Return one list of photos per patient, in the order of `photos`."""
    groups = defaultdict(list)
    for photo in photos:
        # The flag separates a patient id from a photo name that is equal to it.
        groups[photo in patients, patients.get(photo, photo)].append(photo)
    return list(groups.values())


def expand_to_patients(photos: Collection[str], patients: PatientMap) -> set[str]:
    """Return `photos` and all other photos of the same patients."""
    patient_ids = {patients[photo] for photo in photos if photo in patients}
    return {*photos, *(photo for photo, patient in patients.items() if patient in patient_ids)}


def conflicting_patients(
    labels: Mapping[str, Hashable], patients: PatientMap
) -> dict[str, list[str]]:
    """Return the labeled photos of each patient whose photos have different labels.

    Args:
        labels: The label by photo name or key.
        patients: The patient id by the same names or keys.
    """
    return {
        patients[group[0]]: group
        for group in group_by_patient(labels, patients)
        if len({labels[photo] for photo in group}) > 1
    }
