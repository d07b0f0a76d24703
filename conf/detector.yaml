# Shared by the commands that load a trained model.
weights: null  # a checkpoint, an export or published weights, such as runs/masks/best.ckpt
cfg: null  # with `names`, for Darknet weights
names: null
image_size: null  # network input size, such as 640; default: as in training
device: auto  # such as cpu or cuda:1
precision: auto  # 32, bf16, 16, or auto: the fastest on the device
batch_size: null  # default: 8, or 32 on a CUDA device
replay: true  # on a CUDA device, capture recurring input shapes as CUDA graphs
