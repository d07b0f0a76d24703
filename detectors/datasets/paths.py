"""Parse directory and file names: their split, and the key that pairs images with annotations.

Paths are `str` throughout the reader: creating a `Path` for each of 100,000 files takes longer than
reading them.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile

PathParts = tuple[str, ...]
SPLIT_NAMES = {
    "train": ("train", "training", "trainval"),
    "val": ("val", "valid", "validate", "validating", "validation", "eval", "evaluation", "dev"),
    "test": ("test", "tests", "testing", "holdout", "heldout"),
}
SPLIT_ALIASES = {word: split for split, words in SPLIT_NAMES.items() for word in words}
AMBIGUOUS_SPLIT = "ambiguous"  # in place of a split, for a name that may be a split or a class
# Without a train directory beside them, these are as likely to be part of a class name.
AMBIGUOUS_TOKENS = frozenset({"valid", "dev"})
NEGATED_VALID = re.compile(r"(?<![a-z])(?:in|un|non|not)[\W_]?valid(?![a-z])", re.IGNORECASE)
# These tokens describe a directory's file type, and do not identify its contents.
GENERIC_TOKENS = frozenset(
    """image images img imgs jpegimages jpg jpeg png photo photos pictures label labels annotation
    annotations ann anns annots instances bbox boxes xml xmls json jsons txt csv yolo voc coco obj
    data dataset set sets split splits list lists imagesets main""".split()  # noqa: SIM905
)
TOKEN_PATTERN = re.compile(r"[^\W\d_]+|\d+")
HYPHENATED_HOLDOUT = re.compile(r"(h[eo]ld)[\W_]?out", re.IGNORECASE)
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# Such as `testdata` and `imagestrain`.
COMPOUND_SPLIT_NAME = re.compile(
    "(?:{0})?({1})(?:{0})?".format("|".join(sorted(GENERIC_TOKENS)), "|".join(SPLIT_ALIASES))
)


def get_parent_directory(path: str) -> str:
    """Return `path` without its last component."""
    return path.rpartition(os.sep)[0]


def get_file_name(path: str) -> str:
    """Return the last component of `path`."""
    return path.rpartition(os.sep)[2]


def get_file_stem(path: str) -> str:
    """Return the last component of `path` without its suffix."""
    stem, dot, suffix = get_file_name(path).rpartition(".")
    return stem if dot else suffix


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or is below it."""
    return path == directory or path.startswith(directory.rstrip(os.sep) + os.sep)


def iter_ancestors(directory: str) -> Iterator[str]:
    """Yield `directory` and then each of its parents."""
    while directory:
        yield directory
        directory = get_parent_directory(directory)


def normalize_file_name(name: str) -> str:
    """Return `name` in a form that compares equal across file systems."""
    # Windows ignores letter case, and macOS stores names in decomposed form (NFD).
    return unicodedata.normalize("NFC", name).casefold()


def split_path(path: str) -> PathParts:
    """Return the components of a POSIX or Windows `path`, without `.` and `..`."""
    return tuple(part for part in path.replace("\\", "/").split("/") if part not in ("", ".", ".."))


@lru_cache(4096)
def extract_name_tokens(name: str) -> PathParts:
    """Return the non-generic tokens of `name`, with canonical splits (`Valid_Images`: `val`)."""
    return tuple(SPLIT_ALIASES.get(word, word) for word in _tokenize_name(name))


def _tokenize_name(name: str) -> list[str]:
    """Return the lower-case words of `name`, without `GENERIC_TOKENS`.

    A compound is divided only where that yields a split word (`TestData`, `catsVal`), so that other
    names stay equal in any letter case.
    """
    name = HYPHENATED_HOLDOUT.sub(r"\1out", unicodedata.normalize("NFC", name))
    tokens = []
    for word in TOKEN_PATTERN.findall(name):
        pieces = [normalize_file_name(piece) for piece in CAMEL_CASE_BOUNDARY.split(word)]
        if compound := COMPOUND_SPLIT_NAME.fullmatch(normalize_file_name(word)):
            tokens.append(compound[1])
        else:
            is_single_word = SPLIT_ALIASES.keys().isdisjoint(pieces)
            tokens += [normalize_file_name(word)] if is_single_word else pieces
    return [token for token in tokens if token not in GENERIC_TOKENS]


def get_directory_key(parts: Iterable[str]) -> PathParts:
    """Return a key that is equal for parallel directories such as `images/day` and `labels/day`."""
    return tuple(" ".join(words) for part in parts if (words := extract_name_tokens(part)))


def find_split_in_name(name: str) -> str | None:
    """Return the split that is a token of `name`, even in `test_tube`, or None."""
    splits = {word for word in extract_name_tokens(name) if word in SPLIT_ALIASES}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def parse_split_name(name: str) -> str | None:
    """Return the split if `name` has no other meaning, as `val2017` or `train_labels`, or None."""
    has_only_split_tokens = all(
        word in SPLIT_ALIASES or word.isdigit() for word in extract_name_tokens(name)
    )
    return find_split_in_name(name) if has_only_split_tokens else None


def infer_directory_splits(directories: Iterable[PathParts]) -> dict[PathParts, str | None]:
    """Return the split of each directory, which may be `AMBIGUOUS_SPLIT` or None.

    The outermost name decides, since a class may be called `train`.
    """
    splits_by_directory: dict[PathParts, str | None] = {}

    def assign_splits(members: Sequence[PathParts], depth: int, parent_split: str | None) -> None:
        children = defaultdict(list)
        for parts in members:
            if len(parts) > depth:
                children[parts[depth]].append(parts)
            else:
                splits_by_directory[parts] = parent_split
        splits_by_name = resolve_sibling_splits(list(children))
        splits = set(splits_by_name.values())
        if (
            parent_split
            and len(children) > 1
            and not (len(splits) > 1 and splits <= SPLIT_NAMES.keys())
        ):
            splits_by_name = dict.fromkeys(children, parent_split)
        for child, descendants in children.items():
            if (split := splits_by_name[child]) and len(children) > 1:
                splits_by_directory.update(dict.fromkeys(descendants, split))
            else:  # a single directory may only wrap the splits, as in training/val
                assign_splits(descendants, depth + 1, parent_split or split)

    assign_splits(list(set(directories)), 0, None)
    return splits_by_directory


def resolve_sibling_splits(names: Sequence[str]) -> dict[str, str | None]:
    """Return the split that each of several sibling directories names, `AMBIGUOUS_SPLIT` or None.

    `cats_test` is a split beside `cats` or `cats_train`, and ambiguous beside `dogs`. `valid` is
    ambiguous beside `invalid`. `test_tube` is a class beside `bus`.
    """
    splits = {name: find_split_in_name(name) for name in names}
    has_train = "train" in splits.values()
    has_negation = any(NEGATED_VALID.search(name) for name in names)
    has_classes = any(extract_name_tokens(name) and not split for name, split in splits.items())

    def get_subject(name: str) -> PathParts:
        return tuple(word for word in extract_name_tokens(name) if word not in SPLIT_ALIASES)

    training_subjects = {
        get_subject(name) for name, split in splits.items() if split in ("train", None)
    }

    def resolve_split(name: str, split: str | None) -> str | None:
        tokens = _tokenize_name(name)
        if has_negation and "valid" in tokens:
            return AMBIGUOUS_SPLIT
        if not split or not has_classes or (get_subject(name) or None) in training_subjects:
            return split
        if not has_train and AMBIGUOUS_TOKENS.intersection(tokens):
            return AMBIGUOUS_SPLIT
        if parse_split_name(name) or {"val", "valid", "validation"}.intersection(tokens):
            return split
        if split == "train" or (tokens[0] == "test" and not has_train):
            return None
        return AMBIGUOUS_SPLIT

    return {name: resolve_split(name, split) for name, split in splits.items()}


def resolve_root_splits(roots: Sequence[PathParts]) -> list[str | None]:
    """Return the split that each root of a merged dataset names, `AMBIGUOUS_SPLIT` or None.

    Below the parent that all share, a root is named by its last name that is not generic
    (`valid` for `valid/images`), or by the split directory around that (`val/cats`).
    """
    levels = zip(*roots, strict=False)
    shared_count = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    names = []
    for parts in roots:
        *parents, name = ["", *(part for part in parts[shared_count:] if extract_name_tokens(part))]
        parent = parents[-1] if parents else ""
        is_split = parse_split_name(parent) and "dev" not in _tokenize_name(parent)
        names.append(parent if is_split else name)
    splits = resolve_sibling_splits(names)
    return [splits[name] for name in names]
