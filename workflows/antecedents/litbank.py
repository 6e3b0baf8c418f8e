"""Read LitBank's mentions (Bamman, Lewke and Mansoor, 2020; CC BY 4.0), and compute pair features."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

MENTION_TYPES = ("PROP", "NOM", "PRON")  # Proper names, common noun phrases and pronouns.
PRONOUNS = {
    "he": "he him his himself",
    "she": "she her hers herself",
    "it": "it its itself",
    "they": "they them their theirs themselves",
    "i": "i me my mine myself",
    "we": "we us our ours ourselves",
    "you": "you your yours yourself yourselves thou thee thy",
}
GENDERED_NOUNS = {
    "he": "mr. mr sir lord king man father son brother husband boy gentleman uncle master",
    "she": "mrs. mrs miss lady queen woman mother daughter sister wife girl aunt madame",
}
_PRONOUN_CLASSES = {token: pronoun for pronoun, tokens in PRONOUNS.items() for token in tokens.split()}
_NOUN_CLASSES = {token: pronoun for pronoun, tokens in GENDERED_NOUNS.items() for token in tokens.split()}
_POSTMODIFIER_STARTS = {"of", "who", "which", "that", "whose", "whom", "with", "in", "at", "on", "from", ","}
MENTION_DISTANCE_BINS = [2, 3, 4, 6, 9, 17, 33, 65]
SENTENCE_DISTANCE_BINS = [1, 2, 4]
# The number of values of each categorical feature of a pair, in the order of `_parse_annotations`.
CATEGORY_COUNTS = (9, 3, len(MENTION_DISTANCE_BINS) + 1, len(SENTENCE_DISTANCE_BINS) + 1, 3, 2)


class AnnotatedText(NamedTuple):
    """The mentions of one document, in reading order."""

    clusters: np.ndarray  # The true cluster label of each mention.
    is_proper: np.ndarray
    string_ids: np.ndarray  # Equal for mentions with the same tokens.
    pair_features: np.ndarray  # One row for each pair (j, i) with i < j, sorted by j and then by i.


def _find_head(tokens: list[str]) -> str:
    """Return the head word of a mention: its last token before any postmodifier."""
    for index in range(1, len(tokens)):
        if tokens[index] in _POSTMODIFIER_STARTS:
            return tokens[index - 1]
    return tokens[-1]


def _infer_pronoun_class(tokens: list[str], mention_type: str) -> str:
    """Return the key of `PRONOUNS` that agrees with a mention, or an empty string if that is unknown."""
    if mention_type == "PRON":
        return _PRONOUN_CLASSES.get(tokens[0], "")
    head = _find_head(tokens)
    gendered_class = _NOUN_CLASSES.get(tokens[0]) or _NOUN_CLASSES.get(head)
    if gendered_class:
        return gendered_class
    is_plural = mention_type == "NOM" and head.endswith(("s", "men", "people", "children"))
    return "they" if is_plural else ""


def _parse_annotations(annotations: str) -> AnnotatedText:
    """Parse the tab-separated content of one .ann file."""
    rows = [line.split("\t") for line in annotations.splitlines()]
    entity_ids = {row[1]: row[2] for row in rows if row[0] == "COREF"}
    # Columns of a mention: 1 ID, 2 sentence, 3 first token, 5 last token, 6 text, 8 type.
    mentions = [row for row in rows if row[0] == "MENTION"]
    mentions.sort(key=lambda row: (int(row[2]), int(row[3]), -int(row[5])))
    token_lists = [row[6].lower().split() for row in mentions]
    types = np.array([MENTION_TYPES.index(row[8]) for row in mentions])
    sentences, starts, stops = (np.array([int(row[column]) for row in mentions]) for column in (2, 3, 5))
    string_ids = pd.factorize(np.array([" ".join(tokens) for tokens in token_lists]))[0]
    head_ids = pd.factorize(np.array([_find_head(tokens) for tokens in token_lists]))[0]
    pronoun_classes = [
        _infer_pronoun_class(tokens, row[8]) for tokens, row in zip(token_lists, mentions, strict=True)
    ]
    class_ids = np.array([["", *PRONOUNS].index(name) for name in pronoun_classes])

    later, earlier = np.tril_indices(len(mentions), -1)
    has_classes = (class_ids[later] > 0) & (class_ids[earlier] > 0)
    features = {
        "types": 3 * types[later] + types[earlier],
        "match": np.where(string_ids[later] == string_ids[earlier], 2, head_ids[later] == head_ids[earlier]),
        "mention distance": np.digitize(later - earlier, MENTION_DISTANCE_BINS),
        "sentence distance": np.digitize(sentences[later] - sentences[earlier], SENTENCE_DISTANCE_BINS),
        "agreement": has_classes * (1 + (class_ids[later] == class_ids[earlier])),
        "nested": (sentences[later] == sentences[earlier]) & (starts[later] <= stops[earlier]),
    }
    clusters = pd.factorize(np.array([entity_ids.get(row[1], row[1]) for row in mentions]))[0]
    pair_features = np.column_stack(list(features.values())).astype(np.int8)
    return AnnotatedText(clusters, types == 0, string_ids, pair_features)


def build_feature_matrix() -> np.ndarray:
    """Return one row for each pair code: each feature one-hot encoded, crossed with the two mention types."""
    types, *features = np.indices(CATEGORY_COUNTS).reshape(len(CATEGORY_COUNTS), -1)
    indicators = [
        np.eye(9 * count)[types * count + feature]
        for feature, count in zip(features, CATEGORY_COUNTS[1:], strict=True)
    ]
    return np.hstack(indicators)


def encode_pairs(text: AnnotatedText) -> np.ndarray:
    """Return the code of each pair of mentions, which is its row in `build_feature_matrix()`."""
    return np.ravel_multi_index(text.pair_features.T, CATEGORY_COUNTS).astype(np.int16)


def read_archive(file: Path) -> list[AnnotatedText]:
    """Parse all .ann files in a zip archive, in the order of their names."""
    with zipfile.ZipFile(file) as archive:
        names = [name for name in sorted(archive.namelist()) if name.endswith(".ann")]
        return [_parse_annotations(archive.read(name).decode()) for name in names]
