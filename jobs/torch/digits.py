import torch
from sklearn.datasets import load_digits
from torch import nn

import raykiln


def build(width):
    pixels, labels = load_digits(return_X_y=True)  # 1,797 images of 8 by 8, which come with scikit-learn
    data = torch.utils.data.TensorDataset(torch.tensor(pixels).view(-1, 1, 8, 8).float(), torch.tensor(labels))
    train, val = torch.utils.data.random_split(data, [0.8, 0.2])
    features = nn.Conv2d(1, width, 3), nn.BatchNorm2d(width), nn.ReLU()
    model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(36 * width, 10))
    metrics = {"accuracy": lambda output, target: (output.argmax(1) == target).float().mean()}
    return raykiln.TorchTask(model=model, train=train, val=val, loss=nn.CrossEntropyLoss(), metrics=metrics)
