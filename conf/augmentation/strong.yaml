_target_: detectors.data.transforms.Augmentation
min_visible: 0.2
per_image:
  - {_target_: albumentations.Blur, blur_limit: 5, p: 0.05}
  - {_target_: albumentations.ToGray, p: 0.05}
per_batch:
  - {_target_: detectors.data.transforms.Mosaic, p: 1.0, until: 0.75}
  - {_target_: detectors.data.transforms.Affine, scale: 0.6, translate: 0.1, degrees: 0}
  - {_target_: detectors.data.transforms.Rotate, degrees: 10, p: 0.3, until: 0.75}
  - {_target_: detectors.data.transforms.RandomCrop, min_side: 0.7, p: 0.2}
  - {_target_: detectors.data.transforms.Flip, p: '${flip}'}
  - {_target_: detectors.data.transforms.MixUp, p: 0.15, until: 0.75}
  - {_target_: detectors.data.transforms.CutOut, p: 0.1}
  - {_target_: detectors.data.transforms.HSV, hue: 0.015, saturation: 0.7, value: 0.4}
