"""The record of a dataset problem, and the codes of all problem types."""

from enum import StrEnum
from typing import NamedTuple, Self


class ProblemCode(StrEnum):
    """A type of problem. Its value is stored in summary.json, and must not change.

    Attributes:
        description: the text that is displayed. Defaults to the value.
    """

    description: str

    def __new__(cls, value: str, description: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_, member.description = value, description or value
        return member

    # Files
    FATAL_ERROR = "errors that stop training"
    OUTPUT_FILE = (
        "files and folders written by detectors, left out",
        "outputs of detectors, skipped",
    )
    FOREIGN_OUTPUT = "output directories of other detection tools, skipped"
    UNREADABLE_DIRECTORY = (
        "folders that cannot be read, left out",
        "unreadable directories, skipped",
    )
    MASK_DIRECTORY = ("folders of masks, left out", "mask directories, skipped")
    UNREAD_FILE = ("files that were not read as labels", "files not parsed as annotations")
    EMPTY_ANNOTATION_FILE = (
        "label files without annotations, left out",
        "empty annotation files, skipped",
    )
    PATH_NOT_FOUND = ("paths that lead nowhere", "split paths that do not exist")

    # Images
    IMAGE_NOT_FOUND = ("labels without an image, left out", "annotations without an image, skipped")
    LISTED_IMAGE_NOT_FOUND = "listed images not found"
    UNLISTED_IMAGE = (
        "labelled images in no split, left out",
        "annotated images in no split, skipped",
    )
    UNLABELED_IMAGE = ("images without labels, left out", "images without annotations, skipped")
    BACKGROUND_IMAGE = (
        "images without labels, used as background",
        "images without annotations, used as background",
    )
    UNREADABLE_IMAGE = ("unreadable images, left out", "unreadable images, skipped")
    UNDECODABLE_IMAGE = ("undecodable images, left out", "undecodable images, skipped")
    UNSUPPORTED_IMAGE = (
        "images in a format that cannot be read, left out",
        "images in an unsupported format, skipped",
    )
    UNCLASSIFIED_IMAGE = (
        "images outside the class folders, left out",
        "images outside the class directories, skipped",
    )
    UNLABELED_TEST_IMAGE = (
        "test images without any box to score against, left out",
        "images of a test split without boxes, skipped",
    )
    MULTIPAGE_IMAGE = (
        "images with several pages, of which the first is used",
        "multipage images, of which the first page is used",
    )
    LOW_CONTRAST_IMAGE = (
        "deep images that are nearly blank in the set's range; see dataset.value_range",
        "high-bit-depth images that are nearly blank within dataset.value_range",
    )

    # Annotations
    SWAPPED_CORNERS = (
        "boxes with swapped corners, left out",
        "boxes with swapped corners, skipped",
    )
    EMPTY_BOX = ("boxes without area, left out", "boxes with zero area, skipped")
    BOX_OUTSIDE_IMAGE = (
        "boxes outside their image, left out",
        "boxes outside their image, skipped",
    )
    NORMALIZED_BOX = (
        "boxes in 0..1 where pixels are expected, left out",
        "boxes in 0..1 where pixels are expected, skipped",
    )
    CLIPPED_BOX = (
        "boxes that overhang their image, clipped",
        "boxes partly outside their image, clipped",
    )
    DUPLICATE_BOX = ("boxes that repeat another exactly, left out", "duplicate boxes, skipped")
    IGNORED_REGION = "ignore regions (DontCare, __ignore__), neither objects nor background"
    BACKGROUND_REGION = (
        "regions marked _background_, left out",
        "regions marked _background_, skipped",
    )
    CVAT_SHAPE = ("tags, points and lines, left out", "tags, points and lines, skipped")
    LABELME_SHAPE = ("points and lines, left out", "points and lines, skipped")
    LABEL_STUDIO_SHAPE = (
        "key points and brush masks, left out",
        "keypoints and brush masks, skipped",
    )
    UNSUPPORTED_SHAPE = "shapes that have no box, skipped"
    SUPERSEDED_ANNOTATION = (
        "annotations that a later one replaces, left out",
        "earlier annotations of the same image, skipped",
    )

    # Classes
    UNNAMED_CLASSES = "classes without a data.yaml, obj.names or classes.txt, named by their ids"
    SIMILAR_CLASS_NAMES = (
        "class names that differ only in case or spacing, kept apart",
        "class names that differ only in case or spacing, not merged",
    )
    NO_TRAINING_BOXES = (
        "classes without a training box, which cannot be learnt",
        "classes without a training box",
    )

    # Splits
    MULTIPLE_SPLITS = (
        "images in two splits, never both trained on and scored",
        "images in two splits, never used for both training and evaluation",
    )
    LEAK = (
        "leaks: scored images with a copy or near twin in training, which inflates the scores",
        "leaks: evaluation images with a duplicate or near duplicate in train, which "
        "inflates the metrics",
    )
    HELD_OUT_DIRECTORY = (
        "directories in train whose names suggest a held-out split",
        "directories in train whose names suggest a held-out split; dataset.splits= sets "
        "their split",
    )


# The problems for which an image's annotations are skipped; `dataset.max_left_out` limits them.
SKIPPED_ANNOTATION_CODES = frozenset(
    {ProblemCode.IMAGE_NOT_FOUND, ProblemCode.UNLISTED_IMAGE, ProblemCode.UNREADABLE_IMAGE}
)


class Problem(NamedTuple):
    """One occurrence of a problem in a dataset."""

    kind: ProblemCode
    where: str  # the file, and the line or record

    def describe(self) -> str:
        """Return the description of the problem type, followed by the location."""
        return f"{self.kind.description}: {self.where}"
