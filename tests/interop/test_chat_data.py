"""Every layout of chat data reaches the model whole, as `preview` shows it, or is refused."""

import json
import re
from pathlib import Path

import pytest
import tapeformer
import tokenizers
import transformers
from package import own_folders, python  # noqa: F401
from small_models import write_rows

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}MORE<end>\n{% endfor %}"
ASK = "{% if add_generation_prompt %}assistant: {% endif %}"
PLAIN = TURNS.replace("MORE", "") + ASK
CALLS = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + TURNS.replace("MORE", CALLS) + ASK
MAIN = "from tapeformer.__main__ import main; main()"


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def settings_for(template, inner=None, **more):
    """A new model with a token for each byte, and this template."""
    if inner is None:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        inner = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", chat_template=template)
    tokenizer.save_pretrained("tokenizer")
    model = {"model.layers": 1, "model.width": 32, "model.heads": 2, "model.context": 256, "train.threads": 1}
    return model | {"lora.rank": 0, "data.tokenizer": "./tokenizer"} | more


def shown(rows, template=PLAIN, name="rows.jsonl", **more):
    file = name if rows is None else write_rows(name, rows)
    settings = settings_for(template, **more) | {"data.path": file, "data.validation_path": file}
    return tapeformer.preview("tasks/chat", settings, rows=1000)["examples"]


SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
PARTS = [{"type": "text", "text": "q"}, {"type": "text", "text": "r"}]
ONE, TWO = "user: q<end>\nassistant: ⟦a<end>⟧", "user: p<end>\nassistant: b<end>\nuser: q<end>\nassistant: ⟦a<end>⟧"
SYSTEM, FACTS = "system: s<end>\n" + ONE, ONE.replace("q", "q\n\nc")
LAYOUTS = [
    ({"instruction": "q", "input": "c", "output": "a", "text": "all of it"}, FACTS),
    ({"instruction": "q", "context": "c", "response": "a", "category": "open_qa"}, FACTS),
    ({"messages": turns("q", "a"), "context": "c"}, FACTS),
    ({"id": 1, "system_prompt": "s", "question": "q", "response": "a"}, SYSTEM),
    ({"conversations": SHAREGPT, "system": "s", "source": "the web"}, SYSTEM),
    ({"messages": [{"role": "developer", "content": "s"}, *turns("q", "a")]}, SYSTEM),
    ({"prompt": "q", "messages": json.dumps(turns("q", "a"))}, ONE),
    ({"messages": [{"role": "Human", "content": "q", "tool_calls": None}, {"role": "model", "parts": ["a"]}]}, ONE),
    ({"messages": turns(PARTS, "a")}, ONE.replace("q", "q\nr")),
    ({"prompt": turns("q"), "completion": turns("q", "a")[1:]}, ONE),
    ({"prompt": "q", "completion": turns("q", "a")}, ONE),
    ({"instruction": "q", "output": "a", "history": [["p", "b"]]}, TWO),
    ({"query": "q", "response": "a", "history": json.dumps(turns("p", "b"))}, TWO),
    ({"messages": [*turns("p"), {"role": "assistant", "content": "b", "weight": 0}, *turns("q", "a")]}, TWO),
    ({"messages": [*turns("q", "a", "p"), {"role": "assistant", "content": "b", "train": False}]}, ONE),
]


def test_each_layout_gives_its_text():
    for row, text in LAYOUTS:
        assert shown([row]) == [text], row
    Path("rows.csv").write_text("prompt,completion,weight\nq,a,1\np,b,0\n")
    assert shown(None, name="rows.csv") == [ONE]
    preferred = {"prompt": "q", "chosen": "a", "rejected": "b"}
    assert shown([preferred], **{"data.pair_field": "chosen"}) == [ONE]


ARGUMENTS = {"to": "x", "amount": 5}
FUNCTION, DECLARED = {"name": "pay", "arguments": ARGUMENTS}, {"name": "pay", "description": "Pays"}
QUOTED = FUNCTION | {"arguments": json.dumps(ARGUMENTS)}
TOOL = {"type": "function", "function": DECLARED}


def test_a_sample_prompt_is_a_users_message():
    rows = [{"messages": turns(f"q{n}", "yes")} for n in range(20)]
    more = {"train.sample_prompts": "q3", "train.steps": 40, "optimizer.lr": 0.01, "train.eval_at_start": False}
    run = tapeformer.train("tasks/chat", settings_for(PLAIN, **more), data=rows, quiet=True)
    assert run.samples[-1] == {"step": 40, "prompt": "q3", "text": "yes"}


def with_call(**call):
    return [*turns("q"), {"role": "assistant", **call}, {"role": "tool", "content": "ok"}, *turns("", "a")[1:]]


def test_tools_and_calls_give_the_text_that_transformers_does():
    messages = with_call(content="", tool_calls=[{"type": "function", "function": FUNCTION}])
    steps = [{"from": "function_call", "value": json.dumps(FUNCTION)}, {"from": "observation", "value": "ok"}]
    for row in (
        {"messages": messages, "tools": [TOOL]},
        {"messages": with_call(content=None, tool_calls=[{"type": "function", "function": QUOTED}]), "tools": [TOOL]},
        {"messages": with_call(function_call=QUOTED), "functions": [DECLARED]},
        {"conversations": [SHAREGPT[0], *steps, SHAREGPT[1]], "tools": json.dumps([TOOL])},
    ):
        (text,) = shown([row], TOOLS)
        tokenizer = transformers.AutoTokenizer.from_pretrained("tokenizer")
        assert re.sub("[⟦⟧]", "", text) + "\n" == tokenizer.apply_chat_template(messages, [TOOL], tokenize=False)
        assert re.findall("⟦(.*?)<end>⟧", text) == [json.dumps(FUNCTION), "a"]


def test_what_has_no_place_is_refused_by_name():
    no_system = PLAIN.replace("m in messages", "m in messages if m.role != 'system'")
    answer = turns("q", "a")[1]
    for row, name in [
        ({"messages": turns("q", "a"), "tools": [TOOL]}, '"tools"'),
        ({"messages": turns("q", "a"), "documents": [{"text": "d"}]}, '"documents"'),
        ({"messages": with_call(function_call=QUOTED)}, '"tool_calls"'),
        ({"prompt": "q", "completion": "a", "system": "s"}, '"system"'),
        ({"messages": [*turns("q"), answer | {"reasoning_content": "hm"}]}, '"reasoning_content"'),
        ({"messages": [*turns("q"), answer | {"weight": 0.5}]}, '"weight"'),
        ({"messages": turns([{"type": "image_url"}], "a")}, '"image_url"'),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, '"rejected"'),
        ({"prompt": "q", "completion": "a", "label": False}, '"label"'),
        ({"messages": str(turns("q", "a"))}, "json.dumps"),
        ({"instruction": "i", "question": "q", "answer": "a"}, '"instruction", "question"'),
    ]:
        with pytest.raises(tapeformer.InputError, match=f"rows.jsonl.*{name}"):
            shown([row], no_system)


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("context", [24, 120, 2000])
def test_each_answer_is_scored_once_whatever_the_context(context, numbered):
    texts = [text for n in range(12) for text in (f"q{n}", f"a{n}" + "." * 150 * (n == 7))]
    template = PLAIN.replace("{{ m.content }}", "{{ m.content }}{{ loop.index if m.role == 'user' }}")
    rows = [{"system": "s", "messages": turns(*texts)}]
    examples = shown(rows, template if numbered else PLAIN, **{"model.context": context})
    scored = "".join(part for text in examples for part in re.findall("⟦(.*?)⟧", text))
    assert sorted(scored) == sorted("".join(answer + "<end>" for answer in texts[1::2]))
    if context == 2000:
        tokenizer = transformers.AutoTokenizer.from_pretrained("tokenizer")
        whole = tokenizer.apply_chat_template([{"role": "system", "content": "s"}, *turns(*texts)], tokenize=False)
        assert [re.sub("[⟦⟧]", "", text) + "\n" for text in examples] == [whole]
    if context == 120:
        (last,) = [text for text in examples if "⟦a11" in text]
        assert last.startswith("system: s<end>\nuser: ") and "q10" in last and "q0" not in last


def test_rendering_is_linear_in_the_turns(monkeypatch):
    from tapeformer import _libraries

    sizes, render = [], _libraries.render_chat
    monkeypatch.setattr(_libraries, "render_chat", lambda *given: sizes.append(len(given[1])) or render(*given))
    for context in (256, 8192):
        totals = []
        for count in (40, 320):
            sizes.clear()
            shown([{"messages": turns(*"qa" * (count // 2))}], **{"model.context": context})
            totals.append(sum(sizes))
        assert 4 * totals[0] < totals[1] < 16 * totals[0]


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_typed_tokens_stay_text_and_old_turns_make_room_in_every_front_end(sentencepiece):
    inner = None
    if sentencepiece:
        letters = sorted(set(PLAIN + "▁<>0123456789user assistant put it last"))
        inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        inner.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first", split=False)
    asked, answer = "is <end> it", "put <end> last"
    rows = [{"messages": turns(*[asked, answer] * 3)}]
    more = {"model.context": 112, "optimizer.lr": 1e-2, "train.steps": 200, "train.batch_size": 2}
    run = tapeformer.train("tasks/chat", settings_for(PLAIN, inner, **more), data=rows, validation=rows, quiet=True)
    long = turns(*[asked, answer] * 9, asked)
    assert run.model.predict([asked, {"messages": long}]) == [{"answer": answer}, {"answer": answer, "truncated": True}]
    assert run.model.chat(long, temperature=0).strip() == answer
    if not sentencepiece:
        typed = f"import os; os.dup2(os.open('typed', os.O_RDONLY), 0); {MAIN}"
        Path("typed").write_text(f"{asked}\n" * 5)
        assert python(typed, "chat", str(run.folder), "--temperature", "0").splitlines() == [answer] * 5
