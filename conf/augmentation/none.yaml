_target_: detectors.data.transforms.Augmentation
min_visible: 0.2
per_image: []
per_batch: []
