"""Builders of label configs, and of result items as the editor saves them."""

from xml.sax.saxutils import quoteattr

from ls_backend.annotations.parser import parse_annotation


def make_config(*controls):
    return f'<View><Image name="i" value="$photo"/>{"".join(controls)}</View>'


def make_option(word, tag="Choice"):
    """Build an option's XML. If `word` is a tuple, its later elements are nested choices."""
    value, *children = word if isinstance(word, tuple) else (word,)
    return f"<{tag} value={quoteattr(value)}>{''.join(map(make_option, children))}</{tag}>"


def make_choices(name, *words, tag="Choices", attributes=""):
    options = "".join(make_option(word, "Label" if "Labels" in tag else "Choice") for word in words)
    return f'<{tag} name={quoteattr(name)} toName="i" {attributes}>{options}</{tag}>'


def make_rectangle_labels(name, *words):
    return make_choices(name, *words, tag="RectangleLabels")


def make_item(name, **value):
    return {"from_name": name, "to_name": "i", "value": value}


def make_choice_item(name, *words):
    return make_item(name, choices=list(words))


def make_rectangle_item(name, region_id="a", **value):
    item = make_item(name, x=10, y=20, width=40, height=30, **value)
    return item | {"id": region_id, "origin": "manual"}


def make_annotation(schema, *items, **fields):
    return parse_annotation({"result": list(items), **fields}, schema)


def parse_label_text(schema, *items):
    """Return the grade of a result's label, or else its kind."""
    annotation = make_annotation(schema, *items)
    return annotation.grade or annotation.kind.value
