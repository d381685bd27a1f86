"""Reading and writing the JSON records in `.sshnn/`."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from sshnn_components.files import digest_values, read_json, write_bytes, write_text
from sshnn_components.outputs.schema import CaseRecord, ScanEntry

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecordStore[Record: (ScanEntry, CaseRecord)]:
    """One JSON file in `directory` for each record of type `schema`, named after a digest of the record's name."""

    directory: Path
    schema: type[Record]

    def get_path(self, name: str) -> Path:
        """Return the path of the record called `name`."""
        return self.directory / f"{digest_values(name)}.json"

    def read_record(self, name: str) -> Record | None:
        """Return the record called `name`, or None if it is missing or corrupt."""
        return self.read_file(self.get_path(name))

    def read_all_records(self) -> list[Record]:
        """Return all records, sorted by name."""
        records = (self.read_file(path) for path in self.directory.glob("[!.]*.json"))
        return sorted((record for record in records if record), key=lambda record: record.name)

    def write_record(self, record: Record, is_durable: bool = True) -> None:
        """Write `record` atomically. If `is_durable`, it also survives a power failure."""
        # Unlike pydantic's serializer, `json` escapes the surrogates of a path that is not UTF-8.
        text = json.dumps(record.model_dump(), allow_nan=False)
        if is_durable:
            write_bytes(self.get_path(record.name), text.encode())
        else:
            write_text(self.get_path(record.name), text)

    def delete_record(self, name: str) -> None:
        """Delete the record called `name`, if it exists."""
        self.get_path(name).unlink(missing_ok=True)

    def read_file(self, path: Path) -> Record | None:
        try:
            return self.schema.model_validate(read_json(path))
        except FileNotFoundError:
            return None
        except ValueError:
            logger.warning("%s is corrupt, and is ignored.", path)
            return None
