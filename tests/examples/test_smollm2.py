import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM

import opkiln
from examples import smollm2

CONFIG = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 100,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
PROMPT = [5, 200, 17, 99, 3, 41, 8]


@pytest.fixture(scope="module")
def peer():
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**CONFIG, initializer_range=0.3))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return model


def ours(peer, bits, **changes):
    weights = {name: weight.detach().numpy() for name, weight in peer.named_parameters()}
    return smollm2.Model(opkiln.device(), CONFIG | changes, weights, bits)


def test_greedy_tokens_are_those_of_transformers_and_stop_at_the_end_of_text(peer, monkeypatch):
    expected = list(smollm2.in_transformers(peer, PROMPT, 20))
    assert len(set(expected)) > 10
    monkeypatch.setattr(smollm2, "PIECE", 6)
    assert list(ours(peer, 32).generate(PROMPT, 20)) == expected
    assert list(ours(peer, 32, eos_token_id=expected[3]).generate(PROMPT, 20)) == expected[:4]
    with pytest.raises(ValueError, match="leaves room for 93 more, not 94"):
        next(ours(peer, 32).generate(PROMPT, 94))


def rounded(w, bits):
    """The weights that the codes stand for."""
    if bits == 8:
        codes, scales = smollm2.in_8_bits(w)
        return codes * scales[:, None]
    pairs, scales = smollm2.in_4_bits(w)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*scales.shape, -1)
    return ((codes - 8.0) * scales[..., None]).reshape(len(w), -1)[:, : w.shape[1]].astype(np.float32)


@pytest.mark.parametrize("bits", [8, 4])
def test_narrow_weights_give_the_logits_of_the_same_weights_in_transformers(peer, bits):
    weights = {name: weight.numpy() for name, weight in peer.state_dict().items()}
    for name, w in weights.items():
        if "proj" in name or "lm_head" in name:
            width = bits if "proj" in name else 8
            weights[name] = rounded(w, width)
            assert np.abs(weights[name] - w).max() <= np.abs(w).max() / 2 ** (width - 1)
    narrow = LlamaForCausalLM(LlamaConfig(**CONFIG | {"tie_word_embeddings": False}))
    narrow.load_state_dict({name: torch.tensor(w) for name, w in weights.items()})
    expected = narrow(torch.tensor([PROMPT])).logits[0].detach()
    model, device = ours(peer, bits), opkiln.device()
    caches, at = model.caches(27), device.tensor([0])
    for token, row in zip(PROMPT, expected, strict=True):
        np.testing.assert_allclose(model.logits(device.tensor([token]), caches, at).numpy(), row, atol=1e-3)


def test_tokens_are_drawn_with_the_chances_of_the_softmax():
    device, chances = opkiln.device(), np.float32([0.1, 0.2, 0.7, 1e-12])
    logits, places = device.tensor(2 * np.log(chances)), device.tensor(np.arange(2000, dtype=np.int32))
    drawn = [smollm2.specs().sample(logits, places[n : n + 1], 7, 2.0, False).numpy()[0] for n in range(2000)]
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / 2000, chances, atol=0.03)


def test_the_program_streams_an_answer_from_a_folder(peer, tmp_path, capsys):
    peer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(
        models.BPE({each: n for n, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "<{{ messages[0].content }}>"}))
    assert smollm2.as_chat(tmp_path, "{{ 1 }}") == "<{{ 1 }}>"
    assert smollm2.main(["Hi", "--folder", str(tmp_path), "--bits", "f32", "--tokens", "9", "--compare"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("tokens a second") == 2
    assert printed.endswith("the tokens are the same\n")
    assert smollm2.main(["--folder", str(tmp_path / "absent")]) == 1
    assert "tokenizer.json" in capsys.readouterr().err
