"""What a script gets as its arguments, and the commands that are refused."""

import json

import pytest

import raykiln

ECHO = "(OUT / 'argv.json').write_text(json.dumps(sys.argv[1:]))"


def arguments(run):
    return json.loads(run.folder.outputs.read("argv.json"))


def test_each_value_arrives_as_one_argument_and_is_never_read_again(job, tmp_path):
    file = job(ECHO)
    file.write_text(
        f"""\
kind: script
seed: 7
steps: 9
command: |
  python train.py {{text}} --x={{text}} "{{lr}} and {{on}}" {{braces}} {{{{lr}}}} '{{"a": {{"b": 1}}}}' \\
    {{sizes}} {{none}} --sizes={{sizes}} {{empty}} {{opt.name}} {{opt}} {{id}} {{version}} {{seed}} '$HOME|*' {{nodes}}
    {{steps}}
params:
  text: a b; $(touch {tmp_path}/ran)
  lr: 1e-3
  on: true
  braces: "{{lr}}"
  sizes: [1, two words]
  none: []
  empty: ""
  opt: {{name: é}}
  id: 007
  version: 3.10
"""
    )
    text = f"a b; $(touch {tmp_path}/ran)"
    assert arguments(raykiln.run(file, local=True)) == [
        *(text, f"--x={text}", "0.001 and true", "{lr}", "{lr}", '{"a": {"b": 1}}', "1", "two words"),
        *('--sizes=[1,"two words"]', "", "é", '{"name":"é"}', "007", "3.10", "7", "$HOME|*", "1", "9"),
    ]
    assert not (tmp_path / "ran").exists()


def test_an_override_is_one_argument_and_leaves_the_folder_as_it_was(job):
    overrides = ["params.x=a b; $(c)", "command=python train.py {x}"]
    assert arguments(raykiln.run(job(ECHO), overrides, local=True)) == ["a b; $(c)"]


def test_a_shell_of_the_users_own_gets_values_as_arguments(run):
    command = ["sh", "-c", 'python train.py "$1" ${WORLD_SIZE} {lr}', "sh", "{x}"]
    assert arguments(run(ECHO, command=command, params={"x": "a b; $(c)", "lr": 0.5})) == ["a b; $(c)", "1", "0.5"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("python train.py | tee log", r"no shell runs it, so \| would do nothing.*bash steps.sh"),
        ("python a.py && python train.py", "so && would do nothing"),
        ("python train.py 2>err", "so > would do nothing"),
        ("python train.py $(date)", r"so \$\( would do nothing"),
        ("DEBUG=1 python train.py", "cannot set DEBUG. Set that under env.vars"),
        ("cd src", "cannot use cd"),
        ('python train.py "$RAYKILN_OUTPUT_DIR/x"', "is not replaced. Write {output_dir}"),
        ("python train.py ${DATA}", r"\$DATA is not replaced"),
        ("python train.py 'open", "quote that is not closed"),
        ("torchrun --nproc-per-node 2 train.py", "torchrun would start them all again.*resources.workers"),
        ("python -u -m torch.distributed.run train.py", "Write `python train.py"),
        ("accelerate launch train.py", "accelerate launch would start"),
        ("train.py", "Write `python train.py`"),
        ("", "is empty"),
        ("python train.py \0", "null character"),
        ("python train.py {lrr}", "{lrr} has no value. Did you mean {lr}?"),
        ("python trian.py", "there is no trian.py in .* Did you mean train.py?"),
        ("python ../train.py", "lies outside"),
        ("sh -c 'echo {text}'", "would read the value of {text} as code"),
        ("bash -e -c 'echo {text}'", "would read the value of {text} as code"),
        ("bash --login -euo pipefail -c 'echo {text}'", "would read the value of {text} as code"),
        ("env A=1 bash -c -x -- 'echo {text}'", "would read the value of {text} as code"),
    ],
)
def test_a_command_that_would_not_do_what_it_says_is_refused_at_its_line(job, command, words):
    with pytest.raises(raykiln.InputError, match=rf"job.yaml:2 command: .*{words}"):
        raykiln.check(job("", command=command, params={"lr": 0.1, "text": "a; b"}))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"params": {"lr": 1}, "folder": "gone"}, "folder: .*gone is no folder"),
        ({"params": {"lr": None}}, "params.lr: has no value"),
        ({"params": {"lr": 1, "output_dir": "x"}}, "Raykiln's own placeholder"),
        ({"params": {"lr": 1}, "data": {"train": "gone.csv"}}, "data.train: .*gone.csv is not there"),
        ({"tune": {"space": {"params.lr": "grid(1, 2)"}}}, "objective: is required in a sweep"),
        ({"tune": {"space": {"params.lr": "grid(1, 2)"}, "metric": "acc"}}, "tune.mode: .*min or max"),
        ({"params": {"lr": 1}, "tune": {"space": {"params.rl": "grid(1, 2)"}}}, "all trials would be alike"),
    ],
)
def test_settings_that_do_not_fit_the_command_are_refused(job, values, words):
    with pytest.raises(raykiln.InputError, match=words):
        raykiln.check(job("", command="python train.py {lr}", **values))


def test_a_parameter_that_the_script_would_not_get_is_a_warning(job):
    [warning] = raykiln.check(job("", command="python train.py {lr}", params={"lr": 1}), ["params.rl=2"]).warnings
    assert warning.startswith("params.rl is not in the command")


def test_a_missing_program_is_named_and_not_retried(job):
    file = job("", command="no-such-trainer --fast")
    assert "There is no program no-such-trainer" in raykiln.check(file).warnings[0]
    with pytest.raises(raykiln.InputError, match=r"job.yaml:2 command: there is no program no-such-trainer on"):
        raykiln.run(file, local=True)
    assert len(raykiln.list_runs()[0].record.attempts) == 1


def test_a_file_with_an_interpreter_line_runs_and_one_without_says_so(job):
    file = job(ECHO, command="./go.sh 1")
    file.with_name("go.sh").write_text('#!/bin/sh\nexec python train.py "$@"\n')
    assert arguments(raykiln.run(file, local=True)) == ["1"]
    with pytest.raises(raykiln.InputError, match=r"\./train.py cannot be run .* Check its #! line"):
        raykiln.run(file, ["command=./train.py"], local=True)
