"""Streams the XML members of a zipped workbook in bounded time and memory.

The workbook libraries do not allow that: calamine allocates the rectangle up to the farthest cell
and omits number formats, and openpyxl's streaming mode omits merged cells.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from xml.parsers import expat
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from wsmial_core.labels.spreadsheets.sheet import build_size_error
from wsmial_core.messages import msg

type Event = tuple[str, dict[str, str], str]
"""A tag's local name, its attributes, and the text before it. An end tag's name starts with "/"."""

_MAX_UNPACKED_BYTES = 100_000_000
# A cell of an .xlsx file has two elements and up to three attributes.
_MAX_NODE_COUNT = 2_000_000
_MAX_DEPTH = 100
_CHUNK_BYTES = 65_536
# Expat buffers a whole tag, and so allocates all of its attributes before they can be counted.
_MAX_CHUNKS_PER_EVENT = 32


class XmlArchive:
    """Parses the members of a ZIP archive. The limits apply to the sum of all that it parses."""

    def __init__(self, file: Path, archive: ZipFile) -> None:
        self._file, self._archive = file, archive
        # Some writers use other separators or another case in the references to a member.
        self._members = {
            member.filename.replace("\\", "/").lower(): member for member in archive.infolist()
        }
        self._byte_count = self._node_count = 0

    def has_member(self, name: str) -> bool:
        """Return whether the archive has the member `name`."""
        return name.lower() in self._members

    def iterate_events(self, name: str) -> Iterator[Event]:
        """Yield an event for each start tag and end tag of the member `name`.

        Raises:
            WsmialError: The archive exceeds a limit.
            ValueError: The member is missing, or has a structure that no workbook has.
        """
        if not (member := self._members.get(name.lower())):
            raise ValueError(f"{name} is missing")
        # `zipfile` bounds the output of a read for these methods only.
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise ValueError(f"{name} has the compression method {member.compress_type}")
        self._byte_count += member.file_size
        if self._byte_count > _MAX_UNPACKED_BYTES:
            excess = msg("over {limit} MB when unpacked", limit=_MAX_UNPACKED_BYTES // 10**6)
            raise build_size_error(self._file, excess)
        events: list[Event] = []
        parser, pending_chunk_count = self._create_parser(events), 0
        with self._archive.open(member) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                parser.Parse(chunk)
                pending_chunk_count = 0 if events else pending_chunk_count + 1
                if pending_chunk_count > _MAX_CHUNKS_PER_EVENT:
                    raise build_size_error(self._file, msg("too much text"))
                if self._node_count > _MAX_NODE_COUNT:
                    raise build_size_error(self._file, msg("too many cells"))
                yield from events
                events.clear()
        parser.Parse(b"", True)
        yield from events

    def _create_parser(self, events: list[Event]) -> expat.XMLParserType:
        """Create a parser that appends to `events`."""
        texts: list[str] = []
        end_tags: list[str] = []
        no_attributes: dict[str, str] = {}

        def handle_start(tag: str, attributes: dict[str, str]) -> None:
            local_name = tag.rpartition(":")[2]
            events.append((local_name, attributes, "".join(texts)))
            texts.clear()
            end_tags.append(f"/{local_name}")
            self._node_count += 1 + len(attributes)
            if len(end_tags) > _MAX_DEPTH:
                raise ValueError(f"its XML is nested over {_MAX_DEPTH} levels deep")

        def handle_end(_: str) -> None:
            events.append((end_tags.pop(), no_attributes, "".join(texts)))
            texts.clear()

        def reject_doctype(*_: object) -> NoReturn:
            raise ValueError("its XML has a DOCTYPE, whose entities can expand without limit")

        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = handle_start, handle_end
        parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = texts.append, reject_doctype
        return parser


def skip_element(events: Iterator[Event]) -> None:
    """Consume `events` through the end tag of the element whose start tag was the last event."""
    depth = 1
    while depth:
        depth += -1 if next(events)[0].startswith("/") else 1
