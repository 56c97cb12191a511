"""What the words in a table mean: numbers as people spell them, labels, and the usual column names."""

import difflib
import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "<na>"))

# In order of preference.
LABEL_NAMES = (
    *("label", "labels", "class", "malware", "is_malware", "ismalware", "malicious", "is_malicious"),
    *("classification", "ground_truth", "verdict", "legitimate", "benign", "is_benign"),
)
WEAK_LABEL_NAMES = ("target", "y", "category", "type", "attack", "result")  # labels only if the cells agree
INVERTED_NAMES = ("legitimate", "benign", "is_benign")
FAMILY_NAMES = ("family", "malware_family", "family_name", "avclass", "malware_type")
ID_NAMES = (
    *("sha256", "sha_256", "sha1", "sha_1", "md5", "hash", "name", "filename", "file", "path", "filepath"),
    *("sample", "id", "uuid", "index", "unnamed_0", "row", "pid"),
)
DIGEST = re.compile(r"(?:[0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}|[0-9a-f]{128})(?:\.\w+)?", re.IGNORECASE)

BENIGN_WORDS = frozenset(
    ("benign", "goodware", "good", "clean", "normal", "legitimate", "legit", "safe", "harmless", "baseline")
)
MALICIOUS_WORDS = frozenset(
    (
        *("malware", "malicious", "bad", "attack", "infected", "anomaly", "anomalous", "abnormal", "virus"),
        *("trojan", "worm", "worms", "ransomware", "spyware", "adware", "backdoor", "downloader", "dropper"),
    )
)
_TRUTH = dict.fromkeys(("true", "yes", "y", "t"), 1) | dict.fromkeys(("false", "no", "n", "f"), 0)

_SPACED = re.compile(r"[-+]?\d{1,3}(?:[ '\u2019\xa0\u202f]\d{3})+(?:[.,]\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+)?")
_DECIMAL_POINT = re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?(?:[eE][-+]?\d+)?")


def column_key(name: str) -> str:
    """A column's name without its case, padding and punctuation."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def number(word: str, decimal_comma: bool = False) -> float | None:
    """The word's value: NaN if it marks a missing one, and None if it is text."""
    word = word.replace("\u2212", "-")
    if _SPACED.fullmatch(word):
        word = re.sub(r"[^-+\d.,]", "", word)
    if "," in word or (decimal_comma and "." in word):
        comma, point = _DECIMAL_COMMA.fullmatch(word), _DECIMAL_POINT.fullmatch(word)
        if comma and (decimal_comma or not point):
            word = word.replace(".", "").replace(",", ".")
        elif point:
            word = word.replace(",", "")
    try:
        return float(int(word, 16) if word[:2] in ("0x", "0X") else word)
    except ValueError, OverflowError:
        lower = word.lower()
        return math.nan if lower in MISSING else {"true": 1.0, "false": 0.0}.get(lower)


def numbers(words: Sequence[str]) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]:
    """Each word's value, whether it is text, and whether it is a 1,234 that the others do not explain."""
    unclear = np.zeros(len(words), bool)
    decimal_comma = False
    if any("," in word for word in words):
        comma = np.array([bool(_DECIMAL_COMMA.fullmatch(word)) for word in words])
        point = np.array([bool(_DECIMAL_POINT.fullmatch(word)) for word in words])
        commas, points = (comma & ~point).any(), (point & ~comma).any()
        decimal_comma = commas and not points
        if commas == points:
            unclear = comma & point & np.array(["," in word for word in words])
    values = [number(word, decimal_comma) for word in words]
    return np.array(values, np.float64), np.array([value is None for value in values]), unclear


def label_meanings(words: Sequence[str], column: str) -> list[bool | None]:
    """Whether each distinct word of a label column says malicious. None where that cannot be told."""
    keys = [column_key(word) for word in words]
    names_classes = not BENIGN_WORDS.isdisjoint(keys)  # beside "benign", any other name is a kind of malware

    def meaning(word: str, key: str) -> bool | None:
        if key in BENIGN_WORDS or key in MALICIOUS_WORDS:
            return key in MALICIOUS_WORDS
        value = _TRUTH.get(key, number(word))
        if value in (0, 1):
            return bool(value) != (column in INVERTED_NAMES)
        return True if names_classes and value is None and _may_name_malware(word, key) else None

    return list(map(meaning, words, keys, strict=True))


def _may_name_malware(word: str, key: str) -> bool:
    """Not a slip of the pen for benign, a denial such as non-malicious, or a mark for no label."""
    parts = set(key.split("_"))
    if parts & {"not", "non", "no", "unknown", "unlabeled", "unlabelled", *BENIGN_WORDS} or "benign" in key:
        return False
    plain = re.fullmatch(r"[\w .:/!+-]+", word, re.ASCII)
    return bool(plain) and not difflib.get_close_matches(
        key, ("benign", "goodware", "normal", "clean"), 1, 0.8
    )
