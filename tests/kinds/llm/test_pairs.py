"""Rows of prompts and answers, and of conversations, as ids."""

import json
from dataclasses import replace

import pandas
import pytest
from tokenizers import pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from raykiln.errors import InputError
from raykiln.kinds.llm.data.pair_settings import PairData
from raykiln.kinds.llm.data.pairs import prepare_pairs
from raykiln.kinds.llm.hf.coder import Coder
from raykiln.kinds.llm.hf.conventions import Conventions
from raykiln.kinds.llm.hf.tokenizer import train_bpe
from raykiln.storage.store import Store
from support.text import make_prose
from support.tuning import pairs, write_rows

TURN = "{% for m in messages %}<t>{{ m.role }}\n{{ m.content }}<e>{{ '\\n' }}{% endfor %}"
ASK = "{% if add_generation_prompt %}<t>assistant{{ '\\n' }}{% endif %}"
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(
        ["system", *["user", "assistant"] * 2], ["Be brief.", "Hi", "Hi", "More?", "No."], strict=True
    )
]


def coder(template=TURN + ASK):
    tokenizer = train_bpe([make_prose(100)], 400)
    tokenizer.add_special_tokens(["<s>", "<t>", "<e>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    ends = {"eos_token_id": [0, tokenizer.token_to_id("<e>")]}
    return Coder(tokenizer, Conventions({"eos_token": "<|endoftext|>", "chat_template": template}, ends))


def prepare(tmp_path, files, using=None, context=200, **keys):
    files = write_rows(tmp_path / "rows.jsonl", files) if isinstance(files, list) else files
    return prepare_pairs(
        PairData(files=files, **keys), using or coder(), Store(tmp_path), context=context, context_key="limit"
    )


def marked(examples, using=None):
    """Each example's text, with its scored parts in square brackets."""
    tokenizer, texts = (using or coder()).tokenizer, []
    for index in range(len(examples)):
        ids, scored = examples[index]
        pieces = (tokenizer.decode([int(each)], skip_special_tokens=False) for each in ids)
        texts.append(
            "".join(f"[{each}]" if mark else each for each, mark in zip(pieces, scored, strict=True)).replace("][", "")
        )
    return texts


def validation(tmp_path, row, using=None, **keys):
    val_files = write_rows(tmp_path / "val.jsonl", [row])
    return prepare(tmp_path, pairs(2), using, val_files=val_files, **keys).val


def test_a_prompt_and_its_completion_are_tokenised_apart(tmp_path):
    own, word = coder(), max(make_prose(100).split(), key=len).strip(".,")
    val = validation(tmp_path, {"prompt": f"a {word[:3]}", "completion": word[3:]})
    apart = own.start + own.encode(f"a {word[:3]}") + own.encode(word[3:]) + [0]
    assert val[0][0].tolist() == apart != own.start + own.encode(f"a {word}") + [0]
    assert marked(val) == [f"<s>a {word[:3]}[{word[3:]}<|endoftext|>]"]


@pytest.mark.parametrize(
    ("row", "keys", "text"),
    [
        ({"prompt": "<s>a", "completion": "b<|endoftext|>"}, {}, "<s>a[b<|endoftext|>]"),
        (
            {"prompt": "{completion}", "completion": 7},
            {"template": "Q {prompt}\nA: {completion}"},
            "<s>Q {completion}\nA:[ 7<|endoftext|>]",
        ),
        ({"prompt": "a", "completion": "b"}, {"template": "chat"}, "<t>user\na<e>\n<t>assistant\n[b<e>]"),
        (
            {"prompt": CHAT[1:4], "completion": CHAT[4:]},
            {},
            "<t>user\nHi<e>\n<t>assistant\nHi<e>\n<t>user\nMore?<e>\n<t>assistant\n[No.<e>]",
        ),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            {},
            "<t>user\na<e>\n<t>assistant\n[b<e>]",
        ),
    ],
)
def test_only_the_answer_and_its_end_are_scored(tmp_path, row, keys, text):
    assert marked(validation(tmp_path, row, **keys)) == [text]


def test_a_conversation_is_the_templates_text_with_every_answer_scored(tmp_path):
    [text] = marked(validation(tmp_path, {"messages": CHAT}))
    theirs = PreTrainedTokenizerFast(tokenizer_object=coder().tokenizer, chat_template=TURN + ASK)
    assert text.replace("[", "").replace("]", "") + "\n" == theirs.apply_chat_template(CHAT, tokenize=False)
    assert [part.partition("]")[0] for part in text.split("[")[1:]] == ["Hi<e>", "No.<e>"]


def test_each_answer_follows_what_generation_would_show_where_a_template_rewrites_the_past(tmp_path):
    thinking = coder(
        TURN.replace("{{ m.content", "{{ '(think)' if loop.last and m.role == 'assistant' }}{{ m.content") + ASK
    )
    assert marked(validation(tmp_path, {"messages": CHAT[1:]}, thinking)) == [
        "<t>user\nHi<e>\n<t>assistant\n[(think)Hi<e>]",
        "<t>user\nHi<e>\n<t>assistant\nHi<e>\n<t>user\nMore?<e>\n<t>assistant\n[(think)No.<e>]",
    ]


def test_a_system_message_that_only_the_last_question_gets_is_trained_on(tmp_path):
    moving = "{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}"
    using = coder(moving + "{{ m.content + ':' if m.role == 'user' else ' ' + m.content + '<e>' }}{% endfor %}")
    assert marked(validation(tmp_path, {"messages": CHAT}, using)) == [
        "Be brief.Hi:[ Hi<e>]",
        "Hi: Hi<e>Be brief.More?:[ No.<e>]",
    ]


def test_a_reply_is_found_where_the_template_opens_it_with_more(tmp_path):
    row = {"messages": [CHAT[1], {"role": "assistant", "content": "e"}]}
    using = coder(TURN + ASK.replace("{% endif", "(think){% endif"))
    assert marked(validation(tmp_path, row, using)) == ["<t>user\nHi<e>\n<t>assistant\n[e<e>]"]


def test_a_tokenizer_that_starts_each_text_with_a_space_adds_none_inside_a_conversation(tmp_path):
    using = coder()
    spaced = pre_tokenizers.Metaspace(replacement=" ", prepend_scheme="first", split=False)
    using.tokenizer.pre_tokenizer = pre_tokenizers.Sequence([spaced, using.tokenizer.pre_tokenizer])
    ids, _ = validation(tmp_path, {"messages": CHAT}, using)[0]
    assert using.encode("No.") != coder().encode("No.")
    assert ids.tolist() == using.encode(using.chat(CHAT).rstrip())


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_tool_call_is_written_once_as_json_and_with_its_own_keys(tmp_path, ending):
    calls = (
        "{% for each in m.tool_calls or [] %}{{ each.function.name }}{{ each.function.arguments | tojson }}{% endfor %}"
    )
    arguments = [{"city": "Oslo"}, {"n": 2}] if ending == "parquet" else ['{"city": "Oslo"}', {"n": 2}]
    replies = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": each}}]} for each in arguments
    ]
    frame = pandas.DataFrame({"messages": [[CHAT[index], each] for index, each in zip((1, 3), replies, strict=True)]})
    file = tmp_path / f"calls.{ending}"
    frame.to_parquet(file) if ending == "parquet" else frame.to_json(file, orient="records", lines=True)
    found = prepare(tmp_path, str(file), coder(TURN.replace("<e>", calls + "<e>") + ASK))
    scored = sorted(each.partition("[")[2] for each in marked(found.train) + marked(found.val))
    assert scored == ['f{"city": "Oslo"}<e>]', 'f{"n": 2}<e>]']
    with pytest.raises(InputError, match="leaves out the call of f"):
        prepare(tmp_path, str(file))


def test_a_system_column_is_read_and_a_reply_of_no_weight_is_not_scored(tmp_path):
    turns = [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "abcd", strict=True)]
    turns[1]["weight"] = 0
    [text] = marked(validation(tmp_path, {"conversations": turns, "system": "Be brief."}))
    assert (text.startswith("<t>system\nBe brief."), text.count("["), text.endswith("[d<e>]")) == (True, 1, True)


def test_a_rows_tools_reach_the_template(tmp_path):
    using = coder("{% for each in tools or [] %}{{ each.name }};{% endfor %}" + TURN + ASK)
    [text] = marked(validation(tmp_path, {"messages": CHAT[1:3], "tools": [{"name": "add"}]}, using))
    assert text.startswith("add;<t>user")


def test_no_prompt_is_on_both_sides(tmp_path):
    rows = [{"prompt": f"{'Q' if each % 7 else 'q '} {each % 40}", "completion": f" {each}"} for each in range(200)]
    found = prepare(tmp_path, rows)
    train, val = ({text.partition("[")[0].split()[-1] for text in marked(side)} for side in (found.train, found.val))
    assert (len(train), len(val), train & val) == (36, 4, set())
    assert (found.facts["train_rows"], found.facts["val_rows"]) == (180, 20)


@pytest.mark.parametrize(("too_long", "kept", "fate"), [("drop", 8, "are left out"), ("cut", 9, "lose their end")])
def test_rows_that_lose_anything_are_counted(tmp_path, too_long, kept, fate):
    long = [{"prompt": "x", "completion": "☃" * 25}, {"prompt": "☃" * 25, "completion": "y"}]
    found = prepare(tmp_path, [*pairs(8), *long, {"prompt": "z", "completion": None}], context=60, too_long=too_long)
    assert (found.facts["too_long_rows"], len(found.train) + len(found.val)) == (2, kept)
    assert max(*found.train.lengths, *found.val.lengths) <= 60
    assert f"2 of the 11 rows have over 60 tokens, and {fate}" in found.warnings[0]
    assert found.warnings[0].endswith("rows.jsonl:9.")
    assert "1 of the 11 rows have no answer" in found.warnings[1]


@pytest.mark.parametrize("chat", [False, True])
def test_every_table_format_gives_the_same_ids(tmp_path, chat):
    rows = [{"prompt": f' "{n}", é;\n{n}', "completion": text} for n, text in enumerate([" NA", "007", "None", "1.10"])]
    if chat:
        rows = [
            {
                "messages": [
                    {"role": "user", "content": row["prompt"]},
                    {"role": "assistant", "content": row["completion"]},
                ]
            }
            for row in rows
        ]
    frame, clean = pandas.DataFrame(rows), prepare(tmp_path, rows)
    frame.to_parquet(tmp_path / "a.parquet")
    flat = frame.map(json.dumps) if chat else frame
    flat.to_csv(tmp_path / "a.csv", index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    flat.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_json(tmp_path / "a.json", orient="records", indent=2)
    for name in ("a.parquet", "a.json", "a.csv", "a.xlsx"):
        found = prepare(tmp_path, str(tmp_path / name))
        assert marked(found.train) + marked(found.val) == marked(clean.train) + marked(clean.val), name
    assert all(
        any(f"[{text}" in each for each in marked(clean.train) + marked(clean.val))
        for text in (" NA", "007", "None", "1.10")
    )


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([*pairs(2), {"prompt": None, "completion": "a"}], "rows.jsonl:3: 'prompt' is empty"),
        ([{"messages": [{"from": "observation", "value": "4"}]}], "has the role 'observation'"),
        ([{"prompt": "a", "completion": [{"role": "assistant", "content": {"a": 1}}]}], "content that is not text"),
        ([{"messages": "Hello"}], "rows.jsonl:1: 'messages' is no conversation"),
        ([{"prompt": "a", "completion": "b", "messages": CHAT}], "is ambiguous.*chat_field"),
        ([{"prompt": "a", "completion": each} for each in "bc"], "has one prompt"),
        ([{"prompt": "a", "completion": ""}], "has no row to use. 1 of the 1 rows have no answer"),
    ],
)
def test_bad_rows_are_named(tmp_path, rows, words):
    with pytest.raises(InputError, match=f"data.files: .*{words}"):
        prepare(tmp_path, rows)


def test_a_conversation_needs_a_template(tmp_path):
    with pytest.raises(InputError, match="needs a chat template, and the model has none"):
        prepare(tmp_path, [{"messages": CHAT}], replace(coder(), conventions=Conventions()))
