"""A small kind on `fit`. Each attribute of this module is the kind with a flaw that shows only on a GPU."""

import numpy as np
import torch

from raykiln import sdk

X = np.linspace(-1, 1, 24, dtype="float32").reshape(8, 3)
Y = X.sum(axis=1)


class NetJob(sdk.Job):
    flaw: str

    def resumes_exactly(self):
        return False


class Network(torch.nn.Linear):
    def __init__(self, flaw):
        super().__init__(3, 1)
        self.flaw = flaw

    def forward(self, x):
        match self.flaw:
            case "misplaced":
                x = x * torch.ones(3)
            case "cpu_generator":
                x = x + torch.randn(3, device=x.device, generator=torch.Generator())
            case "numpy":
                x = x / float(x.numpy().std())
            case "counts_on_an_alias":
                x = x.clone()
                x.cpu().mul_(2)
            case "whole":
                x = x + 0 * torch.randn(3, device=x.device, generator=torch.Generator(x.device))
        return super().forward(x)


class Net(sdk.Model):
    def __init__(self, network):
        self.network, self.flaw, self.device = network, network.flaw, torch.device("cpu")

    def use_gpu(self):
        if (gpu := sdk.current_gpu()) and self.flaw != "idle_in_predict":
            self.device = gpu
            self.network.to(gpu)

    def example(self):
        return X

    @torch.no_grad()
    def predict(self, batch):
        x = torch.tensor(batch, device="cpu" if self.flaw == "misplaced_in_predict" else self.device)
        return self.network(x).cpu().numpy()[:, 0] + self._strays("other_answers")

    def evaluate(self, batches):
        x = np.concatenate(list(batches))
        return {"mse": float(np.mean((self.predict(x) - x.sum(axis=1)) ** 2)) + self._strays("other_score")}

    def _strays(self, flaw):
        return self.flaw == flaw and self.device.type != "cpu"

    def save(self, folder):
        folder.write_json("net.json", [self.flaw, self.network.weight.tolist(), self.network.bias.tolist()])

    @classmethod
    def load(cls, folder):
        flaw, weight, bias = folder.read_json("net.json")
        (network := Network(flaw)).load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        return cls(network)


def embed(rows):
    return float((torch.tensor(rows, device=sdk.worker_device()) @ torch.eye(3)).sum())


@sdk.on_workers
def run(attempt, journal):
    network = Network(attempt.job.flaw)
    if attempt.job.flaw == "idle":
        torch.zeros(3).to(sdk.worker_device())
        (loss := network(torch.tensor(X)).square().mean()).backward()
        return {"val_mse": loss.item()}
    if attempt.job.flaw == "misplaced_in_a_stage":
        sdk.stage("embed", embed, X)
    [fitted] = sdk.map(lambda epochs: sdk.fit(network, (X, Y), (X, Y), epochs=epochs, lr=0.1), [3])
    Net(fitted.model).save(sdk.model_folder(attempt.folder))
    return {"val_mse": fitted.best.val_loss}


def __getattr__(flaw):
    if flaw.startswith("_"):
        raise AttributeError(flaw)
    template = f"kind: net\nflaw: {flaw}\n"
    return sdk.Kind("net", "Fit a plane.", NetJob, template, run="net_kind:run", model="net_kind:Net")
