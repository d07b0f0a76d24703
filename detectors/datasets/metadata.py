"""Step 2 of reading: parse descriptors (data.yaml, obj.data) and class lists."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    ImageRecord,
    ParsedAnnotations,
    parse_class_name,
    parse_float,
)
from detectors.datasets.formats.yolo import ROW_PATTERN
from detectors.datasets.parsing import detect_delimiter, iter_csv_rows, read_file_prefix, read_lines
from detectors.datasets.paths import (
    SPLIT_ALIASES,
    get_file_name,
    get_parent_directory,
    iter_ancestors,
    parse_split_name,
    split_path,
)
from detectors.errors import DataError
from detectors.files import read_json, read_text
from detectors.problems import Problem, ProblemCode

YAML_SUFFIXES = ".yaml", ".yml"
DESCRIPTOR_SUFFIXES = *YAML_SUFFIXES, ".data"
SPLIT_KEYS = SPLIT_ALIASES.keys() - {"trainval"}  # that is the union of two other keys
DESCRIPTOR_KEY_PATTERN = re.compile(
    rb"""(?:^|[{,])\W*(?:names|train)["']?[ \t]*[:=]""", re.MULTILINE
)
CLASS_LIST_PATTERN = re.compile(
    r".*\.names|.*classes\.txt|(?:class_?)?names\.txt|labels\.txt|label_list\.txt|_darknet\.labels"
    r"|notes\.json|class(?:es|_?map\w*|_?names)\.csv|.*class[-_]descriptions.*\.csv",
    re.IGNORECASE,
)
MAX_PARENT_LEVELS = 2  # searched for metadata above a partial root such as labels/train
MAX_UNNAMED_CLASSES = 10_000
# LabelMe's and KITTI's names for regions that are not objects.
BACKGROUND_CLASS_NAMES = frozenset({"_background_", "__background__"})
IGNORE_REGION_NAMES = frozenset({"__ignore__", "DontCare"})
IGNORED_CLASS_NAMES = BACKGROUND_CLASS_NAMES | IGNORE_REGION_NAMES


class ClassList(NamedTuple):
    """The class names in one file."""

    file: str
    names: dict[int | str, str]  # by id; Open Images' ids are text
    directory: str  # it applies to the annotation files below this directory


@dataclass(frozen=True)
class DatasetDescriptor:
    """A parsed data.yaml or obj.data. Its paths are unresolved, and may not exist here."""

    file: str
    classes: ClassList | None
    splits: dict[str, list[str]]  # by the key as written, such as `valid`
    base_path: str  # the base of the split paths, relative to `directory`
    has_keypoints: bool

    @property
    def directory(self) -> str:
        """The directory that contains the descriptor file."""
        return get_parent_directory(self.file)

    def resolve_path(self, entry: str) -> Path | None:
        """Return the absolute path for the descriptor's `entry`, or None if it does not exist."""
        for base in (self.base_path, ""):
            path = Path(self.directory, Path(base).expanduser(), entry.replace("\\", "/"))
            if is_existing_path(path):
                return to_absolute_path(path)
        return None

    def list_root_directories(self) -> list[Path]:
        """Return the directories to index: the base directory and any split paths outside it."""
        base_directory = self.resolve_path("") or Path(self.directory)
        roots: list[Path] = []
        for entry in (entry for entries in self.splits.values() for entry in entries):
            if not (path := self.resolve_path(entry)):
                if base_directory != Path(self.directory) or not roots:
                    roots.append(base_directory)
            elif path.is_relative_to(base_directory):
                roots.append(base_directory)
            elif path.is_file():
                roots.append(path.parent)
            else:
                roots += [path, *filter(is_existing_path, _iter_label_directories(path))]
        roots = list(dict.fromkeys(roots or [base_directory]))
        return [root for root in roots if not any(other in root.parents for other in roots)]


@dataclass(frozen=True)
class DatasetMetadata:
    """A dataset's descriptors and class list files. `explicit_class_list` overrides the others."""

    descriptors: Sequence[DatasetDescriptor]
    class_files: Sequence[str]
    explicit_class_list: ClassList | None


def find_metadata(
    file_index: FileIndex, root_descriptor: DatasetDescriptor | None, names: Path | None
) -> DatasetMetadata:
    """Find the descriptors and class list files of a dataset.

    Args:
        file_index: the dataset's files.
        root_descriptor: the descriptor that `dataset.root` selects, if any.
        names: the value of `dataset.names`.
    """
    files = file_index.list_files(
        ".txt", ".names", ".labels", ".json", ".csv", *DESCRIPTOR_SUFFIXES
    )
    root = Path(file_index.label_root)
    is_partial_root = file_index.label_root != file_index.image_root or parse_split_name(root.name)
    if is_partial_root and not root_descriptor:
        parent_files = (
            path
            for level in (root, *root.parents[:MAX_PARENT_LEVELS])
            for path in level.glob("[!.]*.*")
        )
        files = list(dict.fromkeys([*files, *sorted(map(str, parent_files))]))
    class_files = [
        path
        for path in files
        if CLASS_LIST_PATTERN.fullmatch(get_file_name(path)) and _is_class_list(path)
    ]
    if root_descriptor:
        descriptors = [root_descriptor]
    else:
        candidates = (path for path in files if path.lower().endswith(DESCRIPTOR_SUFFIXES))
        descriptors = list(filter(None, map(read_descriptor, candidates)))
    explicit_class_list = root_descriptor.classes if root_descriptor else None
    if names:
        explicit_class_list = read_class_list(str(names))
    return DatasetMetadata(descriptors, class_files, explicit_class_list)


def read_descriptor(path: str) -> DatasetDescriptor | None:
    """Parse the descriptor at `path`. Return None for another type of file, such as a config."""
    if not DESCRIPTOR_KEY_PATTERN.search(read_file_prefix(path)):
        return None
    content = _read_yaml(path) if path.lower().endswith(YAML_SUFFIXES) else _read_darknet_data(path)
    splits: dict[str, list[str]] = {}
    for key, value in content.items():
        paths = [
            str(item)
            for item in (value if isinstance(value, list) else [value])
            if _is_non_null_string(item)
        ]
        if paths and key.lower() in SPLIT_KEYS:
            splits[key] = paths
    classes = _parse_descriptor_classes(content, path)
    if not classes and not {"train", "val"} <= {SPLIT_ALIASES[key.lower()] for key in splits}:
        return None
    base = content["path"] if _is_non_null_string(content.get("path")) else ""
    return DatasetDescriptor(path, classes, splits, base, "kpt_shape" in content)


def read_class_list(path: str) -> ClassList:
    """Parse the class names in the descriptor, JSON, CSV or text file at `path`."""
    names: dict[int | str, str]
    if path.lower().endswith(DESCRIPTOR_SUFFIXES):
        if not (descriptor := read_descriptor(path)) or not descriptor.classes:
            raise DataError(f"{path}: names must be a list, or ids with their names")
        return descriptor.classes
    if path.lower().endswith(".json"):
        names = _index_names_by_id(_read_categories(path), path)
    elif path.lower().endswith(".csv"):
        names = _read_class_csv(path)
    else:
        names = _index_names_by_id(
            list(enumerate(line for _, line in read_lines(path, skip_comments=False))), path
        )
    return ClassList(path, names, get_parent_directory(path))


def to_absolute_path(path: Path) -> Path:
    """Return `path` as an absolute path, resolving symlinks only if it contains `..`."""
    return path.resolve() if ".." in path.parts else path.absolute()


def is_existing_path(path: Path) -> bool:
    """Return whether `path` exists; False if it is not a valid path."""
    try:
        return path.exists()
    except OSError:  # text from a file may be too long for a path
        return False


def _is_class_list(path: str) -> bool:
    """Return False for a file that is only named like a class list, such as yoga_classes.txt."""
    text = read_file_prefix(path)
    if path.lower().endswith(".json"):
        return b'"categories"' in text and b'"images"' not in text
    return (
        bool(text.strip())
        and not ROW_PATTERN.search(text)
        and not re.search(rb"\d,\s*\d+,\s*\d", text)
    )


def _is_non_null_string(value: object) -> bool:
    return isinstance(value, str) and value not in ("", "null", "~", "None")


class _UniqueKeyLoader(yaml.BaseLoader):
    """A YAML loader that rejects a repeated key, of which PyYAML would keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = [(key.start_mark.line + 1, key.value) for key, _ in node.value]
        _check_unique_keys(keys, self.name)
        return mapping


def _check_unique_keys(keys: Sequence[tuple[int, str]], path: str) -> None:
    """Raise `DataError` if a key occurs twice among the (line number, key) pairs in `keys`."""
    first_lines: dict[str, int] = {}
    for line_number, key in keys:
        if key in first_lines:
            raise DataError(
                f"{path}, line {line_number}: the key {key!r:.60} is already set on line "
                f"{first_lines[key]}; expected each key once. Remove one of them"
            )
        first_lines[key] = line_number


def _read_yaml(path: str) -> dict[str, Any]:
    """Parse YAML with every scalar as a string, which preserves class names like `no` or `007`."""
    try:
        loader = _UniqueKeyLoader(read_text(path))
        loader.name = path
        content = loader.get_single_data()
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    return content if isinstance(content, dict) else {}


def _read_darknet_data(path: str) -> dict[str, Any]:
    """Parse the `key = value` lines of a Darknet .data file."""
    rows = [(number, *line.partition("=")) for number, line in read_lines(path)]
    entries = [(number, key.strip().lower(), value) for number, key, sign, value in rows if sign]
    _check_unique_keys([(number, key) for number, key, _ in entries], path)
    content = {key: value.strip() for _, key, value in entries}
    content.pop("eval", None)  # Darknet's name of the metric, not a split
    return content | ({"nc": content["classes"]} if "classes" in content else {})


def _parse_descriptor_classes(content: dict[str, Any], path: str) -> ClassList | None:
    """Return the classes that a descriptor's `names` lists or refers to, or None."""
    if isinstance(names := content.get("names"), list | dict):
        pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
        classes = ClassList(path, _index_names_by_id(pairs, path), get_parent_directory(path))
    elif _is_non_null_string(names):
        parts = split_path(str(names))
        suffix_paths = (
            Path(get_parent_directory(path), *parts[start:]) for start in range(len(parts))
        )
        file = next(
            filter(is_existing_path, [Path(get_parent_directory(path), str(names)), *suffix_paths]),
            None,
        )
        if not file or file.suffix.lower() in DESCRIPTOR_SUFFIXES:
            if path.lower().endswith(YAML_SUFFIXES):
                raise DataError(f"{path}: names must be a list, or ids with their names")
            return None
        classes = read_class_list(str(to_absolute_path(file)))._replace(
            directory=get_parent_directory(path)
        )
    else:
        return None
    if "nc" in content and parse_float(content["nc"], "nc", path) != len(classes.names):
        raise DataError(
            f"{path} has nc: {content['nc']} but {len(classes.names)} names; correct one"
        )
    return classes


def _read_categories(path: str) -> list[tuple[Any, Any]]:
    """Return the (id, name) of each entry under "categories" in the JSON file at `path`."""
    try:
        return [(category["id"], category["name"]) for category in read_json(path)["categories"]]
    except (LookupError, TypeError) as error:
        raise DataError(f'{path} needs "categories", each with an id and a name') from error


def _read_class_csv(path: str) -> dict[int | str, str]:
    """Parse RetinaNet's `name,id` rows in either order, or Open Images' `/m/01g317,Person`."""
    text = read_text(path)
    rows = iter_csv_rows(text.splitlines(), detect_delimiter(text), path)
    pairs = [(row[0], row[1]) for _, row in rows if len(row) > 1 and row[0] and row[1]]
    if names_by_mid := {
        key: parse_class_name(name, path) for key, name in pairs if key.startswith("/")
    }:
        return dict(names_by_mid.items())
    if sum(pair[1][0].isdigit() for pair in pairs) >= sum(pair[0][0].isdigit() for pair in pairs):
        pairs = [(key, name) for name, key in pairs]
    return _index_names_by_id([(key, name) for key, name in pairs if key[0].isdigit()], path)


def _index_names_by_id(pairs: Sequence[tuple[Any, Any]], path: str) -> dict[int | str, str]:
    """Validate the (id, name) `pairs` from the file at `path`, and return them sorted by id."""
    names: dict[int, str] = {}
    for key, value in pairs:
        name = parse_class_name(value, path)
        if names.setdefault(int(parse_float(key, "a class id", path)), name) != name:
            raise DataError(f"{path} gives two classes the id {key}; correct one")
    return dict(sorted(names.items()))


def _iter_label_directories(images: Path) -> Iterator[Path]:
    """Yield the path `images` with its last `images` component replaced by `labels`, if any."""
    for index in reversed(range(len(images.parts))):
        if images.parts[index].lower() == "images":
            yield Path(*images.parts[:index], "labels", *images.parts[index + 1 :])
            return


def resolve_class_names(
    annotations: ParsedAnnotations, metadata: DatasetMetadata, *, has_ids: bool
) -> None:
    """Replace class ids with names, and set `annotations.class_names`.

    Declared classes keep their order, and are followed by the remaining ones in sorted order.
    `has_ids` is whether the annotation format uses class ids.
    """
    used_names = {item.name for record in annotations.records for item in record.objects}
    class_lists = _select_class_lists(annotations, metadata, has_ids=has_ids)
    names = _merge_class_lists(class_lists)
    indexed_names = [name for key, name in names.items() if isinstance(key, int)]
    if class_lists:
        annotations.decisions.append(f"class names from {class_lists[0].file}")
        # A CSV file has class ids as text.
        if metadata.explicit_class_list and used_names.isdisjoint(names.values()):
            names |= {str(key): name for key, name in names.items()}
    elif ids := [
        name for name in used_names if isinstance(name, int) and name < MAX_UNNAMED_CLASSES
    ]:
        names = {label: str(label) for label in range(max(ids) + 1)}
        indexed_names = list(names.values())
        annotations.problems.append(
            Problem(ProblemCode.UNNAMED_CLASSES, annotations.records[0].label_file)
        )

    if any(
        isinstance(name, int) or name in names or name in IGNORED_CLASS_NAMES for name in used_names
    ):
        for record in annotations.records:
            try:
                _assign_class_names(record, names, class_lists, annotations)
            except DataError as error:
                record.objects, record.error = [], str(error)
        used_names = {item.name for record in annotations.records for item in record.objects}
    ordered_names = [*annotations.class_names, *indexed_names, *sorted(map(str, used_names))]
    annotations.class_names = [
        name for name in dict.fromkeys(ordered_names) if name not in IGNORED_CLASS_NAMES
    ]


def _select_class_lists(
    annotations: ParsedAnnotations, metadata: DatasetMetadata, *, has_ids: bool
) -> list[ClassList]:
    """Return the class lists above the annotation files, or all lists if a file has none above."""
    if metadata.explicit_class_list:
        return [metadata.explicit_class_list]
    files = list(metadata.class_files)
    if not has_ids:
        # A format with class names takes only the class order from its own type of list.
        is_table = annotations.files and annotations.files[0].lower().endswith((".csv", ".tsv"))
        suffix = ".csv" if is_table else "label_list.txt"  # PaddleDetection's
        files = [path for path in files if path.lower().endswith(suffix)]
    descriptor_lists = [
        descriptor.classes for descriptor in metadata.descriptors if descriptor.classes and has_ids
    ]
    list_directories = {
        *(class_list.directory for class_list in descriptor_lists),
        *map(get_parent_directory, files),
    }
    label_directories = {get_parent_directory(record.label_file) for record in annotations.records}
    ancestor_directories = [
        list_directories.intersection(iter_ancestors(directory)) for directory in label_directories
    ]
    if all(ancestor_directories):
        ancestors = set().union(*ancestor_directories)
        descriptor_lists = [
            class_list for class_list in descriptor_lists if class_list.directory in ancestors
        ]
        files = [path for path in files if get_parent_directory(path) in ancestors]
    if any(
        class_list.file.endswith(".names") for class_list in descriptor_lists
    ):  # set by obj.data
        files = [path for path in files if not path.endswith(".names")]
    files = [path for path in files if not _is_unnumbered_copy(path, files)]
    return [*descriptor_lists, *map(read_class_list, files)]


def _is_unnumbered_copy(path: str, files: Sequence[str]) -> bool:
    """Return whether `path` is the classes.txt that Label Studio derives from a notes.json.

    It has the same order but omits the ids, which a label's `category` attribute can set.
    """
    if get_file_name(path) != "classes.txt":
        return False
    if (notes_path := str(Path(path).with_name("notes.json"))) not in files:
        return False
    names = [parse_class_name(name, notes_path) for _, name in _read_categories(notes_path)]
    return names == list(read_class_list(path).names.values())


def _merge_class_lists(class_lists: Sequence[ClassList]) -> dict[int | str, str]:
    """Return the union of `class_lists`. Raise `DataError` if two names have the same id."""
    names_and_files: dict[int | str, tuple[str, str]] = {}
    for classes in class_lists:
        for key, name in classes.names.items():
            first_name, first_file = names_and_files.setdefault(key, (name, classes.file))
            if first_name != name:
                raise DataError(
                    f"{first_file} and {classes.file} name the classes differently; choose with "
                    f"dataset.names=. Class {key} is {first_name!r} in one and {name!r} in the "
                    "other. If each applies to its own directory, list the directories in "
                    "dataset.root=[a,b]."
                )
    return {key: name for key, (name, _) in names_and_files.items()}


def _assign_class_names(
    record: ImageRecord,
    names: dict[int | str, str],
    class_lists: Sequence[ClassList],
    annotations: ParsedAnnotations,
) -> None:
    """Replace the class ids in `record` with `names`, and drop its background regions."""
    for item in record.objects:
        name = names.get(item.name, item.name)
        if isinstance(name, int) or (name in IGNORED_CLASS_NAMES and isinstance(item.name, int)):
            location = f"{record.label_file}, {item.location}: class id {item.name}"
            if not class_lists:
                raise DataError(f"{location} has no name; set dataset.names=FILE")
            if name in IGNORED_CLASS_NAMES:
                raise DataError(
                    f"{location} is {name} in {class_lists[0].file}; list only the classes"
                )
            raise DataError(
                f"{location} has no name in {class_lists[0].file}, which has "
                f"{len(class_lists[0].names)} "
                "(ids count from 0); add the name or correct the id"
            )
        item.name = name
    if ignored_regions := [item for item in record.objects if item.name in IGNORED_CLASS_NAMES]:
        record.objects = [
            item for item in record.objects if item.name not in BACKGROUND_CLASS_NAMES
        ]
        for item in ignored_regions:
            is_background = item.name in BACKGROUND_CLASS_NAMES
            code = ProblemCode.BACKGROUND_REGION if is_background else ProblemCode.IGNORED_REGION
            annotations.problems.append(Problem(code, f"{record.label_file}, {item.location}"))
