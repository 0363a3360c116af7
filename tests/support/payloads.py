"""Label Studio's JSON for the default label config."""

MARKED, UNMARKED = "Tooth-marked", "Not tooth-marked"


def make_choice_result(marked, name="label", to="image", words=(UNMARKED, MARKED)):
    value = {"choices": [words[marked]]}
    return [{"from_name": name, "to_name": to, "type": "choices", "value": value}]


def make_annotation_json(number, result, **fields):
    """`number` is the id of both the annotation and its annotator."""
    return {
        "id": number,
        "result": result,
        "completed_by": number,
        "created_at": "2027-01-04T10:00:00Z",
        "updated_at": "2027-01-04T10:00:00Z",
        "was_cancelled": False,
        "parent_prediction": 1,
        "updated_by": 1,
        **fields,
    }
