# Pascal VOC 2007 and 2012, as their archives unpack. The test split is that of the papers.
defaults:
  - auto
  - _self_

layout: voc
root: VOCdevkit
splits:
  train: [VOC2007/ImageSets/Main/train.txt, VOC2012/ImageSets/Main/trainval.txt]
  val: [VOC2007/ImageSets/Main/val.txt]
  test: [VOC2007/ImageSets/Main/test.txt]
