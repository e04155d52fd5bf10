import pytest
import rustbpe

from zoo.data import prepare
from zoo.data.bpe import WORDS, train_bpe
from zoo.errors import ZooError


def test_it_has_the_given_size_and_encodes_as_its_trainer_does(prose):
    tokenizer = train_bpe([prose(2000)], 290)
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (290, 289)
    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(iter([prose(2000)]), 289, pattern=WORDS)
    text = prose(300, seed=1) + "".join(map(chr, range(0x500)))
    ids = tokenizer.encode(text)
    assert ids == trainer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.token_bytes[ids].sum() == len(text.encode())


def test_it_learns_nothing_from_held_out_text(load, save, prose):
    text = prose(4000)
    path = save("a.txt", text + " zqx" * (len(text) // 20))
    data = load(path, tokenizer="bpe:280", val_share=0.2)
    assert len(data.tokenizer.encode(" zqx")) == 4
    assert len(data.tokenizer.encode(" the")) < 4
    assert len(load(path, tokenizer="bpe:280", val_share=0).tokenizer.encode(" zqx")) == 1


def test_training_is_repeatable(load, save, prose, tmp_path):
    path = save("a.jsonl", [prose(30, seed) for seed in range(600)])
    one, two = (load(path, tokenizer="bpe:290", cache_dir=str(tmp_path / c)) for c in "xy")
    assert one.tokenizer.state() == two.tokenizer.state()
    assert one.fingerprint == two.fingerprint


def test_a_large_corpus_is_sampled_from_every_file(load, save, monkeypatch, tmp_path):
    monkeypatch.setattr(prepare, "BPE_SAMPLE", 2000)
    for word in (" ab", " cd"):
        save(f"c/{word}.jsonl", [word * 100] * 5 + [" zz" * 1000] * 5)
    tokenizer = load(tmp_path / "c", tokenizer="bpe:261").tokenizer
    assert [len(tokenizer.encode(word)) for word in (" ab", " cd", " zz")] == [1, 1, 3]


@pytest.mark.parametrize("spec", ["bpe", "bpe:", "bpe:4k", "bpe:256", "bpe:-5", "bpe:50000"])
def test_an_impossible_size_is_refused(spec, load, save, prose):
    with pytest.raises(ZooError, match=r"data\.tokenizer: .*bpe"):
        load(save("a.txt", prose(100)), tokenizer=spec).summary()
