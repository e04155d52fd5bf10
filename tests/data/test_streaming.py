import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.data.test_tokenizer import KINDS, get
from zoo.data.streaming import text_pieces

TEXT = st.text(st.sampled_from("the é東京🙂\n"), max_size=12)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40, deadline=None, database=None, derandomize=True)
@given(TEXT, TEXT)
@example("東京東", "京 the")
@example("", " the")
def test_generated_text_is_whole_after_any_prompt(kind, prompt, rest):
    tokenizer = get(kind)
    before, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + rest)
    new = whole[len(before) :] if whole[: len(before)] == before else tokenizer.encode(rest)
    pieces = list(text_pieces(tokenizer, before, new))
    assert prompt + "".join(pieces) == tokenizer.decode(before + new)
    assert not any("\ufffd" in piece for piece in pieces)


@pytest.mark.parametrize("strays", [1, 31, 70])
def test_stray_bytes_spoil_no_other_character(strays):
    tokenizer = get("llama")
    _space, *tokyo = tokenizer.encode("東京")
    new = tokyo + tokyo[-1:] * strays + tokyo
    text = "".join(text_pieces(tokenizer, tokenizer.encode("東京"), new))
    assert text == "東京" + "\ufffd" * strays + "東京"
