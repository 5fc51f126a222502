import re
from pathlib import Path

import raykiln


def test_the_model_in_the_readme_learns_and_loads_with_its_score(tmp_path):
    page = (Path(__file__).parents[3] / "README.md").read_text()
    for name, text in re.findall(r"^```\w+\n# (digits\.\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        (tmp_path / name).write_text(text)
    run = raykiln.run(tmp_path / "digits.yaml", ["train.epochs=2"], local=True)
    assert raykiln.evaluate(run)["accuracy"] == run.result["val_accuracy"] > 0.8
