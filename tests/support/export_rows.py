"""Inputs for tests of the export's rows and files."""

from ls_backend.annotations.types import Annotation
from ls_backend.label_config.schema import parse_schema
from tests.support.forms import make_choices, make_config
from wsmial_core.boxes import Box, BoxSource, SourcedBox
from wsmial_core.labels.vocabulary import Label, LabelKind
from wsmial_core.model import Prediction

GRADED_SCHEMA = parse_schema(
    make_config(make_choices("齿痕", "无", "轻度", "重度"), make_choices("grade", "thin", "thick"))
)
ANNOTATOR_NAMES = {1: "Li", 2: "li"}
LEFT_BOX, RIGHT_BOX = Box(0, 0.5, 0.25, 0.75), Box(0.75, 0.5, 1, 0.75)
MARKED_PREDICTION = Prediction(marked=True, probability=0.91, boxes=(LEFT_BOX,), grade="severe")


def make_vote(annotator_id, kind, *, grade=None, drawn=(), accepted=(), **fields):
    """Return an annotation whose id is that of its annotator."""
    boxes = (
        *(SourcedBox(box, BoxSource.PERSON) for box in drawn),
        *(SourcedBox(box, BoxSource.ACCEPTED) for box in accepted),
    )
    label = Label(LabelKind(kind), grade)
    return Annotation(annotator_id, label, annotator_id=annotator_id, boxes=boxes, **fields)
