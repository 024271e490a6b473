# Point target at your own folder of images.
target: ../photos
model: resnet18
batch_size: [32, 64, 128]
budget: 60
