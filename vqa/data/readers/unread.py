"""Files that look like questions and were not read, each with the reason."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from vqa.data.readers import rows, table
from vqa.data.readers.source import head
from vqa.runtime.errors import VqaError, some

_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz", ".7z", ".rar")
_OPAQUE = (
    *_PACKED,
    *(".xml", ".yaml", ".yml", ".pkl", ".pickle", ".arrow", ".feather", ".h5", ".db", ".sqlite"),
    *(".tab", ".psv", ".dat", ".md", ".doc", ".docx", ".pdf"),
)
SUFFIXES = (*_SPREADSHEETS, *_OPAQUE)
_MOST_LOOKS = 50  # among a folder's text and JSON files, of which there may be one for each picture
_NAME = re.compile(r"question|(?<![a-z])v?qa(?![a-z])", re.IGNORECASE)
_COLUMN = re.compile(
    r"(?:\w+_)?(?:questions?|query|queries|qa_pairs|qas?|conversations)(?:_text|_en)?|q|ques|answers?"
)
_SAVE = "Save it as CSV, TSV, JSON Lines or Parquet, with the columns image, question and answer."


def _reason(file: Path) -> str | None:
    suffix, named = file.suffix.lower(), bool(_NAME.search(file.name))
    if suffix in _SPREADSHEETS:
        return f"Spreadsheets are not read. {_SAVE}"
    if suffix in _OPAQUE:
        packed = suffix in _PACKED
        wanted = named or (packed and Path(file.stem).suffix.lower() in rows.SUFFIXES)
        return (
            ("It is packed. Unpack it." if packed else f"Its format is not read. {_SAVE}") if wanted else None
        )
    if suffix == ".json" or (suffix in (".jsonl", ".ndjson") and head(file).lstrip().startswith("[")):
        keys = set(map(rows.column, re.findall(r'"([^"]{1,30})"\s*:', head(file))))
        if {"annotations", "question_id"} <= keys:
            return "It holds VQA annotations, and no questions file goes with it. Name the two alike."
        if {"format_version", "best_epoch", "question_pooling"} & keys or file.name == "vocabulary.json":
            return None  # the record of a run
        if {"questions", "question_id", "image_id"} <= keys and not {"answer", "answers"} & keys:
            return "It holds VQA questions to train on, and no annotations file goes with it. Name the two alike."
        wanted = named or any(map(_COLUMN.fullmatch, keys)) or bool(re.search(r'[?\uff1f]"', head(file)))
        return f"This form of JSON is not read. {_SAVE}" if wanted else None
    if table.is_predictions(file):
        return "It is the output of vqa predict. To train on it all the same, pass it as --questions."
    for names in rows.headers(file):
        if {"image", "question"} <= names:
            return rows.obstacle(file) or (
                "A .txt table is read only on request. Pass it as --questions, or rename it to .tsv or .csv."
            )
        if len(names) > 1 and "accuracy" not in names and any(map(_COLUMN.fullmatch, names)):
            lacking = " or ".join(sorted({"image", "question"} - names))
            return f"It has no column called {lacking}, only {some(sorted(names), 9)}. Rename one."
    lines = [line for line in head(file).splitlines() if line.strip()] if suffix != ".parquet" else []
    asks = lines and 3 * sum(bool(re.search(r"\?(?!\w)|\uff1f", line)) for line in lines) >= len(lines)
    return f"It has no header line with the columns image and question. {_SAVE}" if named or asks else None


def explain(files: Iterable[Path]) -> dict[str, str]:
    reasons = {}
    looks: Counter[tuple[Path, str]] = Counter()
    for file in files:
        looks[kind := (file.parent, file.suffix)] += 1
        if file.suffix in (".txt", ".json") and looks[kind] > _MOST_LOOKS and not _NAME.search(file.name):
            continue
        try:
            reason = _reason(file)
        except (OSError, VqaError) as error:
            reason = f"It cannot be opened: {error}."
        if reason:
            reasons[str(file)] = reason
    return reasons
