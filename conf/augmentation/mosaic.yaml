# ${by_epochs:a,b} is a for a short run, which overfits less and needs less augmentation, and b for a
# long one.
_target_: detectors.data.transforms.Augmentation
min_visible: 0.2
per_image: []
per_batch:
  - {_target_: detectors.data.transforms.Mosaic, p: 1.0, until: '${by_epochs:0.5,0.75}'}
  - {_target_: detectors.data.transforms.Affine, scale: '${by_epochs:0.25,0.35}', translate: 0.1, degrees: 0}
  - {_target_: detectors.data.transforms.Flip, p: '${flip}'}
  - _target_: detectors.data.transforms.HSV
    hue: ${by_epochs:0.01,0.015}
    saturation: ${by_epochs:0.4,0.7}
    value: ${by_epochs:0.25,0.4}
