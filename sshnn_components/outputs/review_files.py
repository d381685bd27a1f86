"""The files that the offline review page loads. They are scripts, since a page on disk can read nothing else."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sshnn_components.files import digest_values, write_text

REVIEW_DIRECTORY = "review"


def get_review_id(name: str) -> str:
    """Return the ID of the case or scan `name` in the review page's URLs and file names."""
    return digest_values(name)[:16]


def get_sprite_sheet_key(scan_name: str) -> str:
    """Return the key of the sprite sheet of `scan_name`. Its prefix is part of the stored format."""
    return f"films/{get_review_id(scan_name)}"


def get_case_key(case_name: str) -> str:
    """Return the key of the details of `case_name`."""
    return f"cases/{get_review_id(case_name)}"


@dataclass(frozen=True)
class ReviewFiles:
    """The review/ subdirectory of `output_directory`."""

    output_directory: Path

    def get_path(self, key: str) -> Path:
        """Return the path of the script with `key`."""
        return self.output_directory / REVIEW_DIRECTORY / f"{key}.js"

    def write_script(self, key: str, content: Any) -> None:
        """Write the script that delivers `content` as `key`. `<` is escaped, so that a page can also embed it."""
        text = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
        write_text(self.get_path(key), f'deliver("{key}",{text});\n')

    def remove_other_cases(self, keys: set[str]) -> None:
        """Delete the details of every case whose key is not in `keys`."""
        for path in (self.output_directory / REVIEW_DIRECTORY).glob("cases/*.js"):
            if f"cases/{path.stem}" not in keys:
                path.unlink()
