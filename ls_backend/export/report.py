"""Renders `report.html`, an export's statistics for a paper. It has no photos or file names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version

# These imports are slow, and only a project with second annotations needs them.
lazy from sklearn.metrics import confusion_matrix
lazy from statsmodels.stats.inter_rater import cohens_kappa

from ls_backend.annotations.types import compute_consensus
from ls_backend.export.inputs import ExportInput
from ls_backend.export.rows import ExportRow
from ls_backend.i18n import ENGLISH, Language, get_template_environment
from ls_backend.project.advice import build_stop_advice
from ls_backend.project.snapshot import Snapshot
from ls_backend.project.statistics import assess_table, compute_counts
from ls_backend.project.status import METRIC_NAMES
from wsmial_core.evaluation.metrics import ProportionEstimate
from wsmial_core.evaluation.stopping import MIN_DOUBLE_ANNOTATED
from wsmial_core.features.backbones import BACKBONES
from wsmial_core.labels.vocabulary import LabelKind
from wsmial_core.messages import msg
from wsmial_core.round import Round

REPORT_FILE_NAME = "report.html"


@dataclass(frozen=True)
class Agreement:
    """The agreement between annotators.

    Attributes:
        kappa: Cohen's kappa, with its 95% interval and the number of photos.
        agreement_count: The number of photos on which both annotators agree.
        is_audit_sample: Whether only audit photos are counted. Other photos are not a random
            sample, since suspected label errors get a second annotation.
    """

    kappa: ProportionEstimate
    agreement_count: int
    is_audit_sample: bool


def compute_agreement(snapshot: Snapshot) -> Agreement | None:
    """Compare the first two votes on each photo, or return None if kappa cannot be estimated."""
    pairs = {key: votes[:2] for key, votes in snapshot.binary_votes.items() if len(votes) > 1}
    audit_pairs = [pair for key, pair in pairs.items() if key in snapshot.audit_keys]
    is_audit_sample = len(audit_pairs) >= MIN_DOUBLE_ANNOTATED
    sample = audit_pairs if is_audit_sample else list(pairs.values())
    if len(sample) < MIN_DOUBLE_ANNOTATED or len({vote for pair in sample for vote in pair}) < 2:
        return None
    matrix = confusion_matrix(*zip(*sample, strict=True))
    result = cohens_kappa(matrix)
    kappa = ProportionEstimate(
        result.kappa, max(result.kappa_low, -1), min(result.kappa_upp, 1), len(sample)
    )
    return Agreement(kappa, int(matrix.trace()), is_audit_sample)


def count_exclusions(inputs: Sequence[ExportInput], rows: Sequence[ExportRow]) -> Counter[str]:
    """Count the rows without a label, by reason."""
    return Counter(
        _get_exclusion_reason(export_input)
        for export_input, row in zip(inputs, rows, strict=True)
        if row.label is None
    )


def render_report(
    snapshot: Snapshot,
    round_result: Round,
    inputs: Sequence[ExportInput],
    rows: Sequence[ExportRow],
    annotator_names: Mapping[int, str],
    *,
    title: str,
    studio_version: str,
    language: Language = ENGLISH,
) -> bytes:
    """Render the report as UTF-8 HTML.

    Args:
        snapshot: The project's tasks and annotations.
        round_result: The round whose model labeled the rows.
        inputs: The export's inputs.
        rows: The row of each input.
        annotator_names: The display name of each annotator id.
        title: The project's title.
        studio_version: Label Studio's version.
        language: The report's language.
    """
    assessment, model = assess_table(snapshot, round_result), round_result.model
    versions = {
        "wsmial": version("wsmial"),
        "Label Studio": studio_version,
        "PyTorch": version("torch"),
    }
    if model:
        versions[msg("Features")] = BACKBONES[model.settings.backbone].hub_name
    _, advice = build_stop_advice(snapshot, assessment.finish, msg("This table meets its target."))
    environment = get_template_environment("ls_backend.export", language.code)
    html = environment.get_template(REPORT_FILE_NAME).render(
        title=title,
        date=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        file_count=len(rows),
        exclusions=count_exclusions(inputs, rows),
        label_counts=Counter((row.source, row.label) for row in rows if row.label),
        metric_names=METRIC_NAMES,
        agreement=compute_agreement(snapshot),
        stopping=assessment.finish,
        advice=advice,
        prevalence=assessment.prevalence,
        metrics=assessment.model,
        counts=compute_counts(snapshot, annotator_names),
        model=model if model and model.trusted else None,
        versions=versions,
    )
    return html.encode(errors="replace")


def _get_exclusion_reason(export_input: ExportInput) -> str:
    if export_input.import_problem:
        return msg("could not be imported")
    if consensus := compute_consensus(export_input.annotations):
        if consensus.is_tie:
            return msg("doctors' answers tie")
        if consensus.kind is LabelKind.UNUSABLE:
            return msg("unusable, by a doctor's answer")
        return msg("an answer could not be read")
    if export_input.skipped:
        return msg("skipped, and never answered")
    if export_input.problem:
        return msg("no tongue found") if export_input.size else msg("could not be read")
    return msg("not answered, and no model yet")
