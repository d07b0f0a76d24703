layout: auto  # annotation format; auto: detected from the files
root: null  # a directory, data.yaml or annotation file, or a list such as [old,new]; null: the demo dataset
rename: null  # class name mapping, such as {kitty:cat}
keep: null  # the classes to use, such as [cat,dog]
exhaustive: false  # true: in a merge, the classes that a dataset does not list are background in its images
images: null  # with `labels`, for images and annotations in separate directories
labels: null
splits: null  # image lists, annotation files or directories by split name; default: detected
names: null  # class names; default: from data.yaml, *.names or classes.txt
columns: null  # the columns of an ambiguous CSV or YOLO row, such as [class,cx,cy,w,h]
value_range: null  # the values of 16-bit images that map to black and white, such as [0,4095]
val_fraction: null  # of the images in a generated validation split; null: 0.2, at most 5,000 images
max_left_out: 0.25  # maximum fraction of the annotations that may be skipped
